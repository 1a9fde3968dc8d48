"""Measures the time and memory that the window needs to draw a model with 3 GB of external weights.

python tests/benchmarks/models_large.py

The weights are a sparse file of zeros. The memory is the peak sum over the window's processes, so this needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import onnx
from onnx import helper

LAYER_COUNT, WIDTH = 48, 4096


def write_model(directory):
    nodes, weights, size = [], [], 4 * WIDTH**2
    for index in range(LAYER_COUNT):
        weights.append(onnx.TensorProto(name=f"w{index}", data_type=1, dims=[WIDTH, WIDTH], data_location=1))
        weights[-1].external_data.add(key="location", value="weights.data")
        weights[-1].external_data.add(key="offset", value=str(index * size))
        nodes += [
            helper.make_node("MatMul", [f"x{index}", f"w{index}"], [f"p{index}"]),
            helper.make_node("Relu", [f"p{index}"], [f"x{index + 1}"]),
        ]
    input_and_output = [helper.make_tensor_value_info(f"x{index}", 1, ["batch", WIDTH]) for index in (0, LAYER_COUNT)]
    model = helper.make_model(helper.make_graph(nodes, "large", input_and_output[:1], input_and_output[1:], weights))
    (directory / "large.onnx").write_bytes(model.SerializeToString())
    with (directory / "weights.data").open("wb") as file:
        file.truncate(LAYER_COUNT * size)
    return directory / "large.onnx"


def measure_resident_bytes(pid):
    """Return the proportional set size of a process and its descendants."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith("Pss:")) + sum(
            map(measure_resident_bytes, children)
        )
    return 0


def main():
    with tempfile.TemporaryDirectory() as directory:
        model = write_model(Path(directory))
        command = [
            sys.executable,
            "-m",
            "stridescope_inspector",
            model,
            "--no-run",
            "--screenshot",
            f"{directory}/shot.png",
        ]
        start, peak = time.perf_counter(), 0
        window = subprocess.Popen(command, env=os.environ | {"QT_QPA_PLATFORM": "offscreen"})
        while window.poll() is None:
            peak = max(peak, measure_resident_bytes(window.pid))
            time.sleep(0.05)
        print(f"every pass drawn and saved after {time.perf_counter() - start:.1f} s, with {peak / 1e6:.0f} MB")
        return window.returncode


if __name__ == "__main__":
    sys.exit(main())
