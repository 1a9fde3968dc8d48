"""Running a sequence of input shapes on one compiled model, and finding the layout changes between runs."""

from collections.abc import Iterable, Iterator, Mapping

from stridescope.debug.error_metrics import compute_error
from stridescope.debug.output_checks import OutputChecker
from stridescope.debug.provenance import get_output_sources
from stridescope.debug.records import LayoutChange, ShapeRunResult
from stridescope.debug.verify import verify_outputs
from stridescope.document import NodeRunRecord
from stridescope.ir.types import Array
from stridescope.messages import ProgressGenerator
from stridescope.reports import formatting
from stridescope.runtime.stepping import has_random_nodes
from stridescope.session.inputs import PreparedRun
from stridescope.session.run_records import build_run_record
from stridescope.session.streaming import run_stepwise


def run_sequence(runs: Iterable[PreparedRun]) -> ProgressGenerator[list[ShapeRunResult]]:
    run_results: list[ShapeRunResult] = []
    previous_records: Mapping[str, NodeRunRecord] = {}
    for run in runs:
        # Only the first run is stepped: later runs must see the previous run's memory, to expose stale-data faults.
        if not run_results:
            yield from run_stepwise(run)
        outputs, checker = _compute_outputs(run), OutputChecker(run.plan, run.inputs)
        max_error = max(compute_error(outputs[name], expected) for name, expected in checker.expected.items())
        is_correct = yield from _check_outputs(run, outputs, checker)
        run_record = build_run_record(run.plan.bind_inputs(run.inputs), run.inputs, False)
        run_results.append(
            ShapeRunResult(
                shapes={name: list(array.shape) for name, array in run.inputs.items()},
                dims=run_record["dims"],
                copy_kernels=run_record["summary"]["copy_kernels"] or 0,
                arena_bytes=run_record["summary"]["arena_bytes"] or 0,
                error=max_error,
                ok=is_correct,
                changes=[
                    change
                    for node_id, record in run_record["nodes"].items()
                    if node_id in previous_records
                    for change in _find_layout_changes(node_id, previous_records[node_id], record)
                ],
            )
        )
        previous_records = run_record["nodes"]
    return run_results


def _check_outputs(run: PreparedRun, outputs: Mapping[str, Array], checker: OutputChecker) -> ProgressGenerator[bool]:
    mismatches = yield from checker.compare_with_reference(outputs)
    if not mismatches or not all(map(checker.find_discontinuity, mismatches)):
        return not mismatches
    # Sampling can fail to reproduce a valid flip, which the per-node check always explains.
    return (yield from verify_outputs(run.plan, run.inputs, outputs))


def _compute_outputs(run: PreparedRun) -> Mapping[str, Array]:
    if not has_random_nodes(run.plan.graph):
        return run.plan.run(run.inputs)
    cursor = run.plan.create_cursor(run.inputs).seed_random_nodes()
    while cursor.next_node:
        cursor.step()
    return {name: cursor.read_value(node_id) for name, node_id in get_output_sources(run.plan.graph).items()}


def _find_layout_changes(node_id: str, before: NodeRunRecord, after: NodeRunRecord) -> Iterator[LayoutChange]:
    old_verdict, new_verdict = before["in_place"], after["in_place"]
    if old_verdict and new_verdict and old_verdict["actual"] != new_verdict["actual"]:
        old, new = ("in place" if verdict["actual"] else "copy" for verdict in (old_verdict, new_verdict))
        yield LayoutChange(node=node_id, what="verdict", before=old, after=new, reason=new_verdict["reason"])
    for old_tensor, new_tensor in zip(before["outputs"], after["outputs"], strict=True):
        if (old_tensor["pad_lower"], old_tensor["pad_upper"]) != (new_tensor["pad_lower"], new_tensor["pad_upper"]):
            old, new = (formatting.format_padding(tensor) or "none" for tensor in (old_tensor, new_tensor))
            yield LayoutChange(
                node=node_id, what="padding", before=old, after=new, reason=f"Its buffer is {new_tensor['buffer']}."
            )
