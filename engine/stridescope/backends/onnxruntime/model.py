"""A model that ONNX Runtime has loaded."""

import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from stridescope.backends.engine import Arrays, EngineValue
from stridescope.backends.graph import EngineGraph, EnginePass
from stridescope.backends.onnxruntime.graph_reader import build_engine_graph
from stridescope.backends.onnxruntime.in_place import count_arena_bytes
from stridescope.backends.onnxruntime.layouts import convert_to_logical
from stridescope.backends.onnxruntime.passes import PassStepper
from stridescope.backends.onnxruntime.quantization import mark_saturating_kernels, restore_signedness
from stridescope.backends.onnxruntime.sessions import (
    CPU_PROVIDER,
    SessionConfig,
    create_session,
    list_output_names,
    measure_block_size,
    read_profile,
    read_saved_model,
    run_session,
)
from stridescope.backends.onnxruntime.trace import TraceRun
from stridescope.backends.onnxruntime.trace_graph import build_traced_graph
from stridescope.backends.source import SourceModel
from stridescope.document import DeviceRecord
from stridescope.errors import InputError, ModelError
from stridescope.files import create_scratch_directory
from stridescope.ir.types import DTYPES, Array

_COMPILED_NODES_MESSAGE = "contains compiled nodes"
_MIN_TIMED_RUN_COUNT, _MAX_TIMED_RUN_COUNT = 3, 25
_WARM_UP_RUN_COUNT = 2
"""The profiler outlasts this many calls of `run`, so that warming up before `read_graph` costs no second session."""
_MAX_EVENT_COUNT = 30_000
"""Limits the runs of a large graph, since writing and parsing an event takes longer than most kernels."""


