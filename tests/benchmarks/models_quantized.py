"""Measures a quantized model's error against ONNX Runtime, and how much of it comes from rounding.

python tests/benchmarks/models_quantized.py MODEL.onnx INPUTS.npz [--device DEVICE]

A float near the midpoint of two quantization levels may round either way, and each later quantizer amplifies the
difference. Two further runs isolate that. Stridescope runs with ONNX Runtime's value for each 8-bit tensor, so that no
difference propagates. ONNX Runtime runs with Stridescope's value for the first tensor that differs, which gives the
error that this tensor alone causes.
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

sys.path.insert(0, str(Path(__file__).parents[1]))

from models.model_factories import ModelRunner, run_onnxruntime


def _compute_relative_error(outputs, expected):
    return max(float(np.linalg.norm(outputs[name] - x) / np.linalg.norm(x)) for name, x in expected.items())


def _add_outputs(model, names):
    extended = onnx.ModelProto()
    extended.CopyFrom(model)
    output_names = {output.name for output in model.graph.output}
    extended.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in output_names)
    return extended


def _replace_with_inputs(model, quantized):
    """Make each tensor in `quantized` an output, and connect its consumers to a new input."""
    modified = _add_outputs(model, quantized)
    for node in modified.graph.node:
        node.input[:] = [f"{name}.replacement" if name in quantized else name for name in node.input]
    modified.graph.input.extend(
        helper.make_tensor_value_info(f"{name}.replacement", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in quantized.items()
    )
    return modified


def _build_replacement_inputs(quantized):
    return {f"{name}.replacement": x for name, x in quantized.items()}


def measure_quantization_error(model, inputs, device_kind=None):
    expected = run_onnxruntime(model, inputs)
    quantizing_nodes = [node for node in model.graph.node if node.op_type.startswith(("Q", "DynamicQuantizeLinear"))]
    intermediates = run_onnxruntime(
        _add_outputs(model, [name for node in quantizing_nodes for name in node.output]), inputs
    )
    quantized = {name: x for name, x in intermediates.items() if x.dtype in (np.uint8, np.int8)}
    forced_runner = ModelRunner(_replace_with_inputs(model, quantized), device_kind)
    forced_outputs = forced_runner.run(**inputs, **_build_replacement_inputs(quantized))
    actual = ModelRunner(_add_outputs(model, quantized), device_kind).run(**inputs)
    first_mismatch = dict([(name, actual[name]) for name, x in quantized.items() if (actual[name] != x).any()][:1])
    perturbed_inputs = inputs | _build_replacement_inputs(first_mismatch)
    perturbed_outputs = run_onnxruntime(_replace_with_inputs(model, first_mismatch), perturbed_inputs)
    level_differences = np.concatenate(
        [np.abs(forced_outputs[name].astype(np.int16) - x).ravel() for name, x in quantized.items()]
    )
    return {
        "error": _compute_relative_error(ModelRunner(model, device_kind).run(**inputs), expected),
        "first_mismatch_count": sum(int(np.count_nonzero(x != quantized[name])) for name, x in first_mismatch.items()),
        "oracle_error_with_first_mismatch": _compute_relative_error(perturbed_outputs, expected),
        "error_with_oracle_tensors": _compute_relative_error(forced_outputs, expected),
        "quantized_value_count": level_differences.size,
        "mismatch_count": int(np.count_nonzero(level_differences)),
        "max_level_difference": int(level_differences.max()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs")
    parser.add_argument("--device", choices=["reference", "cpu", "gpu"])
    arguments = parser.parse_args()
    print(
        json.dumps(
            measure_quantization_error(onnx.load(arguments.model), dict(np.load(arguments.inputs)), arguments.device)
        )
    )
