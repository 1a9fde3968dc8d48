"""Times Stridescope beside its peer in one run: host arrays in, host arrays out, warm.

    python tests/benchmarks/latency.py CASE... [--device D] [--precision f16] [--kernels N]

A case is MODEL.onnx, fed from MODEL.inputs.npz, or MODEL.onnx@SIZES with random inputs: `@batch=8,sequence=500` sets
dynamic dims, and `@8x3x225x225` gives an image model's input another shape. The peer is OpenVINO on a CPU, and on a
GPU the faster of eager PyTorch and torch.compile. Outputs are checked against ONNX Runtime with its optimization off.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import stridescope
from stridescope.backends.onnxruntime.runner import import_onnxruntime
from stridescope.backends.openvino.runner import import_openvino
from stridescope.messages import RunMessage
from stridescope.options import InputSpec, Options
from stridescope.session.session import Session
from stridescope.session.streaming import stream_inspection

TOLERANCE = {"f32": 1e-4, "f16": 1e-2}
ROUND_COUNT = 11
IDLE_SECONDS = 0.05
"""A peer's threads spin for a while after a run, which would slow the next engine."""


def measure_median_ms(run, seconds, warm_up_count=3, min_run_count=5):
    for _ in range(warm_up_count):
        run()
    times = []
    while len(times) < min_run_count or sum(times) < seconds:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure_latencies(runners):
    """Return the median milliseconds of each runner. Many short rounds expose all of them to the same system load."""

    def measure_after_idling(run):
        time.sleep(IDLE_SECONDS)
        return measure_median_ms(run, 0.05, warm_up_count=1, min_run_count=2)

    return np.median([list(map(measure_after_idling, runners)) for _ in range(ROUND_COUNT)], axis=0)


def parse_case(case, scratch_directory):
    name, _, sizes = case.partition("@")
    path = Path(name)
    if "=" in sizes:
        return path, InputSpec(dims={dim: int(size) for dim, size in (pair.split("=") for pair in sizes.split(","))})
    if not sizes:
        inputs = path.with_suffix(".inputs.npz")
        return path, InputSpec(str(inputs) if inputs.exists() else None)
    model = onnx.load(path)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, sizes.split("x"), strict=True):
        dim.dim_value = int(size)
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    onnx.save(model, scratch_directory / path.name)
    return scratch_directory / path.name, InputSpec()


def compute_relative_error(path, inputs, outputs):
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    expected = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(
        list(outputs), inputs
    )
    return max(
        np.linalg.norm(actual - reference) / np.linalg.norm(reference)
        for actual, reference in zip(outputs.values(), expected, strict=True)
    )


def create_openvino_runners(path, inputs, properties=None):
    core = import_openvino().Core()
    model = core.read_model(path)
    model.reshape({name: array.shape for name, array in inputs.items()})
    request = core.compile_model(
        model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"} | (properties or {})
    ).create_infer_request()
    return [lambda: request.infer(inputs, share_inputs=True, share_outputs=True)]


def print_kernels(session, count):
    """Print the slowest nodes, grouped by kernel and shape, with the fraction of the roofline that they reach."""
    run_record = [message.run for message in stream_inspection(session) if isinstance(message, RunMessage)][-1]
    peak, groups = session.compiler.device.measure_peak_performance(), {}
    for node in run_record["nodes"].values():
        if node["time_us"]:
            min_time_us = max(node["flops"] / peak["gflops"], node["bytes_moved"] / peak["gbytes_per_s"]) / 1e3
            key = node["kernel"], str(node["outputs"][0]["shape"]), node["flops"]
            groups.setdefault(key, []).append((node["time_us"], min_time_us))
    for (kernel, shape, _), rows in sorted(groups.items(), key=lambda group: -sum(row[0] for row in group[1]))[:count]:
        time_us, min_time_us = np.sum(rows, axis=0)
        fraction = min_time_us / time_us
        print(f"    {time_us:8.0f} us {len(rows):3} x {kernel:24} {shape:22} {fraction:4.0%} of the roofline")


def benchmark_case(case, options, kernel_count, scratch_directory):
    path, input_spec = parse_case(case, scratch_directory)
    session = Session.from_source(path, options, input_spec)
    plan, inputs = session.prepare_run()
    model = stridescope.compile(path, options.device, options.precision)
    error = compute_relative_error(path, inputs, model.run(inputs))
    if plan.device.target.is_gpu:
        from torch_peers import create_cuda_graph_runners

        peers = create_cuda_graph_runners(path.stem, inputs, options.precision)
    else:
        peers = create_openvino_runners(path, inputs)
    latency_ms, *peer_latencies = measure_latencies([lambda: model.run(inputs), *peers])
    peer_ms = min(peer_latencies)
    verdict = "" if error < TOLERANCE[options.precision] else "  WRONG"
    print(
        f"{Path(case).name:44} {latency_ms:9.3f} ms   peer {peer_ms:9.3f} ms   {peer_ms / latency_ms:5.2f}x",
        f"  error {error:.1e}{verdict}",
        flush=True,
    )
    if kernel_count:
        print_kernels(session, kernel_count)
    return peer_ms / latency_ms, not verdict, plan.device.name


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--device")
    parser.add_argument("--precision", default="f32")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N slowest kernels")
    arguments = parser.parse_args()
    options = Options(arguments.device, arguments.precision)
    with tempfile.TemporaryDirectory() as scratch_directory:
        ratios, correct_flags, device_names = zip(
            *(benchmark_case(case, options, arguments.kernels, Path(scratch_directory)) for case in arguments.cases),
            strict=True,
        )
    print(
        f"{device_names[0]}, {options.precision}:",
        f"geometric mean {statistics.geometric_mean(ratios):.2f}x, minimum {min(ratios):.2f}x",
    )
    raise SystemExit(not all(correct_flags))


if __name__ == "__main__":
    main()
