"""Runs the ONNX standard's node tests through `stridescope.onnx_backend`, and counts their outcomes.

python tests/models/node_cases.py [--device DEVICE] [--every N] [PATTERN]
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

from stridescope import StridescopeError, onnx_backend
from stridescope.ops.host import HostCall

RANDOM_CASES = {f"test_bernoulli{variant}{form}" for variant in ("", "_double", "_seed") for form in ("", "_expanded")}
"""Their expected outputs are one generator's random samples."""


def load_numeric_cases():
    """Return the cases whose inputs and outputs are all numeric tensors."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return [
        case
        for case in cases
        if all(
            value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING
            for value in (*case.model.graph.input, *case.model.graph.output)
        )
    ]


def _convert_to_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _replace_undefined_casts(case, inputs, expected):
    """Return `expected`, with the wrapped value where a float is out of range for a 2- or 4-bit integer.

    ONNX leaves that result undefined. The case takes it from ml_dtypes, whose result differs between releases.
    """
    is_cast = all(node.op_type in ("Cast", "CastLike") for node in case.model.graph.node)
    if not is_cast or expected.dtype.name not in ("int2", "uint2", "int4", "uint4"):
        return expected
    source = _convert_to_array(inputs[0]).astype(np.int64)
    wrapped = source.astype(expected.dtype)
    return np.where(wrapped.astype(np.int64) == source, expected, wrapped)


def _assert_output_matches(actual, expected, case):
    """Compare with the tolerances of ONNX's backend test runner."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    )
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    if expected.dtype.type.__module__ == "ml_dtypes":
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=case.atol)
    else:
        np.testing.assert_array_equal(actual, expected)


def run_case(case, device):
    """Return the outcome ("device", "host", "rejected", "random" or "wrong") and a detail to print."""
    try:
        prepared = onnx_backend.prepare(case.model, device)
        for inputs, outputs in case.data_sets:
            results = prepared.run(list(inputs))
            for actual, expected in zip(results, outputs, strict=True):
                expected_array = _replace_undefined_casts(case, inputs, _convert_to_array(expected))
                _assert_output_matches(actual, expected_array, case)
    except StridescopeError as error:
        return "rejected", str(error)
    except AssertionError as error:
        return "random" if case.name in RANDOM_CASES else "wrong", " ".join(str(error).split())
    calls = [
        node.op.title for plan in prepared.model.compiler.plans.values() for node in plan.graph.find_nodes(HostCall)
    ]
    return "host" if calls else "device", " ".join(calls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--device")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    counts = Counter()
    for case in [case for case in load_numeric_cases() if re.search(arguments.pattern, case.name)][:: arguments.every]:
        outcome, detail = run_case(case, arguments.device)
        counts[outcome] += 1
        if outcome in ("rejected", "wrong"):
            print(outcome, case.name, detail[:260], flush=True)
    print(dict(counts))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
