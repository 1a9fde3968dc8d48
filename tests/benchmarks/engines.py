"""Checks another engine's graph, times and debugger on real models.

    python tests/benchmarks/engines.py CHECK MODEL... [--engine onnxruntime|openvino]

A model is fed from MODEL.inputs.npz, or else with random inputs. The exit status is 1 if a model misses a target.

    mapping  Every timed node has a shape and a format, and 98% of the time is mapped to source nodes.
    verify   `verify` passes, which confirms each mapping by value.
    latency  The latency that the window and reports show is within 5% of a plain script's.
    load     `report` takes at most twice the plain script's load time plus 3 s.
    blame    With each of two patterns that ONNX Runtime 1.32 miscompiles embedded, `blame` names the pass in a minute.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx

from stridescope.engines.session import EngineSession
from stridescope.engines.streaming import measure_run
from stridescope.options import InputSpec, Options

PLAIN_SCRIPTS = {
    "onnxruntime": """
from stridescope.backends.onnxruntime.runner import import_onnxruntime
onnxruntime = import_onnxruntime()
def load_model(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)
""",
    "openvino": """
from stridescope.backends.openvino.runner import import_openvino
core = import_openvino().Core()
def load_model(path):
    return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}).create_infer_request().infer
""",
}
PLAIN_LOOP = """
import statistics, sys, time, numpy
inputs = dict(numpy.load(sys.argv[2]))
start = time.perf_counter()
run_model = load_model(sys.argv[1])
print(time.perf_counter() - start, flush=True)
for _ in sys.stdin:
    times = []
    while len(times) < 3 or sum(times[1:]) < 0.3:
        start = time.perf_counter()
        run_model(inputs)
        times.append(time.perf_counter() - start)
    print(statistics.median(times[1:]) * 1e3, flush=True)
"""
"""Prints the load time in seconds, and then a latency in ms for each line of its input."""
SPIN_WAIT_SECONDS = 0.1
"""An engine's threads keep the cores busy for a while after a run."""
FAULTY_PATTERNS = {
    "MatmulTransposeFusion": (
        (4, 3),
        "float[4] w = {1, -2, 3, 4}",
        "t = Transpose<perm = [1, 0]>(x)  y = MatMul(t, w)",
    ),
    "LayerNormFusion": (
        (2, 4, 4),
        "float four = {4}, float epsilon = {1e-5}, float[4] scale = {1, 2, 3, 4}, int64[1] axes = {-1}",
        """mean = MEAN(x)  centered = Sub(x, mean)  power = Pow(centered, four)  moment = MEAN(power)
        shifted = Add(moment, epsilon)  root = Sqrt(shifted)  unit = Div(centered, root)  scaled = Mul(unit, scale)
        y = Add(scaled, scale)""",
    ),
}
"""By the start of the faulty pass's name: the shape of x, the constants, and the nodes that compute y."""


def run_command(command, model_path, inputs_path, engine, *arguments):
    argv = [sys.executable, "-m", "stridescope_inspector", command, model_path, "--inputs", inputs_path]
    start = time.perf_counter()
    process = subprocess.run([*argv, "--engine", engine, *arguments], capture_output=True, text=True, check=False)
    if process.returncode > 1:
        raise RuntimeError(process.stderr.strip())
    return process.stdout, time.perf_counter() - start


def read_report(model_path, inputs_path, engine, directory):
    _, seconds = run_command("report", model_path, inputs_path, engine, "-o", directory / "report.json", "--no-passes")
    return json.loads((directory / "report.json").read_text()), seconds


def check_mapping(model_path, inputs_path, engine, directory):
    report, _ = read_report(model_path, inputs_path, engine, directory)
    nodes = [node for node in report["nodes"] if node["time_us"] is not None]
    incomplete_count = sum(
        any(tensor["shape"] is None or tensor["format"] is None for tensor in node["outputs"]) for node in nodes
    )
    share = sum(node["time_us"] for node in nodes if node["origin"]) / sum(node["time_us"] for node in nodes)
    text = f"{len(nodes)} timed nodes, {incomplete_count} without a shape or format, {share:.1%} of the time mapped"
    return not incomplete_count and share >= 0.98, text


def check_verification(model_path, inputs_path, engine, directory):
    output, seconds = run_command("verify", model_path, inputs_path, engine, "--json")
    verification = json.loads(output)
    return verification["ok"], f"{seconds:.1f} s: {verification['reason']}"


def start_plain_script(model_path, inputs_path, engine):
    argv = [sys.executable, "-c", PLAIN_SCRIPTS[engine] + PLAIN_LOOP, model_path, inputs_path]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def check_load_time(model_path, inputs_path, engine, directory, repeat_count):
    samples = []
    for _ in range(repeat_count):
        with start_plain_script(model_path, inputs_path, engine) as script:
            limit_seconds = 2 * float(script.stdout.readline()) + 3
        samples.append((read_report(model_path, inputs_path, engine, directory)[1], limit_seconds))
    report_seconds, limit_seconds = map(statistics.median, zip(*samples, strict=True))
    return report_seconds <= limit_seconds, f"report {report_seconds:.1f} s, limit {limit_seconds:.1f} s"


