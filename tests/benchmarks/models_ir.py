"""Converts the zoo to OpenVINO IR, and prints how far Stridescope's outputs are from those of OpenVINO's CPU plugin.

python tests/benchmarks/models_ir.py ZOO_DIRECTORY [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import stridescope
from stridescope.backends.openvino.runner import import_openvino

ov = import_openvino()


def measure_error(model, inputs, compressed, directory):
    """Return the largest relative L2 error among the outputs, and the number of host nodes."""
    path = Path(directory) / "model.xml"
    ov.save_model(ov.Core().read_model(model), path, compress_to_fp16=compressed)
    oracle = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"})
    expected = list(oracle(inputs).values())
    del oracle
    compiled = stridescope.compile(path)
    pairs = zip(compiled.run(inputs).values(), expected, strict=True)
    error = max(np.linalg.norm(actual - reference) / np.linalg.norm(reference) for actual, reference in pairs)
    return error, compiled.report(run=False)["summary"]["host_nodes"]


def main(zoo, *names):
    for name in names or sorted(path.stem for path in Path(zoo).glob("*.onnx")):
        inputs = dict(np.load(Path(zoo) / f"{name}.inputs.npz"))
        for compressed in (False, True):
            with tempfile.TemporaryDirectory() as directory:
                error, host_node_count = measure_error(Path(zoo) / f"{name}.onnx", inputs, compressed, directory)
            print(
                f"{name:14} {'f16' if compressed else 'f32'} weights  {error:.1e}  {host_node_count} host nodes",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
