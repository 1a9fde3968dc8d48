"""A TensorRT engine, from its layer information and its profile."""

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

from stridescope.backends.document import build_saved_document
from stridescope.backends.graph import EngineGraph
from stridescope.backends.registry import is_timing_file
from stridescope.backends.tensorrt import LAYER_INFO
from stridescope.backends.tensorrt.connections import GraphConnector
from stridescope.backends.tensorrt.execution import classify_layer
from stridescope.backends.tensorrt.files import Layer, LayerTime, Tensor, read_layer_times, read_layers
from stridescope.backends.tensorrt.provenance import OPTIMIZATION_PROFILE_SUFFIX, find_source_names
from stridescope.document import DeviceRecord, Document, EngineRecord
from stridescope.errors import InputError


def read_profile(path: Path, timing_path: Path | None = None) -> Document:
    """Implements `TimedProfileReader.read_profile`. A profile alone gives the layers' names and times."""
    layers: list[Layer]
    io_tensors: list[Tensor] = []
    if is_timing_file(path, LAYER_INFO):
        times = read_layer_times(path)
        layers = [Layer(entry.name) for entry in times]
        notices = ["a profile has only names and times; open the file of --exportLayerInfo, with this as its profile"]
    else:
        layers, io_tensors = read_layers(path)
        times = read_layer_times(timing_path) if timing_path else []
        layers, notices = _select_optimization_profile(layers, times)
        notices += _describe_missing_information(layers, times)
    connector = GraphConnector(io_tensors)
    times_us = _match_times(layers, times, path, timing_path)
    for layer, time_us in zip(layers, times_us, strict=True):
        node = classify_layer(layer, time_us)
        node.origin = find_source_names(layer)
        node.attributes = _format_attributes(layer, node.origin)
        connector.add_layer(layer, node)
    connector.add_outputs()
    if times and (untimed_count := times_us.count(None)):
        notices.append(f"{timing_path} has no time for {untimed_count} of {len(layers)} layers; is it this engine's?")
    if connector.has_partial_writes:
        notices.append("edges through tensors that several layers write are inferred from their sizes and their order")
    document = build_saved_document(
        EngineGraph(connector.nodes, notices),
        path,
        EngineRecord(name="tensorrt", version=None),
        DeviceRecord(id="tensorrt", name="TensorRT", kind="gpu", driver="unknown", problem=None),
        LAYER_INFO.stage_name,
        "The layers of the engine that TensorRT built.",
    )
    # Names alone do not show which layers launch a kernel.
    return document if times or any(layer.layer_type for layer in layers) else document | {"outcome": None}


def _select_optimization_profile(layers: list[Layer], times: Sequence[LayerTime]) -> tuple[list[Layer], list[str]]:
    """Return the layers of the optimization profile that was timed. The file lists those of every one."""

    def get_profile_index(name: str) -> int:
        return int(match[1]) if (match := OPTIMIZATION_PROFILE_SUFFIX.search(name)) else 0

    indices = [get_profile_index(layer.name) for layer in layers]
    timed_index = max((get_profile_index(entry.name) for entry in times), default=0)
    selected_index = timed_index if timed_index in indices else min(indices)
    if len(set(indices)) == 1:
        return layers, []
    selected = [layer for layer, index in zip(layers, indices, strict=True) if index == selected_index]
    return selected, [f"the engine has {len(set(indices))} optimization profiles; this is profile {selected_index}"]


def _describe_missing_information(layers: Sequence[Layer], times: Sequence[LayerTime]) -> list[str]:
    notices = []
    if not any(layer.layer_type for layer in layers):
        notices.append("the file has only layer names; for edges and formats, build with --profilingVerbosity=detailed")
    elif any("N/A" in tensor.description for layer in layers for tensor in layer.outputs):
        notices.append("TensorRT omitted the formats of tensors whose shapes were not set when the file was written")
    if not times:
        notices.append("times are unknown without a profile; add the file of trtexec --exportProfile as its profile")
    return notices


def _match_times(
    layers: Sequence[Layer], times: Sequence[LayerTime], path: Path, timing_path: Path | None
) -> list[float | None]:
    """Return each layer's time in microseconds. Layers with equal names take that name's entries in order."""
    queues: defaultdict[str, deque[float]] = defaultdict(deque)
    for entry in times:
        queues[entry.name].append(1e3 * (entry.average_ms if entry.median_ms is None else entry.median_ms))
    times_us = [queues[layer.name].popleft() if queues[layer.name] else None for layer in layers]
    if unmatched_names := [name for name, queue in queues.items() for _ in queue]:
        raise InputError(
            f"{timing_path} is not the profile of {path}: {len(unmatched_names)} of its {len(times)} layers are not "
            f"in that engine, such as {unmatched_names[0][:80]!r}"
        )
    return times_us


def _format_attributes(layer: Layer, source_names: Sequence[str]) -> dict[str, str]:
    attributes = {"source layers": ", ".join(source_names)} if layer.metadata and source_names else {}
    for index, tensor in enumerate(layer.outputs):
        suffix = f" {index}" if len(layer.outputs) > 1 else ""
        attributes[f"TensorRT format{suffix}"] = tensor.description
        attributes[f"TensorRT strides{suffix}"] = json.dumps(tensor.strides) if tensor.strides else ""
    attributes |= {
        key: value if isinstance(value, str) else json.dumps(value) for key, value in layer.parameters.items()
    }
    return {key: value for key, value in attributes.items() if value}
