"""Times the debugger's commands on the zoo: `python tests/benchmarks/debugger.py ZOO [MODEL...] [--repeats N]`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def run_command(*argv):
    start = time.perf_counter()
    process = subprocess.run([sys.executable, "-m", "stridescope_inspector", *map(str, argv)], capture_output=True)
    if process.returncode:
        sys.exit((process.stdout + process.stderr).decode())
    return process.stdout.decode(), time.perf_counter() - start


def time_command(repeat_count, *argv):
    """The first run fills the kernel cache, and is excluded from the median."""
    runs = [run_command(*argv, "--json") for _ in range(repeat_count + 1)]
    return json.loads(runs[-1][0]), statistics.median(seconds for _, seconds in runs[1:]), runs[0][1]


def get_model_arguments(zoo, name):
    return zoo / f"{name}.onnx", "--inputs", zoo / f"{name}.inputs.npz"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zoo", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| Model | Nodes | Largest own error | Output error | Time |\n|---|---|---|---|---|")
    for name in args.models or sorted(path.stem for path in args.zoo.glob("*.onnx")):
        result, seconds, _ = time_command(args.repeats, "verify", *get_model_arguments(args.zoo, name))
        max_own_error = max(entry["own"] or 0 for entry in result["nodes"].values())
        output = max(output_error["error"] for output_error in result["outputs"])
        print(f"| {name} | {len(result['nodes'])} | {max_own_error:.0e} | {output:.0e} | {seconds:.1f} s |", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        yolo, report, kernel_path = (
            get_model_arguments(args.zoo, "yolo"),
            Path(directory, "yolo.json"),
            Path(directory, "edit.cl"),
        )
        run_command("report", *yolo, "--no-run", "-o", report)
        convolutions = [node["id"] for node in json.loads(report.read_text())["nodes"] if node["op"] == "Conv"]
        node = convolutions[len(convolutions) // 2]
        kernel_path.write_text(
            run_command("kernel", *yolo, node)[0].replace("op_result + extra0", "extra0 - op_result")
        )
        reduced_path = Path(directory, "small.onnx")
        result, seconds, first_seconds = time_command(
            args.repeats, "reduce", *yolo, "--kernel", f"{node}={kernel_path}", "-o", reduced_path
        )
    print(f"\nreduce at {node}: {result['original_nodes']} to {result['nodes']} nodes")
    print(f"{seconds:.1f} s, and {first_seconds:.1f} s the first time")


if __name__ == "__main__":
    main()