class OnnxRuntimeModel:
    """Implements `EngineModel`.

    One session saves the optimized model, is profiled once, and then runs unprofiled. Values and memory counters come
    from replays of the saved model with optimization off, so reading them cannot change a fusion.
    """

    reads_values_in_one_run = True

    def __init__(self, source: SourceModel, config: SessionConfig, device: DeviceRecord) -> None:
        self.device = device
        self._source, self._config = source, config
        self._directory = create_scratch_directory()
        self._saved_path = Path(self._directory.name, "optimized.onnx")
        self._stepper = PassStepper(source, config)
        self._graph: EngineGraph | None = None
        self._session: Any = None
        try:
            self._load_session()
        except BaseException:
            self.close()
            raise

    def _load_session(self) -> None:
        self._session = None  # Frees the weights of a previous session first.
        config = replace(
            self._config, saved_path=self._saved_path, profile_prefix=Path(self._directory.name, "profile")
        )
        self._optimized_model: onnx.ModelProto | None = None
        try:
            self._session = create_session(config)
            self._optimized_model = read_saved_model(config)
        except ModelError as error:
            if _COMPILED_NODES_MESSAGE not in str(error):
                raise
            self._session = create_session(replace(config, saved_path=None))
        self._is_profiling, self._warm_up_count = True, 0
        self._output_names = [
            name for name in list_output_names(self._session) if name not in self._config.added_outputs
        ]

    def _end_profiling(self) -> list[TraceRun]:
        self._is_profiling = False
        return read_profile(self._session)

    def run(self, inputs: Arrays) -> dict[str, Array]:
        if self._is_profiling and self._warm_up_count == _WARM_UP_RUN_COUNT:
            self._end_profiling()
        self._warm_up_count += self._is_profiling
        return run_session(self._session, inputs, self._output_names)

    def read_graph(self, inputs: Arrays, profile_seconds: float | None) -> EngineGraph:
        timed_runs: list[TraceRun] = []
        runs: list[TraceRun] = []
        if profile_seconds is not None or self._optimized_model is None:
            runs, timed_count = self._profile_runs(inputs, profile_seconds or 0)
            timed_runs = runs[-timed_count - 1 :]
        if self._optimized_model is None:
            return build_traced_graph(timed_runs, self._source)
        memory_run = self._measure_memory(inputs)
        graph = build_engine_graph(self._optimized_model, timed_runs, measure_block_size(), self._source, memory_run)
        graph.nodes = [node for node in graph.nodes if node.kind != "output" or node.name in self._output_names]
        graph.arena_bytes = count_arena_bytes(runs)
        if self._config.provider == CPU_PROVIDER:
            mark_saturating_kernels(graph)
        elif self.device["kind"] == "gpu":
            graph.notices.append("ONNX Runtime times a node on the host, so on a GPU that may cover only its launch.")
        self._graph = graph
        return graph

    def _profile_runs(self, inputs: Arrays, seconds: float) -> tuple[list[TraceRun], int]:
        """Return all runs of the session, and the number of those at the end that are warm."""
        if not self._is_profiling:
            self._load_session()  # A session's profiler cannot be restarted.
        node_count = len(self._optimized_model.graph.node if self._optimized_model else self._source.nodes)
        run_limit = min(_MAX_EVENT_COUNT // max(node_count, 1), _MAX_TIMED_RUN_COUNT)
        try:
            if not self._warm_up_count:
                run_session(self._session, inputs, self._output_names)
            deadline, run_count = time.perf_counter() + seconds, 0
            while run_count < _MIN_TIMED_RUN_COUNT or (run_count < run_limit and time.perf_counter() < deadline):
                run_session(self._session, inputs, self._output_names)
                run_count += 1
        finally:
            runs = self._end_profiling()
        return runs, run_count

    def _make_replay_config(self) -> SessionConfig:
        return SessionConfig(
            self._saved_path,
            self._config.provider,
            "disabled",
            thread_count=self._config.thread_count,
            is_auxiliary=True,
            keeps_node_order=True,
        )

    def _measure_memory(self, inputs: Arrays) -> TraceRun | None:
        profile_prefix = Path(self._directory.name, "memory")
        session = create_session(
            replace(self._make_replay_config(), profile_prefix=profile_prefix, packs_weights=False, reuses_memory=False)
        )
        run_session(session, inputs, list_output_names(session))
        for run in read_profile(session):
            # Unnamed nodes are matched by order, and a replay's node indices are positions in the file.
            return replace(run, events=sorted(run.events, key=lambda event: int(event.arguments["node_index"])))
        return None

    def read_values(self, inputs: Arrays, tensor_names: Collection[str]) -> dict[str, EngineValue]:
        """A sequence, and a tensor whose dtype numpy lacks, are missing from the result."""
        if self._optimized_model is None:
            return {}
        graph = self._graph or self.read_graph(inputs, None)
        tensors = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
        if unknown_names := [name for name in tensor_names if name not in tensors]:
            raise InputError(f"ONNX Runtime's graph has no tensor {unknown_names[0]!r}")
        arrays = {name: inputs[name] for name in tensor_names if name in inputs}
        if computed_names := [
            name for name in dict.fromkeys(tensor_names) if name not in arrays and tensors[name].dtype in DTYPES
        ]:
            graph_outputs = {value.name for value in self._optimized_model.graph.output}
            added_outputs = tuple(name for name in computed_names if name not in graph_outputs)
            session = create_session(replace(self._make_replay_config(), added_outputs=added_outputs))
            arrays |= run_session(session, inputs, computed_names)
        return {
            name: EngineValue(
                restore_signedness(convert_to_logical(array, tensors[name]), tensors[name], self._source),
                array.reshape(-1),
            )
            for name, array in arrays.items()
            if isinstance(array, np.ndarray)
        }

    def iterate_passes(self, inputs: Arrays) -> Iterator[EnginePass]:
        return self._stepper.iterate_passes(inputs, self._output_names) if self._optimized_model else iter(())

    def list_optional_passes(self) -> list[str]:
        return self._stepper.list_optional_passes()

    def close(self) -> None:
        self._session = None
        self._directory.cleanup()
