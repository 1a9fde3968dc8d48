"""Pickled frames between a client and its worker. Large records are split, so that no frame takes long to unpickle."""

import gc
import pickle
from collections.abc import Iterator
from itertools import batched
from typing import IO, Any

from msgspec.structs import astuple

from stridescope.messages import ErrorMessage, Message, ResultMessage, TaggedStruct

_HEADER_BYTES = 8
_ITEMS_PER_CHUNK = 200

type Response = Message | ResultMessage[Any] | ErrorMessage


class _RecordChunk(TaggedStruct, frozen=True):
    """Part of the list or dict under `key` in the record of the next response."""

    key: str
    items: list[Any] | dict[Any, Any]


def raise_gc_thresholds() -> None:
    """Graphs consist of many small long-lived objects, which the default thresholds would scan repeatedly."""
    gc.set_threshold(200_000, 20, 50)


def write_frame(pipe: IO[bytes], frame: bytes) -> None:
    pipe.write(len(frame).to_bytes(_HEADER_BYTES, "little"))
    pipe.write(frame)
    pipe.flush()


def read_frames(pipe: IO[bytes]) -> Iterator[bytes]:
    """Yield each complete frame until EOF."""
    while len(header := pipe.read(_HEADER_BYTES)) == _HEADER_BYTES:
        size = int.from_bytes(header, "little")
        if len(frame := pipe.read(size)) < size:
            return
        yield frame


def encode_response(response: Response) -> Iterator[bytes]:
    """Yield the frames of `response`. If its only field is a record, the long lists and dicts precede it in chunks."""
    match astuple(response):
        case [dict() as record]:
            long_keys = [key for key, value in record.items() if _is_long_collection(value)]
            for key in long_keys:
                yield from (pickle.dumps(_RecordChunk(key, items)) for items in _split_collection(record[key]))
            response_type: Any = type(response)
            yield pickle.dumps(response_type(record | dict.fromkeys(long_keys)))
        case _:
            yield pickle.dumps(response)


def _is_long_collection(value: object) -> bool:
    return isinstance(value, list | dict) and len(value) > _ITEMS_PER_CHUNK


def _split_collection(collection: list[Any] | dict[Any, Any]) -> Iterator[list[Any] | dict[Any, Any]]:
    if isinstance(collection, dict):
        return map(dict, batched(collection.items(), _ITEMS_PER_CHUNK))
    return map(list, batched(collection, _ITEMS_PER_CHUNK))


class ResponseDecoder:
    def __init__(self) -> None:
        self._pending_fields: dict[str, Any] = {}

    def decode_frame(self, frame: bytes) -> Response | None:
        """Return the response that `frame` completes, or None if it is a chunk."""
        value: Response | _RecordChunk = pickle.loads(frame)
        if not isinstance(value, _RecordChunk):
            if self._pending_fields:
                [record] = astuple(value)
                record.update(self._pending_fields)
                self._pending_fields = {}
            return value
        if isinstance(value.items, dict):
            self._pending_fields.setdefault(value.key, {}).update(value.items)
        else:
            self._pending_fields.setdefault(value.key, []).extend(value.items)
        return None
