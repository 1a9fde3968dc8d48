"""Resident memory must not grow over 50 consecutive models. On a CPU device, it includes device buffers."""

import ctypes
import itertools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MODEL_COUNT, WARM_UP_COUNT = 50, 10
MAX_GROWTH_MB = 16
"""The size of one model's weights. The driver retains a small amount for each program that it has loaded."""


@pytest.fixture(autouse=True)
def fixed_mmap_threshold(monkeypatch):
    """With its dynamic mmap threshold, glibc retains a varying number of freed weight buffers for reuse."""
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 17))


def write_model(directory, model_index):
    """Each model has distinct shapes (and so distinct kernels) and distinct tensor names."""
    row_count, width = 100 + model_index, 2048
    weight = np.full((width, width), 1 / width, np.float32)
    names = [f"m{model_index}_{index}" for index in range(60)]
    nodes = [helper.make_node("MatMul", ["x", "w"], names[:1])]
    nodes += [helper.make_node("Softmax", [source], [target]) for source, target in itertools.pairwise(names)]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [row_count, width]) for name in ("x", names[-1])
    )
    graph = helper.make_graph(nodes, "m", [x], [y], [numpy_helper.from_array(weight, "w")])
    path = Path(directory, f"{model_index}.onnx")
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def read_rss_megabytes(pid):
    ctypes.CDLL(None).malloc_trim(0)  # This process started without MALLOC_MMAP_THRESHOLD_.
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def compute_growth(sizes):
    """Compare models 11-20 with the last ten. Use the minimum of each, since the allocator frees memory in steps."""
    return min(sizes[-WARM_UP_COUNT:]) - min(sizes[WARM_UP_COUNT : 2 * WARM_UP_COUNT])


def test_window_and_workers_do_not_leak_memory(launch, tmp_path):
    driver = launch()
    inspection, sizes = driver.inspection, []
    pids = inspection.workers.engine.pid, inspection.workers.layout.pid
    for model_index in range(MODEL_COUNT):
        path = write_model(tmp_path, model_index)
        inspection.open_source(str(path))
        assert driver.wait_until_idle().inspection.document["outcome"]["timing"], inspection.error
        path.unlink()
        sizes.append([read_rss_megabytes(pid) for pid in (*pids, "self")])
    assert (inspection.workers.engine.pid, inspection.workers.layout.pid) == pids
    growth_by_process = dict(
        zip(("engine", "layout", "window"), map(compute_growth, zip(*sizes, strict=True)), strict=True)
    )
    assert max(growth_by_process.values()) < MAX_GROWTH_MB, growth_by_process


_API_SCRIPT = """
import sys, stridescope
from inspector.test_memory_growth import MODEL_COUNT, read_rss_megabytes, write_model
for model_index in range(MODEL_COUNT):
    path = write_model(sys.argv[1], model_index)
    assert stridescope.compile(path).report()["summary"]["latency_ms"]
    path.unlink()
    print(read_rss_megabytes("self"))
"""


def test_api_does_not_leak_memory(tmp_path):
    tests_directory = Path(__file__).parents[1]
    process = subprocess.run(
        [sys.executable, "-c", _API_SCRIPT, tmp_path], cwd=tests_directory, capture_output=True, text=True
    )
    sizes = list(map(float, process.stdout.split()))
    assert len(sizes) == MODEL_COUNT, process.stderr
    assert compute_growth(sizes) < MAX_GROWTH_MB, sizes