def measure_plain_latency(script):
    time.sleep(SPIN_WAIT_SECONDS)
    print(file=script.stdin, flush=True)
    latency_ms = float(script.stdout.readline())
    time.sleep(SPIN_WAIT_SECONDS)
    return latency_ms


def check_latency(model_path, inputs_path, engine, directory, repeat_count):
    """The plain script runs directly before and after each measurement, which cancels changes of the system load."""
    session = EngineSession.from_source(model_path, Options(engine=engine), InputSpec(str(inputs_path)))
    samples = []
    with closing(session), start_plain_script(model_path, inputs_path, engine) as script:
        script.stdout.readline()
        session.load_model(expects_profile=True)
        for _ in range(repeat_count):
            progress = measure_run(session)
            next(message for message in progress if message.label == "Profiling")
            next(progress)
            before_ms = measure_plain_latency(script)
            list(progress)
            plain_ms = statistics.geometric_mean([before_ms, measure_plain_latency(script)])
            samples.append((session.timed_run["summary"]["latency_ms"], plain_ms))
    shown_ms, plain_ms = map(statistics.median, zip(*samples, strict=True))
    deviation = statistics.median(shown / plain for shown, plain in samples) - 1
    return abs(deviation) <= 0.05, f"latency {shown_ms:.2f} ms, plain {plain_ms:.2f} ms ({deviation:+.1%})"


def embed_pattern(model, shape, constants, body):
    """Add one element of the pattern's output to the result of the model's middle Conv or matrix product."""
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    for name in ("x", "power"):
        body = body.replace(
            f"MEAN({name})", f"ReduceMean({name}, axes)" if opset >= 18 else f"ReduceMean<axes = [-1]>({name})"
        )
    pattern = onnx.parser.parse_graph(
        f"""g (host) => (result) <{constants}, int64[1] flat = {{-1}}, int64[1] zero = {{0}}, int64[1] one = {{1}},
            int64[1] count = {{{np.prod(shape)}}}, int64[{len(shape)}] shape = {{{", ".join(map(str, shape))}}}> {{
            vector = Reshape(host, flat)  head = Slice(vector, zero, count)  x = Reshape(head, shape)  {body}
            flat_y = Reshape(y, flat)  first = Slice(flat_y, zero, one)  result = Add(host, first)
        }}"""
    )
    pattern = onnx.compose.add_prefix_graph(pattern, "embedded/")
    indices = [index for index, node in enumerate(model.graph.node) if node.op_type in ("Conv", "MatMul", "Gemm")]
    index = indices[len(indices) // 2]
    pattern.node[-1].output[0], model.graph.node[index].output[0] = model.graph.node[index].output[0], "embedded/host"
    for offset, node in enumerate(pattern.node, index + 1):
        model.graph.node.insert(offset, node)
    model.graph.initializer.extend(pattern.initializer)
    model.ir_version = max(model.ir_version, 4)
    return model


def check_blame(model_path, inputs_path, engine, directory):
    results = []
    for pass_name, pattern in FAULTY_PATTERNS.items():
        onnx.save(embed_pattern(onnx.load(model_path), *pattern), directory / "faulty.onnx")
        output, seconds = run_command("blame", directory / "faulty.onnx", inputs_path, engine, "--json")
        blame = json.loads(output)
        text = f"{blame['stage'] or blame['reason']} in {seconds:.1f} s and {blame['trials']} trials"
        results.append(((blame["stage"] or "").startswith(pass_name) and seconds <= 60, text))
    return all(is_met for is_met, _ in results), "; ".join(text for _, text in results)


def find_inputs(model_path, engine, directory):
    if (path := model_path.with_suffix(".inputs.npz")).exists():
        return path
    inputs = EngineSession.from_source(model_path, Options(engine=engine), InputSpec()).inputs
    np.savez(path := directory / "inputs.npz", **inputs)
    return path


def main():
    checks = {
        "mapping": check_mapping,
        "verify": check_verification,
        "latency": lambda *case: check_latency(*case, arguments.repeats),
        "load": lambda *case: check_load_time(*case, arguments.repeats),
        "blame": check_blame,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--engine", choices=PLAIN_SCRIPTS, default="onnxruntime")
    parser.add_argument("--repeats", type=int, default=7, help="the number of timings whose median is taken")
    arguments = parser.parse_args()
    miss_count = 0
    for model_path in arguments.models:
        with tempfile.TemporaryDirectory() as directory:
            try:
                inputs_path = find_inputs(model_path, arguments.engine, Path(directory))
                is_met, text = checks[arguments.check](model_path, inputs_path, arguments.engine, Path(directory))
            except RuntimeError as error:
                is_met, text = False, str(error)
        miss_count += not is_met
        print(f"{model_path.stem:20} {'ok  ' if is_met else 'MISS'} {text}", flush=True)
    raise SystemExit(bool(miss_count))


if __name__ == "__main__":
    main()
