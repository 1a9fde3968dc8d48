"""Reading any tensor of a model on another engine, without changing what that engine fuses."""

from collections.abc import Collection, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stridescope.backends.engine import EngineValue
from stridescope.backends.graph import EngineTensor
from stridescope.backends.node_records import build_tensor_record
from stridescope.debug.records import ExecutionState, SliceSpec, TensorSlice, ValueView
from stridescope.debug.slices import TensorSlicer, compute_statistics, label_final_plan, slice_host_array
from stridescope.debug.values import compute_physical_axes, start_at_first_element
from stridescope.engines.session import EngineSession
from stridescope.engines.source_values import SourceEvaluator
from stridescope.errors import InputError
from stridescope.ir.layout import Layout
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator, ProgressMessage

_MAX_BATCH_BYTES = 1 << 30
"""The size of the tensors that are read in one run."""


class _TensorLocation(NamedTuple):
    label: str
    """The id of the node that computes the tensor."""
    stored: EngineTensor | None
    source_name: str | None


def iterate_engine_values(
    session: EngineSession, tensors: Collection[EngineTensor]
) -> Iterator[tuple[EngineTensor, EngineValue]]:
    """Yield the value of each of `tensors` in order. They are read in batches, so memory stays bounded."""
    batches: list[list[EngineTensor]] = [[]]
    batch_bytes = 0
    for tensor in tensors:
        byte_count = build_tensor_record(tensor)["bytes"] or 0
        if batches[-1] and batch_bytes + byte_count > _MAX_BATCH_BYTES:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(tensor)
        batch_bytes += byte_count
    for batch in filter(None, batches):
        values = {name: EngineValue(array, array) for name, array in session.inputs.items()}
        if names := [tensor.name for tensor in batch if tensor.name not in values]:
            values |= session.model.read_values(session.inputs, names)
        yield from ((tensor, values[tensor.name]) for tensor in batch if tensor.name in values)


