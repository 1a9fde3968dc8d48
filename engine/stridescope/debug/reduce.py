"""Test-case reduction: finding a small subgraph of a model that fails at the same node with the same cause."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from stridescope.debug.fault_search import iterate_neighborhoods, shrink_members
from stridescope.debug.oracle import is_onnx_file
from stridescope.debug.provenance import Provenance
from stridescope.debug.records import FailureCause, ReductionResult
from stridescope.debug.subgraph import Subgraph, SubgraphExtractor
from stridescope.debug.verify import Verifier
from stridescope.errors import InputError, StridescopeError
from stridescope.files import check_output_path, create_temporary_directory, write_arrays, write_bytes
from stridescope.messages import ProgressGenerator, ProgressMessage
from stridescope.options import Options
from stridescope.overrides import write_overrides
from stridescope.session.session import Session


def validate_reduction_paths(
    session: Session,
    target: Path,
    auxiliary_suffixes: Iterable[str],
    protected_files: Iterable[str | None],
    model_suffix: str = ".onnx",
) -> None:
    """Raise InputError unless `target` ends in `model_suffix`, and it and its auxiliary files can be written."""
    input_files = [*session.iterate_input_files(), *protected_files]
    check_output_path(target, [model_suffix], input_files)
    for path in map(target.with_suffix, auxiliary_suffixes):
        check_output_path(path, [path.suffix], input_files)


def _list_auxiliary_suffixes(options: Options) -> list[str]:
    """Return those of the inputs, overrides and kernels. Kernels are numbered: ids may be invalid file names."""
    return [".inputs.npz", ".overrides.json", *(f".{number}.cl" for number, _ in enumerate(options.kernels, 1))]


class ModelReducer:
    def __init__(self, session: Session, target: Path, protected_files: Iterable[str | None] = ()) -> None:
        """Validate the output paths.

        Args:
            session: The failing model and its inputs.
            target: The .onnx file to write. Auxiliary files get the same stem.
            protected_files: Files that must not be overwritten, in addition to the session's input files.

        Raises:
            InputError: The model is not an ONNX file, or an output path is invalid or is an input file.
        """
        if not is_onnx_file(session.source):
            raise InputError("only a model from an ONNX file can be reduced, or an IR on the engine openvino")
        validate_reduction_paths(session, target, _list_auxiliary_suffixes(session.options), protected_files)
        self.session, self.target, self.run = session, target, session.prepare_run()
        self.extractor = SubgraphExtractor(Path(str(session.source)), self.run)

    def reduce_model(self) -> ProgressGenerator[ReductionResult | None]:
        """Write the smallest subgraph that was confirmed to fail. Return None if no node fails."""
        verification = yield from Verifier(self.run.plan, self.run.inputs).verify_nodes(continue_on_failure=False)
        if verification["cause"] == "not-finite":
            raise InputError(verification["reason"])
        if (node_id := verification["first_bad_node"]) is None or (cause := verification["cause"]) is None:
            return None
        for member_ids in self._iterate_neighborhoods(node_id):
            if subgraph := (yield from self._find_failing_subgraph(member_ids, node_id, cause)):
                break
        else:
            raise InputError(f"cannot reduce: {node_id} fails in the original model, but not in an exported copy")
        member_ids, subgraph = yield from shrink_members(
            member_ids, subgraph, lambda remaining_ids: self._find_failing_subgraph(remaining_ids, node_id, cause)
        )
        return self._write_reproducer(subgraph, member_ids, node_id, cause)

    def extract_node(self, node_id: str, cause: FailureCause) -> ReductionResult:
        """Write the first subgraph in which `node_id` has the same kernel, without running it, since it may crash."""
        for member_ids in self._iterate_neighborhoods(node_id):
            subgraph = self.extractor.extract_subgraph(member_ids, node_id)
            with create_temporary_directory(self.target) as directory:
                try:
                    plan = self._create_session(subgraph, member_ids, directory).prepare_run().plan
                    source = plan.generate_kernel_source(node_id)
                except StridescopeError:
                    continue
            if source == self.run.plan.generate_kernel_source(node_id):
                return self._write_reproducer(subgraph, member_ids, node_id, cause)
        raise InputError(f"cannot reduce: no subgraph generates the same kernel for {node_id}")

    def _iterate_neighborhoods(self, node_id: str) -> Iterator[list[str]]:
        return iterate_neighborhoods(self.extractor.nodes, self.run.plan.graph[node_id].origin)

    def _find_failing_subgraph(
        self, member_ids: list[str], node_id: str, cause: FailureCause
    ) -> ProgressGenerator[Subgraph | None]:
        """Try the subgraph without forced layouts first, and then with those that the node has in the full model."""
        origin = set(self.run.plan.graph[node_id].origin)
        if origin.isdisjoint(member_ids):
            return None
        label = f"Trying {len(member_ids)} of {len(self.extractor.nodes)} nodes"
        for layout_node_id in (None, node_id):
            yield ProgressMessage(label)
            subgraph = self.extractor.extract_subgraph(member_ids, layout_node_id)
            with create_temporary_directory(self.target) as directory:
                try:
                    run = self._create_session(subgraph, member_ids, directory).prepare_run()
                    verifier = Verifier(run.plan, run.inputs, label)
                    verification = yield from verifier.verify_nodes(continue_on_failure=False)
                except StridescopeError:
                    continue
            bad_node_id = str(verification["first_bad_node"])
            if verification["cause"] == cause and origin.intersection(run.plan.graph[bad_node_id].origin):
                return subgraph
        return None

    def _filter_options(self, member_ids: Collection[str]) -> Options:
        """Keep the overrides and edited kernels of `member_ids`. Nodes that passes create have ids SOURCE.SUFFIX."""
        options, provenance = self.session.options, Provenance(self.run.plan)
        kernels = ((provenance.find_plan_node(name).id, source) for name, source in options.kernels)
        return replace(
            options,
            overrides=tuple(
                override
                for override in options.overrides
                if override.node_id is None or override.node.partition(".")[0] in member_ids
            ),
            kernels=tuple(kernel for kernel in kernels if kernel[0].partition(".")[0] in member_ids),
        )

    def _create_session(self, subgraph: Subgraph, member_ids: Collection[str], directory: str) -> Session:
        path = Path(directory, self.target.name)
        path.write_bytes(subgraph.model.SerializeToString())
        return Session.from_source(path, self._filter_options(member_ids), subgraph.inputs)

    def _write_reproducer(
        self, subgraph: Subgraph, member_ids: list[str], node_id: str, cause: FailureCause
    ) -> ReductionResult:
        options = self._filter_options(member_ids)
        inputs_path, overrides_path, *kernel_paths = map(self.target.with_suffix, _list_auxiliary_suffixes(options))
        for path, (_, source) in zip(kernel_paths, options.kernels, strict=True):
            write_bytes(path, source.encode(errors="replace"))
        write_arrays(inputs_path, subgraph.inputs)
        if options.overrides:
            write_overrides(overrides_path, options.overrides)
        write_bytes(self.target, subgraph.model.SerializeToString())
        return ReductionResult(
            model=str(self.target),
            inputs=str(inputs_path),
            overrides=str(overrides_path) if options.overrides else None,
            nodes=len(member_ids),
            original_nodes=self.extractor.file_node_count,
            node=node_id,
            cause=cause,
            edited=[name for name, _ in options.kernels],
            kernels=list(map(str, kernel_paths)),
        )
