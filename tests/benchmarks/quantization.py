"""Measures the accuracy analysis against ONNX Runtime's quantization tools.

python tests/benchmarks/quantization.py agreement FLOAT.onnx QDQ.onnx INPUTS.npz [--engine ENGINE]
python tests/benchmarks/quantization.py planted FLOAT.onnx QDQ.onnx INPUTS.npz [--trials N]
python tests/benchmarks/quantization.py speed FLOAT.onnx QUANTIZED.onnx INPUTS.npz [--trials N]

agreement: each tensor's SQNR beside that of `qdq_loss_debug`.
planted: multiplies or divides one scale of a random layer by 8, or by 32 or 128 if that loses less than 3 dB at the
    output, and checks the ranking and the written model.
speed: the commands' times beside that of `run`, and beside quantizing again without each layer, for N layers.
"""

import argparse
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import stridescope
from stridescope.backends.onnxruntime.runner import import_onnxruntime, run_model

SCALE_FACTORS = (8, 32, 128)
MIN_LOSS_DB = 3
RECOVERY_MARGIN_DB = 2


def import_quantization():
    import_onnxruntime()
    logging.disable(logging.WARNING)
    from onnxruntime import quantization

    return quantization


def create_reader(inputs):
    class SampleReader(import_quantization().CalibrationDataReader):
        def __init__(self):
            self.samples = [inputs]

        def get_next(self):
            return self.samples.pop() if self.samples else None

    return SampleReader()


def compute_output_sqnr(expected, actual):
    ratios = (np.linalg.norm(array) / np.linalg.norm(actual[name] - array) for name, array in expected.items())
    return float(20 * np.log10(min(ratios)))


def measure_agreement(args, inputs, directory):
    import_quantization()
    from onnxruntime.quantization import qdq_loss_debug as debug

    activations = []
    for path in (args.candidate, args.reference):
        debug.modify_model_output_intermediate_tensors(path, directory / "augmented.onnx")
        activations.append(debug.collect_activations(str(directory / "augmented.onnx"), create_reader(inputs)))
    errors = debug.compute_activation_error(debug.create_activation_matching(*activations))
    expected = {name: float(error["xmodel_err"]) for name, error in errors.items()}
    weight_errors = debug.compute_weight_error(debug.create_weight_matching(str(args.reference), str(args.candidate)))
    # qdq_loss_debug turns the optimizer off, so that each layer runs in float between its quantizers.
    options = {"engine": args.engine, "optimization_level": "disabled" if args.engine == "onnxruntime" else "all"}
    report = stridescope.analyze_accuracy(args.reference, args.candidate, inputs, **options)
    for kind, expected_db in (("tensors", expected), ("weights", weight_errors)):
        actual_db = {record["name"]: record["sqnr_db"] for record in report[kind]}
        gaps = {name: abs(actual_db[name] - float(db)) for name, db in expected_db.items() if name in actual_db}
        worst_name = max(gaps, key=gaps.get)
        print(
            f"{kind}: {len(gaps)} of {len(expected_db)} matched, median gap {statistics.median(gaps.values()):.3f} dB,"
            f" largest {gaps[worst_name]:.3f} dB at {worst_name},"
            f" {sum(gap > 0.5 for gap in gaps.values())} above 0.5 dB;"
            f" missing: {sorted(expected_db.keys() - gaps.keys())}"
        )


def list_layer_scales(model):
    """Return, by layer name, the names of the scales of its weight and of its output."""
    producers = {name: node for node in model.graph.node for name in node.output}
    initializer_names = {tensor.name for tensor in model.graph.initializer}
    output_scales = {node.input[0]: node.input[1] for node in model.graph.node if node.op_type == "QuantizeLinear"}
    scales = {}
    for node in model.graph.node:
        dequantizer = producers.get(node.input[1]) if node.op_type in ("Conv", "MatMul", "Gemm") else None
        if dequantizer and dequantizer.op_type == "DequantizeLinear" and dequantizer.input[0] in initializer_names:
            scales[node.name] = [dequantizer.input[1], *filter(None, [output_scales.get(node.output[0])])]
    return scales


def count_quantizers(path):
    return sum(node.op_type in ("QuantizeLinear", "DequantizeLinear") for node in onnx.load(path).graph.node)


def write_corrupt_model(source_path, scale_name, factor, output_path):
    model = onnx.load(source_path)
    [tensor] = (tensor for tensor in model.graph.initializer if tensor.name == scale_name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(factor)), scale_name))
    onnx.save(model, output_path)


