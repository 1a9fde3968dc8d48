"""Times quantized models beside OpenVINO and ONNX Runtime on the CPU, and compares resident weights with file sizes.

    python tests/benchmarks/quantized_latency.py CASE... [--kernels N] [--one-thread]

A case is as in latency.py, or an OpenVINO IR, which ONNX Runtime skips. MODEL@INPUTS.npz names a file of inputs. The
engines alternate in one process, and each peer runs with its default options at the inputs' static shapes. With
--one-thread, each figure is the least CPU time of a run on one thread, which other processes disturb far less.
"""

import argparse
import os
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
from latency import create_openvino_runners, measure_latencies, parse_case, print_kernels

from stridescope.backends.onnxruntime.runner import import_onnxruntime
from stridescope.ir.symbol_bindings import SymbolBindings
from stridescope.ops.base import Constant
from stridescope.options import InputSpec, Options
from stridescope.runtime.memory_planner import compute_buffer_bytes
from stridescope.session.session import Session


def create_peer_runners(path, inputs, is_one_thread):
    runners, properties = {}, {"INFERENCE_NUM_THREADS": 1} if is_one_thread else {}
    try:
        [runners["OpenVINO"]] = create_openvino_runners(path, inputs, properties)
    except RuntimeError:
        print(f"OpenVINO rejects {path.name}")
    if path.suffix == ".onnx":
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(is_one_thread)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        runners["ONNX Runtime"] = lambda: session.run(None, inputs)
    return runners


def measure_cpu_times(runners):
    rounds = [
        [min(timeit.repeat(run, number=1, repeat=3, timer=time.process_time)) for run in runners] for _ in range(2)
    ]
    return 1e3 * np.min(rounds, axis=0)


def benchmark_case(case, kernel_count, is_one_thread, scratch_directory):
    name, _, suffix = case.partition("@")
    path, spec = (Path(name), InputSpec(suffix)) if suffix.endswith(".npz") else parse_case(case, scratch_directory)
    session = Session.from_source(path, Options("cpu"), spec)
    plan, inputs = session.prepare_run()
    runners = {"ours": lambda: plan.run(inputs)} | create_peer_runners(path, inputs, is_one_thread)
    measure_runners = measure_cpu_times if is_one_thread else measure_latencies
    latencies = dict(zip(runners, measure_runners(runners.values()), strict=True))
    speedup = min(latencies[engine] for engine in runners if engine != "ours") / latencies["ours"]
    resident_bytes = sum(compute_buffer_bytes(node, SymbolBindings({})) for node in plan.graph.find_nodes(Constant))
    file_bytes = (path.with_suffix(".bin") if path.suffix == ".xml" else path).stat().st_size
    times = "  ".join(f"{engine} {milliseconds:7.2f} ms" for engine, milliseconds in latencies.items())
    print(f"{path.stem:24} {speedup:5.2f}x  weights {resident_bytes / file_bytes:4.2f}x  {times}", flush=True)
    if kernel_count:
        print_kernels(session, kernel_count)
    return speedup, plan.device


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N slowest kernels")
    parser.add_argument("--one-thread", action="store_true")
    arguments = parser.parse_args()
    if arguments.one_thread:
        os.environ |= {"POCL_CPU_MAX_CU_COUNT": "1", "POCL_AFFINITY": "0"}
    with tempfile.TemporaryDirectory() as directory:
        speedups, devices = zip(
            *(
                benchmark_case(case, arguments.kernels, arguments.one_thread, Path(directory))
                for case in arguments.cases
            ),
            strict=True,
        )
    print(
        f"{devices[0].name}, {devices[0].target.integer_instructions}:",
        f"geometric mean {statistics.geometric_mean(speedups):.2f}x, minimum {min(speedups):.2f}x",
    )


if __name__ == "__main__":
    main()
