"""Test-case reduction for another engine: a minimal model, its data, and a script for the engine's bug tracker."""

from collections.abc import Iterable
from pathlib import Path

from stridescope.debug.error_metrics import OUTPUT_TOLERANCE
from stridescope.debug.fault_search import shrink_members
from stridescope.debug.output_checks import OutputChecker
from stridescope.debug.records import ReductionResult
from stridescope.debug.reduce import validate_reduction_paths
from stridescope.debug.subgraph_cut import SubgraphFiles
from stridescope.engines.faults import EngineFault, FaultIsolator, find_faults
from stridescope.engines.session import EngineSession
from stridescope.engines.verify import EngineVerifier
from stridescope.errors import InputError
from stridescope.files import write_arrays, write_bytes
from stridescope.messages import ProgressGenerator

_INPUTS_SUFFIX, _EXPECTED_SUFFIX, _SCRIPT_SUFFIX = ".inputs.npz", ".expected.npz", ".reproduce.py"
_MODEL_SUFFIXES = {"onnx": (".onnx",), "openvino": (".xml", ".bin")}

# No name from the model or the file system is written into the script: it finds its files by its own name.
_SCRIPT = '''\
"""Reproduces a fault of {engine}. The exit status is 1 while the fault exists.

The model, its inputs, and the outputs that NumPy computes for them are in the files next to this one.
"""

import sys
from pathlib import Path

import numpy as np

{body}

def count_mismatches(actual, expected):
    if actual.shape != expected.shape:
        return max(actual.size, expected.size, 1)
    if expected.dtype.kind != "f":
        # A quantizing kernel may round to the adjacent level.
        step = 1 if expected.dtype.kind in "iu" and expected.dtype.itemsize <= 2 else 0
        return np.count_nonzero(np.abs(actual.astype(np.int64) - expected.astype(np.int64)) > step)
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    scale = float(np.median(magnitudes)) if magnitudes.size else 1.0
    return np.count_nonzero(~np.isclose(actual, expected, rtol={tolerance}, atol={tolerance} * scale, equal_nan=True))


def compare_outputs(label, outputs, expected):
    is_correct = True
    for name, values in expected.items():
        actual = np.asarray(outputs[name])
        count = count_mismatches(actual, values)
        print(f"{{label}}: {{count}} of {{values.size}} elements of {{name!r}} differ from the expected ones")
        if count:
            print(f"  actual   {{actual.shape}}: {{actual.ravel()[:6]}}")
            print(f"  expected {{values.shape}}: {{values.ravel()[:6]}}")
        is_correct &= not count
    return is_correct


def main():
    stem = str(Path(__file__).resolve()).removesuffix("{script_suffix}")
    model_path = stem + "{model_suffix}"
    inputs, expected = (dict(np.load(stem + suffix)) for suffix in ("{inputs_suffix}", "{expected_suffix}"))
    compare_outputs("baseline", run_baseline(model_path, inputs), expected)
    return 0 if compare_outputs("as configured", run_engine(model_path, inputs), expected) else 1


if __name__ == "__main__":
    sys.exit(main())
'''


class EngineModelReducer:
    def __init__(self, session: EngineSession, target: Path, protected_files: Iterable[str | None] = ()) -> None:
        """Validate the output paths. The arguments and errors are those of `ModelReducer`."""
        self._session, self._target = session, target
        model_suffix, *weight_suffixes = _MODEL_SUFFIXES[session.source_model.format_name]
        suffixes = (*weight_suffixes, _INPUTS_SUFFIX, _EXPECTED_SUFFIX, _SCRIPT_SUFFIX)
        validate_reduction_paths(session.reference, target, suffixes, protected_files, model_suffix)

    def reduce_model(self) -> ProgressGenerator[ReductionResult | None]:
        """Write the smallest subgraph that was confirmed to have the first fault. Return None if there is no fault."""
        fault = next(iter((yield from find_faults(self._session, "Verifying", finds_all=False))), None)
        if fault is None:
            return None
        if fault.cause == "not-finite":
            raise InputError(fault.reason)
        isolator = FaultIsolator(self._session, fault)
        if not (neighborhood := (yield from isolator.find_neighborhood())):
            copy = "an exported copy without overrides" if self._session.options.overrides else "an exported copy"
            raise InputError(f"cannot reduce: the original model fails, but {copy} does not")
        member_ids, subgraph = yield from shrink_members(*neighborhood, isolator.find_failing_subgraph)
        return self._write_reproducer(isolator, subgraph, member_ids, fault)

    def _write_reproducer(
        self, isolator: FaultIsolator, subgraph: SubgraphFiles, member_ids: list[str], fault: EngineFault
    ) -> ReductionResult:
        inputs_path, expected_path, script_path = map(
            self._target.with_suffix, (_INPUTS_SUFFIX, _EXPECTED_SUFFIX, _SCRIPT_SUFFIX)
        )
        with isolator.open_session(subgraph) as session:
            expected = OutputChecker(*session.reference.prepare_run()).expected
            tolerance = OUTPUT_TOLERANCE if fault.cause == "crash" else EngineVerifier(session).record["tolerance"]
        script = _SCRIPT.format(
            engine=f"{session.backend.title} {session.engine.get_version()}",
            body=session.engine.format_script_body(session.options),
            tolerance=tolerance,
            model_suffix=self._target.suffix,
            script_suffix=_SCRIPT_SUFFIX,
            inputs_suffix=_INPUTS_SUFFIX,
            expected_suffix=_EXPECTED_SUFFIX,
        )
        write_arrays(inputs_path, subgraph.inputs)
        write_arrays(expected_path, expected)
        write_bytes(script_path, script.encode())
        subgraph.write_model(self._target)
        return ReductionResult(
            model=str(self._target),
            inputs=str(inputs_path),
            overrides=None,
            nodes=subgraph.node_count,
            original_nodes=isolator.extractor.file_node_count,
            node=fault.node_id or member_ids[-1],
            cause=fault.cause,
            edited=[],
            kernels=[],
            expected=str(expected_path),
            script=str(script_path),
        )
