"""The debugger's operations on a model that another engine runs."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import override

from stridescope.debug.operations import DebugOperations, ExpectedOutputs
from stridescope.debug.oracle import read_expected_outputs
from stridescope.debug.records import (
    NON_FINITE_ERROR,
    BlameResult,
    OverrideOptions,
    ReductionResult,
    RunMetrics,
    Verification,
)
from stridescope.engines.session import EngineSession
from stridescope.engines.streaming import measure_run
from stridescope.engines.values import EngineValueReader
from stridescope.engines.verify import EngineVerifier
from stridescope.messages import ProgressGenerator
from stridescope.options import Options
from stridescope.reports.totals import sum_copy_times


class EngineDebugSession(DebugOperations):
    def __init__(self, session: EngineSession) -> None:
        self.session = session
        self._last_verification: Verification | None = None

    @property
    @override
    def options(self) -> Options:
        return self.session.options

    @override
    def clone_with_options(self, options: Options) -> "EngineDebugSession":
        # Two loaded models would compete for memory, and their thread pools for the cores.
        self.session.close()
        return EngineDebugSession(self.session.clone_with_options(options))

    @cached_property
    @override
    def value_reader(self) -> EngineValueReader:
        return EngineValueReader(self.session)

    @override
    def verify_run(self, expected: ExpectedOutputs = None, use_oracle: bool = True) -> ProgressGenerator[Verification]:
        """numpy is independent of the engine, so no other oracle runs."""
        output_names = [node["name"] for node in self.session.source_model.nodes.values() if node["op"] == "Output"]
        expected_outputs = None if expected is None else read_expected_outputs(expected, output_names)
        verifier = EngineVerifier(self.session)
        verification = yield from verifier.verify_nodes()
        if expected_outputs:
            verifier.compare_with_expected(*expected_outputs)
        else:
            self._last_verification = verification
        return verification

    @override
    def measure_metrics(self, name: str | None) -> ProgressGenerator[RunMetrics]:
        record = yield from measure_run(self.session)
        verification = self._last_verification or (yield from self.verify_run())
        node_id, summary, timing = name and self._find_optional_node_id(name), record["summary"], record["timing"]
        assert timing is not None
        return RunMetrics(
            latency_ms=timing["latency_ms"],
            latency_spread_ms=timing["latency_spread_ms"],
            node_us=record["nodes"][node_id]["time_us"] if node_id else None,
            kernel_launches=summary["kernel_launches"],
            copy_kernels=summary["copy_kernels"],
            bytes_copied=summary["bytes_copied"],
            arena_bytes=summary["arena_bytes"],
            copy_time_us=sum_copy_times(record),
            waived_node_count=0,
            error=max((output["error"] for output in verification["outputs"]), default=NON_FINITE_ERROR),
            verification=verification,
        )

    @override
    def find_fault(self) -> ProgressGenerator[BlameResult]:
        from stridescope.engines.blame import EngineFaultBisector  # No other operation needs subgraph extraction.

        return EngineFaultBisector(self.session).find_fault()

    @override
    def reduce_model(
        self, output_path: Path, protected_files: Iterable[str | None] = ()
    ) -> ProgressGenerator[ReductionResult | None]:
        from stridescope.engines.reduce import EngineModelReducer

        return EngineModelReducer(self.session, output_path, protected_files).reduce_model()

    @override
    def find_plan_node_id(self, name: str) -> str:
        return self.value_reader.find_node_id(name)

    @override
    def resolve_node_id(self, name: str) -> str:
        """Return the source node whose output must be stored to undo the fusion that `name` is a part of."""
        node = self.session.final_graph.nodes[self.find_plan_node_id(name)]
        return name if name in node["origin"][:-1] else next(iter(node["origin"]), node["id"])

    @override
    def list_override_options(self, name: str) -> OverrideOptions:
        node = self.session.final_graph.nodes[self.find_plan_node_id(name)]
        is_fused = len(node["origin"]) > 1 and node["category"] != "movement"
        return OverrideOptions(
            node=self.resolve_node_id(name) if is_fused else node["id"],
            in_place=False,
            costly_view=False,
            fusion=is_fused,
            f32=False,
            formats=[],
            kernels=[],
            waivable_rules=[],
        )
