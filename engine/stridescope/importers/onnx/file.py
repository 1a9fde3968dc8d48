"""Reading an ONNX file without its weights, which stay on disk until they are needed."""

import mmap
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from google.protobuf import text_format
from google.protobuf.message import DecodeError, Message

from stridescope.errors import ModelError
from stridescope.importers.lazy_weights import (
    FileSignature,
    InvalidModelError,
    UnrecognizedFileError,
    make_in_memory_weight,
    validate_file_header,
    validate_tensor_type,
)
from stridescope.importers.onnx.dtypes import count_stored_bytes, get_weight_decoder, make_tensor_type
from stridescope.ir.host_values import STRING, encode_strings
from stridescope.ir.types import DTYPES, Array, TensorType
from stridescope.ir.weights import MAX_IN_MEMORY_ELEMENTS, Weight
from stridescope.suffixes import ONNX_TEXT_SUFFIXES, PROTOBUF_TEXT_SUFFIXES

_GRAPH_FIELD, _INITIALIZER_FIELD, _RAW_DATA_FIELD = 7, 5, 9
_MAX_BRACKET_DEPTH = 200


@dataclass(frozen=True)
class OnnxFile:
    model: onnx.ModelProto
    signature: FileSignature | None = None
    """None for an in-memory model."""
    raw_data_ranges: dict[int, range] = field(default_factory=dict)
    """By initializer index, the file's byte range of each `raw_data` field that `model` omits."""

    def make_weight(self, tensor: onnx.TensorProto, initializer_index: int = -1) -> Weight:
        type = validate_tensor_type(tensor.name, make_tensor_type(tensor.data_type, tuple(tensor.dims)))
        if type.declared_dtype == STRING:
            return _make_string_weight(tensor)
        decode = get_weight_decoder(type)
        if self.signature and initializer_index in self.raw_data_ranges:
            byte_range = self.raw_data_ranges[initializer_index]
            if len(byte_range) != count_stored_bytes(type):
                raise ModelError(
                    f"tensor {tensor.name!r} has {len(byte_range)} bytes, but {type} needs {count_stored_bytes(type)}"
                )
            return self.signature.make_weight(tensor.name, type, byte_range, decode)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            signature, offset = self._locate_external_data(tensor)
            return signature.make_weight(tensor.name, type, range(offset, offset + count_stored_bytes(type)), decode)
        try:
            array = onnx.numpy_helper.to_array(tensor).astype(DTYPES[type.dtype], copy=False)
            return make_in_memory_weight(array, type.declared_dtype)
        except (ValueError, TypeError) as error:
            raise ModelError(f"the data of tensor {tensor.name!r} does not match its type, {type}") from error

    def find_stored_bytes(self, tensor: onnx.TensorProto, initializer_index: int = -1) -> Weight | None:
        """Return the undecoded data of a tensor that `model` omits, or None if `tensor` holds its own data."""
        if self.signature and initializer_index in self.raw_data_ranges:
            return self.signature.make_raw_weight(tensor.name, self.raw_data_ranges[initializer_index])
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return None
        signature, offset = self._locate_external_data(tensor)
        byte_count = count_stored_bytes(make_tensor_type(tensor.data_type, tuple(tensor.dims)))
        return signature.make_raw_weight(tensor.name, range(offset, offset + byte_count))

    def make_sparse_weight(self, sparse: onnx.SparseTensorProto) -> Weight:
        values, indices = self.make_weight(sparse.values), self.make_weight(sparse.indices)
        type = validate_tensor_type(sparse.values.name, TensorType(values.type.dtype, tuple(sparse.dims)))
        if not Weight.can_fold(type, [values]):
            raise ModelError(f"the sparse tensor {sparse.values.name!r} is too large to store as a dense {type}")

        def scatter_values(value_array: Array, index_array: Array) -> Array:
            array = np.zeros(sparse.dims, value_array.dtype)
            try:
                if index_array.ndim > 1:
                    index_array = np.asarray(np.ravel_multi_index(tuple(index_array.T), array.shape))
                np.put(array, index_array, value_array)
            except (ValueError, IndexError, TypeError) as error:
                raise ModelError(f"the sparse tensor {sparse.values.name!r} has an index out of range") from error
            return array

        encoding = f"sparse {type.dtype}", count_stored_bytes(values.type) + count_stored_bytes(indices.type)
        return replace(Weight.from_sources(type, scatter_values, values, indices), encoding=encoding)

    def find_external_files(self) -> set[Path]:
        """Return the external data files of all tensors, including those of attributes, subgraphs and functions."""
        paths = set()
        for tensor in iterate_tensors(self.model):
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                with suppress(ModelError):
                    paths.add(self._locate_external_data(tensor)[0].path)
        return paths

    def _locate_external_data(self, tensor: onnx.TensorProto) -> tuple[FileSignature, int]:
        entries = {entry.key: str(entry.value) for entry in tensor.external_data}
        # PureWindowsPath recognizes both separators, and drive letters.
        location, offset = PureWindowsPath(entries.get("location", "")), entries.get("offset", "0")
        # Symbolic links are not resolved, because download caches link each file to another directory.
        if location.anchor or ".." in location.parts:
            raise InvalidModelError(f"the external data path {entries['location']!r} leaves the model's directory")
        if not offset.isdecimal() or len(offset) > 18:
            raise ModelError(f"tensor {tensor.name!r} has the offset {offset!r}, which is not a number")
        if self.signature is None:
            raise ModelError(f"tensor {tensor.name!r} is in another file; open the model by its path")
        return FileSignature.from_path(self.signature.path.parent.joinpath(*location.parts)), int(offset)


def iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph`, and then its subgraphs at every depth."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for subgraph in [attribute.g] * attribute.HasField("g") + list(attribute.graphs):
            yield from iterate_graphs(subgraph)


def iterate_tensors(message: Message) -> Iterator[onnx.TensorProto]:
    if isinstance(message, onnx.TensorProto):
        yield message
    elif not isinstance(message, onnx.ValueInfoProto):
        for descriptor, value in message.ListFields():
            if descriptor.message_type:
                for child in [value] if isinstance(value, Message) else value:
                    yield from iterate_tensors(child)


def _make_string_weight(tensor: onnx.TensorProto) -> Weight:
    try:
        strings = np.array([data.decode() for data in tensor.string_data], object).reshape(tensor.dims)
    except ValueError as error:
        raise ModelError(f"tensor {tensor.name!r} does not have one UTF-8 string for each element") from error
    weight = make_in_memory_weight(encode_strings(strings), STRING)
    return replace(weight, encoding=(STRING, sum(map(len, tensor.string_data))))


def read_model(path: Path) -> OnnxFile:
    """Parse an ONNX file, without the large initializers of a binary one.

    Args:
        path: A file in a text form if its suffix says so, and otherwise in binary protobuf.

    Returns:
        The model, with the byte ranges of the initializers that it omits.

    Raises:
        ModelError: The file is unreadable, truncated or not an ONNX model.
    """
    raw_data_ranges: dict[int, range] = {}
    validate_file_header(path)
    signature = FileSignature.from_path(path.absolute())
    try:
        if path.suffix.lower() in ONNX_TEXT_SUFFIXES + PROTOBUF_TEXT_SUFFIXES:
            model = _parse_text_model(path)
        else:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                model = onnx.ModelProto.FromString(_strip_weights(data, raw_data_ranges))
        if not model.graph.output or not model.ir_version:
            raise DecodeError
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (DecodeError, IndexError, UnicodeDecodeError) as error:
        raise UnrecognizedFileError(f"{path} is not an ONNX model, or is truncated") from error
    return OnnxFile(model, signature, raw_data_ranges)


def _parse_text_model(path: Path) -> onnx.ModelProto:
    text = path.read_text("utf-8-sig")
    # Both parsers are recursive, and a stack overflow in the C++ one would crash the process.
    codes = np.frombuffer(text.encode(), np.uint8)
    depth_changes = np.isin(codes, list(b"{(")).astype(np.int8) - np.isin(codes, list(b"})"))
    if depth_changes.cumsum(dtype=np.int32).max(initial=0) > _MAX_BRACKET_DEPTH:
        raise ModelError(f"{path} nests brackets deeper than the limit of {_MAX_BRACKET_DEPTH}")
    try:
        if path.suffix.lower() in ONNX_TEXT_SUFFIXES:
            return onnx.parser.parse_model(text)
        return text_format.Parse(text, onnx.ModelProto())
    except (onnx.parser.ParseError, text_format.ParseError, ValueError, RuntimeError) as error:
        raise ModelError(f"{path} is not ONNX in text form{_format_error_position(error)}") from error


def _format_error_position(error: Exception) -> str:
    """Both parsers give the line and column in their message, except for a number that is out of range."""
    match = re.search(r"^(\d+):(\d+) :|\(line: (\d+) column: (\d+)\)", str(error))
    return ": parsing failed at line {}, column {}".format(*filter(None, match.groups())) if match else ""


def _strip_weights(data: mmap.mmap, raw_data_ranges: dict[int, range]) -> bytes:
    """Return the serialized model without its large `raw_data` fields, and add those to `raw_data_ranges`.

    The protobuf library cannot skip a field while parsing.
    """
    model_chunks, initializer_index = [], 0
    for field_number, start, payload in _iterate_fields(data, range(len(data))):
        if field_number != _GRAPH_FIELD:
            model_chunks.append(data[start : payload.stop])
            continue
        graph_chunks = []
        for field_number, start, graph_field in _iterate_fields(data, payload):
            if field_number != _INITIALIZER_FIELD or len(graph_field) <= 4 * MAX_IN_MEMORY_ELEMENTS:
                graph_chunks.append(data[start : graph_field.stop])
            else:
                tensor_chunks = []
                for tensor_field_number, tensor_field_start, tensor_field in _iterate_fields(data, graph_field):
                    if tensor_field_number == _RAW_DATA_FIELD:
                        raw_data_ranges[initializer_index] = tensor_field
                    else:
                        tensor_chunks.append(data[tensor_field_start : tensor_field.stop])
                graph_chunks.append(_encode_delimited_field(_INITIALIZER_FIELD, b"".join(tensor_chunks)))
            initializer_index += field_number == _INITIALIZER_FIELD
        model_chunks.append(_encode_delimited_field(_GRAPH_FIELD, b"".join(graph_chunks)))
    return b"".join(model_chunks)


def _iterate_fields(data: mmap.mmap, byte_range: range) -> Iterator[tuple[int, int, range]]:
    """Yield the number, the start offset and the payload's byte range of each protobuf field."""
    offset = byte_range.start
    while offset < byte_range.stop:
        start = offset
        tag, offset = _read_varint(data, offset)
        match tag & 7:
            case 0:
                length = _read_varint(data, offset)[1] - offset
            case 2:
                length, offset = _read_varint(data, offset)
            case 1 | 5 as wire_type:
                length = 8 if wire_type == 1 else 4
            case _:
                raise DecodeError
        if offset + length > byte_range.stop or tag < 8:
            raise DecodeError
        yield tag >> 3, start, range(offset, offset + length)
        offset += length


def _read_varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    value = 0
    for byte_index in range(10):
        byte = data[offset + byte_index]
        value |= (byte & 0x7F) << 7 * byte_index
        if byte < 0x80:
            return value, offset + byte_index + 1
    raise DecodeError


def _encode_delimited_field(field_number: int, payload: bytes) -> bytes:
    length_bytes = [len(payload) >> shift & 0x7F | 0x80 for shift in range(0, 35, 7)]
    return bytes([field_number << 3 | 2, *length_bytes[:-1], length_bytes[-1] & 0x7F]) + payload
