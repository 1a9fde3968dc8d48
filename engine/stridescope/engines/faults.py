"""A fault of another engine, and trials that look for it under other options or in a part of the model."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from stridescope.debug.fault_search import iterate_neighborhoods
from stridescope.debug.records import FailureCause, Verification
from stridescope.debug.subgraph import SubgraphExtractor
from stridescope.debug.subgraph_cut import SubgraphCutter, SubgraphFiles
from stridescope.engines.ir_subgraph import IrSubgraphExtractor
from stridescope.engines.session import EngineSession
from stridescope.engines.verify import EngineVerifier
from stridescope.errors import ModelError, StridescopeError
from stridescope.files import create_scratch_directory
from stridescope.messages import ProgressGenerator, ProgressMessage

_MAX_PREFETCHED_NODE_COUNT = 256
_MESSAGE_PREFIX_LENGTH = 80


@dataclass(frozen=True)
class EngineFault:
    cause: FailureCause
    """It is "crash" if the engine rejects the model, or fails to run it."""
    reason: str
    node_id: str | None = None
    """In the engine's final graph."""
    origin: frozenset[str] = frozenset()
    """The source nodes that the node stands for."""
    op: str | None = None

    def matches(self, other: "EngineFault") -> bool:
        """Whether `other`, which another trial found, is this fault. Generated names differ in their numbers."""
        if "crash" in (self.cause, other.cause):
            return len({re.sub(r"\d+", "", fault.reason)[:_MESSAGE_PREFIX_LENGTH] for fault in (self, other)}) == 1
        return not self.origin.isdisjoint(other.origin) if self.origin else not other.origin


def find_faults(session: EngineSession, label: str, finds_all: bool = True) -> ProgressGenerator[list[EngineFault]]:
    """Verify `session`, and return its faults in order. Errors in the inputs, options or numpy reference propagate."""
    session.reference.prepare_run()
    yield ProgressMessage(label)
    try:
        session.run_model()
    except ModelError as error:
        return [EngineFault("crash", f"{str(error).rstrip('.')}.")]
    verification = yield from EngineVerifier(session, label).verify_nodes(continue_on_failure=finds_all)
    return _list_faults(session, verification)


def _list_faults(session: EngineSession, verification: Verification) -> list[EngineFault]:
    if (cause := verification["cause"]) is None:
        return []
    nodes = session.final_graph.nodes
    faults = [
        EngineFault(cause, verification["reason"], node_id, frozenset(nodes[node_id]["origin"]), nodes[node_id]["op"])
        for node_id, metrics in verification["nodes"].items()
        if not metrics["ok"]
    ]
    return faults or [EngineFault(cause, verification["reason"])]


class FaultIsolator:
    """Finds the parts of a model in which the engine has the same fault, on the values of the whole model."""

    def __init__(self, session: EngineSession, fault: EngineFault) -> None:
        self._session, self._fault = session, fault

    @cached_property
    def extractor(self) -> SubgraphCutter:
        source, run = self._session.source_model, self._session.reference.prepare_run()
        if source.format_name == "openvino":
            return IrSubgraphExtractor(source.path, run)
        # An engine's passes match on how constants are computed, such as by a DequantizeLinear.
        return SubgraphExtractor(source.path, run, folds_constants=False)

    def find_neighborhood(
        self, max_node_count: int | None = None
    ) -> ProgressGenerator[tuple[list[str], SubgraphFiles] | None]:
        """Return the smallest neighborhood of the faulty node that has the fault, as node ids and as a model."""
        for member_ids in iterate_neighborhoods(self.extractor.nodes, self._fault.origin):
            if max_node_count is not None and len(member_ids) > max_node_count:
                break
            if len(member_ids) <= _MAX_PREFETCHED_NODE_COUNT:
                self.extractor.prefetch_values(member_ids)
            if subgraph := (yield from self.find_failing_subgraph(member_ids)):
                return member_ids, subgraph
        return None

    def find_failing_subgraph(self, member_ids: list[str]) -> ProgressGenerator[SubgraphFiles | None]:
        if self._fault.origin and self._fault.origin.isdisjoint(member_ids):
            return None
        label = f"Trying {len(member_ids)} of {len(self.extractor.nodes)} nodes"
        try:
            subgraph = self.extractor.extract_files(self._add_dequantized_weights(member_ids))
            with self.open_session(subgraph) as session:
                faults = yield from find_faults(session, label)
        except StridescopeError:
            return None
        return subgraph if any(self._fault.matches(other) and other.op == self._fault.op for other in faults) else None

    def _add_dequantized_weights(self, member_ids: list[str]) -> set[str]:
        """An engine would quantize float weights again, which is lossy, and would look like the fault."""
        source = self._session.source_model
        input_ids = {input_id for member_id in member_ids for input_id in source.nodes[member_id]["inputs"]}
        weight_ids = input_ids & source.constant_ids
        return {*member_ids, *(node_id for node_id in weight_ids if source.nodes[node_id]["op"] == "DequantizeLinear")}

    @contextmanager
    def open_session(self, subgraph: SubgraphFiles) -> Iterator[EngineSession]:
        """Overrides are left out, since a script without Stridescope could not apply them."""
        with create_scratch_directory() as directory:
            subgraph.write_model(path := Path(directory, f"subgraph{list(subgraph.contents)[-1]}"))
            options = replace(self._session.options, overrides=())
            with closing(EngineSession.from_source(path, options, subgraph.inputs)) as session:
                yield session