class EngineValueReader:
    """The counterpart of `ValueReader`. A tensor that fusion never stores is computed on the host, and labeled so."""

    def __init__(self, session: EngineSession) -> None:
        self._session = session
        self._cached: tuple[tuple[_TensorLocation, ValueView], tuple[Array, str]] | None = None
        """The last result, since each slice of a value is a separate request."""

    @cached_property
    def evaluator(self) -> SourceEvaluator:
        return SourceEvaluator(self._session.reference.prepare_run())

    def find_node_id(self, query: str) -> str:
        """Return the id of the engine's node that `query` names, or that computes the source node which it names."""
        nodes, source = self._session.final_graph.nodes, self._session.source_model
        if query in nodes:
            return query
        computed = [node for node in nodes.values() if node["outputs"]]
        if matches := [node["id"] for node in computed if any(tensor["name"] == query for tensor in node["outputs"])]:
            return matches[0]
        source_id = self._find_source_id(query)
        for node in computed:
            if source_id in node["origin"] or query in (node["name"], node["attributes"].get("engine name")):
                return node["id"]
        if source_id in source.nodes:
            raise InputError(f"{self._session.backend.title} removed {source_id}, so no node of its graph computes it")
        raise InputError(f"the compiled model has no node {query!r}; `stridescope report` lists the ids")

    def _find_source_id(self, query: str) -> str | None:
        source = self._session.source_model
        if query in source.nodes or query in source.producer_ids:
            return query if query in source.nodes else source.producer_ids[query]
        matches = [node["id"] for node in source.nodes.values() if node["name"] == query]
        if len(matches) > 1:
            raise InputError(f"{query!r} could be {' or '.join(matches[:4])}; give the id")
        return next(iter(matches), None)

    def _locate_tensor(self, query: str, stage: str | None) -> _TensorLocation:
        """In the import stage an id means the source node. Otherwise the engine's node with that id has precedence."""
        session, source = self._session, self._session.source_model
        nodes = dict(zip(session.final_graph.nodes, session.final_graph.graph.nodes, strict=True))
        if query in nodes and not (stage == "import" and query in source.nodes):
            node = nodes[query]
            name = node.outputs[0].name if node.outputs else node.inputs[0]
            stored = next(tensor for other in nodes.values() for tensor in other.outputs if tensor.name == name)
            return _TensorLocation(query, stored, stored.source_name)
        # A node of an earlier pass has the id of a source node, with a suffix if its op differs.
        if source_id := self._find_source_id(query.partition(".")[0] if stage else query):
            source_node = source.nodes[source_id]
            if not source_node["outputs"]:
                return self._locate_tensor(source_id, None)
            source_name = query if query in source.producer_ids else source_node["outputs"][0]["name"]
            return _TensorLocation(source_id, session.stored_tensors.get(source_name), source_name)
        node = nodes[node_id := self.find_node_id(query)]
        stored = next((tensor for tensor in node.outputs if tensor.name == query), node.outputs[0])
        return _TensorLocation(node_id, stored, stored.source_name)

    def read_tensor(
        self, name: str, view: ValueView = "logical", state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[Array]:
        """Return a tensor's value. The arguments are those of `ValueReader.read_tensor`; `state` is not used."""
        return (yield from self._read_cached(self._locate_tensor(name, stage), view))[0]

    def read_slice(
        self, name: str, spec: SliceSpec, state: ExecutionState | None = None, stage: str | None = None
    ) -> ProgressGenerator[TensorSlice]:
        location = self._locate_tensor(name, stage)
        value, note = yield from self._read_cached(location, spec.view)
        if spec.view == "raw":
            layout = self._get_layout(location)
            slicer = TensorSlicer(value.shape, start_at_first_element(spec, layout, value.shape))
            element_mask = np.zeros(value.shape, bool)
            element_mask.reshape(-1)[layout.compute_addresses()] = True
            labels = compute_physical_axes(layout)[1]
            tensor_slice = slicer.build_slice(
                location.label, value[slicer.region], compute_statistics(value), note, labels
            )
            tensor_slice["own"] = slicer.reshape_to_2d(element_mask[slicer.region])
        else:
            tensor_slice = slice_host_array(location.label, value, spec, note)
        return label_final_plan(tensor_slice) if stage and spec.view != "reference" else tensor_slice

    def _read_cached(self, location: _TensorLocation, view: ValueView) -> ProgressGenerator[tuple[Array, str]]:
        if self._cached is None or self._cached[0] != (location, view):
            yield ProgressMessage("Computing the reference" if view == "reference" else "Reading the value")
            value, note = self._fetch_tensor(location, view)
            self._cached = (location, view), (np.asarray(value, order="C"), note)
        return self._cached[1]

    def _fetch_tensor(self, location: _TensorLocation, view: ValueView) -> tuple[Array, str]:
        title = self._session.backend.title
        if view == "reference":
            return self._compute_reference(location), "Computed on the host, from the source model."
        if view == "difference":
            actual, note = self._fetch_tensor(location, "logical")
            expected = self._compute_reference(location).reshape(actual.shape)
            with np.errstate(all="ignore"):
                return np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float32)), note
        if location.stored is None:
            if view == "raw":
                raise InputError(f"{title} never stores the output of {location.label}, so it has no buffer")
            note = (
                f"{title} never stores this tensor. It is computed on the host, from the tensors that {title} stores."
            )
            return self._compute_from_stored(location), note
        value = self._read_stored(location.stored)
        if view == "logical":
            return value.logical, value.caveat or self._describe_fusion(location)
        if value.buffer is None:
            raise InputError(f"{title} does not expose the buffer of {location.label}")
        shape, _ = compute_physical_axes(self._get_layout(location))
        return value.buffer.reshape(shape), value.caveat or f"The buffer of {location.label}, as {title} stores it."

    def _read_stored(self, tensor: EngineTensor) -> EngineValue:
        for _, value in iterate_engine_values(self._session, [tensor]):
            return value
        raise InputError(f"{self._session.backend.title} does not expose the value of {tensor.name!r}")

    def _describe_fusion(self, location: _TensorLocation) -> str:
        source = self._session.source_model
        producer_id = source.producer_ids.get(location.source_name or "")
        if location.label in source.nodes and producer_id not in (None, location.label):
            return f"It holds the value after {producer_id}, which is fused into it."
        return ""

    def _get_layout(self, location: _TensorLocation) -> Layout:
        tensor = location.stored
        if not (tensor and tensor.format and tensor.shape is not None and tensor.is_dense):
            raise InputError(f"{self._session.backend.title} does not expose the layout of {location.label}")
        return Layout.create_dense(tuple(map(int, tensor.shape)), tensor.format)

    def _require_source_name(self, location: _TensorLocation) -> str:
        if location.source_name is None or location.source_name not in self.evaluator.lowered_ids:
            raise InputError(f"no tensor of the source model is known to hold the value of {location.label}")
        return location.source_name

    def _compute_reference(self, location: _TensorLocation) -> Array:
        for _, value in self.evaluator.iterate_values([self._require_source_name(location)]):
            return value
        raise InputError(f"{location.label} does not run with these inputs")

    def _compute_from_stored(self, location: _TensorLocation) -> Array:
        name, stored_tensors = self._require_source_name(location), self._session.stored_tensors
        _, boundary_names = self.evaluator.find_boundary(name, stored_tensors)
        values = iterate_engine_values(self._session, [stored_tensors[other] for other in boundary_names])
        substitutes = {tensor.source_name: value.logical for tensor, value in values}
        for other, value in self.evaluator.iterate_values([name, *boundary_names], substitutes.get):
            if other == name:
                return value
        raise InputError(f"{location.label} does not run with these inputs")