def run_planted_trials(args, inputs, directory):
    rng, expected = random.Random(0), run_model(str(args.reference), inputs, ())
    intact_db = compute_output_sqnr(expected, run_model(str(args.candidate), inputs, ()))
    scales, quantizer_count = list_layer_scales(onnx.load(args.candidate)), count_quantizers(args.candidate)
    corrupt_path, fixed_path = directory / "corrupt.onnx", directory / "fixed.onnx"
    first_count = recovered_count = 0
    for layer_name in rng.sample(sorted(scales), args.trials):
        scale_name, direction = rng.choice(scales[layer_name]), rng.choice((1, -1))
        for factor in (magnitude**direction for magnitude in SCALE_FACTORS):
            write_corrupt_model(args.candidate, scale_name, factor, corrupt_path)
            if compute_output_sqnr(expected, run_model(str(corrupt_path), inputs, ())) < intact_db - MIN_LOSS_DB:
                break
        report = stridescope.analyze_accuracy(
            args.reference,
            corrupt_path,
            inputs,
            min_sqnr_db=intact_db - RECOVERY_MARGIN_DB,
            output_path=fixed_path,
            engine=args.engine,
        )
        rank = [layer["node"] for layer in report["sensitivity"]].index(layer_name) + 1
        fixed_db = compute_output_sqnr(expected, run_model(str(fixed_path), inputs, ()))
        kept_share = count_quantizers(fixed_path) / quantizer_count
        first_count += rank == 1
        recovered_count += fixed_db >= intact_db - RECOVERY_MARGIN_DB and kept_share > 0.9
        print(
            f"{scale_name} × {factor:g}: {report['output_sqnr_db']:.1f} dB, rank {rank}, fixed {fixed_db:.1f} dB with"
            f" {len(report['fix']['float_nodes'])} in float and {kept_share:.1%} of the quantizers",
            flush=True,
        )
    print(f"intact {intact_db:.1f} dB; of {args.trials}: ranked first {first_count}, recovered {recovered_count}")


def read_clocks():
    """Return the wall time, and the CPU time of this process and its children, which other load distorts less."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def format_seconds(seconds):
    return f"{seconds[0]:.1f} s ({seconds[1]:.1f} s of CPU)"


def format_ratio(ratios):
    return f"{ratios[0]:.1f} ({ratios[1]:.1f}) times"


def time_command(*arguments):
    """Return the times of the second run, for which the kernel cache is warm."""
    for _ in range(2):
        start, command = read_clocks(), [sys.executable, "-m", "stridescope_inspector", *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True)
    return read_clocks() - start


def time_requantization(args, inputs, directory):
    """Return the time to quantize without one layer and run the result, and the number of quantized layers."""
    quantization, candidate = import_quantization(), onnx.load(args.candidate)
    integer_nodes = [node for node in candidate.graph.node if node.op_type == "MatMulInteger"]
    layer_names = [node.name.removesuffix("_quant") for node in integer_nodes] or list(list_layer_scales(candidate))
    times, path = [], directory / "requantized.onnx"
    for name in random.Random(0).sample(layer_names, args.trials):
        start = read_clocks()
        if integer_nodes:
            quantization.quantize_dynamic(args.reference, path, ["MatMul"], nodes_to_exclude=[name])
        else:
            options = {
                "per_channel": True,
                "activation_type": quantization.QuantType.QUInt8,
                "nodes_to_exclude": [name],
            }
            quantization.quantize_static(args.reference, path, create_reader(inputs), **options)
        import_onnxruntime().InferenceSession(path).run(None, inputs)
        times.append(read_clocks() - start)
    return np.median(times, axis=0), len(layer_names)


def measure_speed(args, inputs, directory):
    options = "--inputs", args.inputs, "--engine", args.engine
    run_seconds = time_command("run", args.reference, "-o", directory / "outputs.npz", *options)
    print(f"run: {format_seconds(run_seconds)}", flush=True)
    for label, flags in (("comparison", ()), ("comparison and ranking", ("--sensitivity",))):
        seconds = time_command("accuracy", args.reference, args.candidate, *flags, *options)
        print(f"{label}: {format_seconds(seconds)}, {format_ratio(seconds / run_seconds)} that", flush=True)
    layer_seconds, layer_count = time_requantization(args, inputs, directory)
    total_seconds = layer_seconds * layer_count
    print(
        f"quantizing again: {format_seconds(layer_seconds)} for each of {layer_count} layers,"
        f" {format_ratio(total_seconds / seconds)} as long as the ranking"
    )


def main():
    commands = {"agreement": measure_agreement, "planted": run_planted_trials, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    for name in ("reference", "candidate", "inputs"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--engine", default="opencl")
    parser.add_argument("--trials", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        commands[args.command](args, dict(np.load(args.inputs)), Path(directory))


if __name__ == "__main__":
    main()
