"""Times `stridescope report` with empty caches, and then with warm ones.

    python tests/benchmarks/cold_report.py MODEL.onnx... [--repeats N]

Each time is the median of the repeats, from the start of the command to its exit. CPU time covers all its processes.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_report(path, directory):
    """Return the wall time and the CPU time in seconds."""
    environment = os.environ | dict.fromkeys(("XDG_CACHE_HOME", "CUDA_CACHE_PATH", "POCL_CACHE_DIR"), directory)
    argv = [sys.executable, "-m", "stridescope_inspector", "report", path, "-o", Path(directory, "report.json")]
    start, cpu_start = time.perf_counter(), get_child_cpu_seconds()
    subprocess.run(argv, env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start, get_child_cpu_seconds() - cpu_start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    ratios = []
    for path in arguments.models:
        samples = []
        for _ in range(arguments.repeats):
            with tempfile.TemporaryDirectory() as directory:
                samples.append([time_report(path, directory) for _ in range(2)])
        (cold, cold_cpu), (warm, warm_cpu) = np.median(samples, axis=0)
        ratios.append(cold / warm)
        print(
            f"{path.stem:24} cold {cold:5.1f} s   warm {warm:5.1f} s   {ratios[-1]:4.1f}x",
            f"  CPU time {cold_cpu:5.1f} s and {warm_cpu:5.1f} s",
            flush=True,
        )
    print(f"maximum {max(ratios):.1f}x, median {np.median(ratios):.1f}x")


if __name__ == "__main__":
    main()
