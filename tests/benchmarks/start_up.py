"""Times start-up and the first run at a new shape, each in a new process.

    python tests/benchmarks/start_up.py IMAGE_MODEL.onnx TEXT_MODEL.onnx

Each model needs its MODEL.inputs.npz. The text model's inputs must be [batch, sequence].
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def run_first_inference(path):
    import stridescope

    model = stridescope.compile(path)
    inputs = dict(np.load(path.with_suffix(".inputs.npz")))
    model.run(inputs)
    return model, inputs


def measure_new_lengths(path):
    model, inputs = run_first_inference(path)
    overheads = []
    for length in range(20, 40):
        truncated_inputs = {name: array[:, :length] for name, array in inputs.items()}
        times = []
        for _ in range(4):
            start = time.perf_counter()
            model.run(truncated_inputs)
            times.append(time.perf_counter() - start)
        overheads.append(times[0] - statistics.median(times[1:]))
    print(json.dumps([statistics.median(overheads) * 1e3, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3]))


def time_subprocess(task, path, cache):
    start = time.perf_counter()
    environment = os.environ | {"XDG_CACHE_HOME": cache, "CUDA_CACHE_PATH": cache}
    process = subprocess.run([sys.executable, __file__, task, path], env=environment, check=True, capture_output=True)
    return time.perf_counter() - start, process.stdout


def main(image_model, text_model):
    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            times.append([time_subprocess("first_inference", image_model, cache)[0] for _ in range(2)])
    cold, warm = np.median(times, axis=0)
    print(f"Process start to first result, {Path(image_model).stem}: {cold:.1f} s cold, {warm:.1f} s warm")
    with tempfile.TemporaryDirectory() as cache:
        overhead_ms, peak_megabytes = json.loads(time_subprocess("new_lengths", text_model, cache)[1])
    print(f"A new sequence length, {Path(text_model).stem}: {overhead_ms:+.1f} ms")
    print(f"Peak host memory: {peak_megabytes:.0f} MB, for a file of {Path(text_model).stat().st_size / 1e6:.0f} MB")


if __name__ == "__main__":
    tasks = {"first_inference": run_first_inference, "new_lengths": measure_new_lengths}
    if sys.argv[1] in tasks:
        tasks[sys.argv[1]](Path(sys.argv[2]))
    else:
        main(*sys.argv[1:])
