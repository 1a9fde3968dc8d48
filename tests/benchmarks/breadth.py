"""Times every feature through the window, the command line and the API, and shows how each grows with the model.

    xvfb-run -s "-screen 0 1920x1080x24" python tests/benchmarks/breadth.py [NODES | MODEL.onnx]... [--through window]

A number selects a generated transformer of that many nodes. Each interface starts in a new process, and each value
is one sample. A warm-up run of the API on the first model fills the kernel cache. The output is the
table of docs/speed.md.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import NamedTuple

from breadth_window import EXPORTS
from large_model import write_transformer

import stridescope
from stridescope import reports
from stridescope.overrides import Override


class BenchmarkModel(NamedTuple):
    model: str
    node: str
    """The id of a matmul or convolution in the middle of the graph."""
    faulty_kernel_path: str
    """A file with a faulty kernel for that node."""
    directory: str


class Stopwatch(dict):
    @contextmanager
    def __call__(self, feature):
        start = time.perf_counter()
        yield
        self[feature] = time.perf_counter() - start


def prepare_model(name, directory):
    directory.mkdir()
    path = write_transformer(directory / "model.onnx", int(name)) if name.isdigit() else Path(name)
    debugger = stridescope.compile(path).debug()
    gemm_ids = [
        node.id for node in debugger.plan.graph if node.op.category in ("matrix", "convolution") and node.kernel
    ]
    node, start = gemm_ids[len(gemm_ids) // 2], "out += out_offset;"
    source = debugger.kernel_source(node)
    assert start in source
    (directory / "fault.cl").write_text(source.replace(start, f"{start} return;"))
    return BenchmarkModel(str(path), node, str(directory / "fault.cl"), str(directory))


def measure_window(benchmark_model):
    return run_subprocess(Path(__file__).with_name("breadth_window.py"), time.time(), *benchmark_model)


def measure_api(benchmark_model):
    return run_subprocess(__file__, "--in-process", *benchmark_model)


def run_subprocess(*argv):
    return json.loads(subprocess.run([sys.executable, *map(str, argv)], stdout=subprocess.PIPE, check=True).stdout)


def time_api_features(model_file, node, faulty_kernel_path, directory):
    stopwatch, capture = Stopwatch(), Path(directory, "api.stridescope")
    with stopwatch("open"):
        model = stridescope.compile(model_file)
    with stopwatch("open and time"):
        recording = model.record()
    stopwatch["open and time"] += stopwatch["open"]
    inputs = {model_input["name"]: model_input["shape"] for model_input in recording.report()["inputs"]}
    debugger = model.debug()
    arrays = {name: debugger.value(name) for name in inputs}
    with stopwatch("run"):
        model.run(arrays)
    with stopwatch("time again"):
        model.report()
    with stopwatch("step to a pass"):
        recording.report(after="lower")
    with stopwatch("filter"):
        recording.report(matching="mul|conv")
    with stopwatch("networkx"):
        reports.to_networkx(recording.report())
    with stopwatch("export .stridescope"):
        model.capture(capture)
    with stopwatch("open a capture"):
        loaded = reports.load(capture)
    with stopwatch("diff"):
        reports.diff(loaded, recording)
    with stopwatch("kernel"):
        debugger.kernel_source(node)
    with stopwatch("values"):
        debugger.statistics(node)
    debugger.run_to(node)
    with stopwatch("step the run"):
        debugger.step()
    with stopwatch("verify"):
        assert debugger.verify(runtime=False)["ok"]
    with stopwatch("check memory"):
        assert not debugger.check_memory()
    with stopwatch("what if"):
        debugger.what_if(Override(node, "no-fusion"))
    with stopwatch("shape sequence"):
        assert debugger.shape_sequence([arrays])[0]["ok"]
    faulty = stridescope.compile(model_file, kernels={node: Path(faulty_kernel_path).read_text()}).debug()
    with stopwatch("reduce"):
        assert faulty.reduce(Path(directory, "api.onnx"))
    return stopwatch


def measure_cli(benchmark_model):
    model, node, faulty_kernel_path, directory = benchmark_model
    stopwatch, capture = Stopwatch(), f"{directory}/command.stridescope"
    commands = {
        "open": ["report", model, "--no-run"],
        "run": ["run", model, "-o", f"{directory}/outputs.npz"],
        "bench": ["bench", model],
        "export .stridescope": ["report", model, "-o", capture],
        "open a capture": ["report", capture],
        "step to a pass": ["report", capture, "--pass", "lower"],
        "filter": ["report", capture, "--filter", "mul|conv"],
        **{f"export {suffix}": ["report", capture, "-o", f"{directory}/command{suffix}"] for suffix in EXPORTS},
        "diff": ["diff", capture, capture],
        "kernel": ["kernel", model, node],
        "values": ["value", model, node],
        "verify": ["verify", model, "--no-oracle"],
        "what if": ["what-if", model, node, "--no-fusion"],
        "reduce": ["reduce", model, "--kernel", f"{node}={faulty_kernel_path}", "-o", f"{directory}/command.onnx"],
    }
    for feature, argv in commands.items():
        with stopwatch(feature):
            subprocess.run([sys.executable, "-m", "stridescope_inspector", *argv], stdout=subprocess.PIPE, check=True)
    return stopwatch


INTERFACES = {"window": measure_window, "command": measure_cli, "api": measure_api}


def format_cell(feature, value):
    if value is None:
        return ""
    if feature.startswith("peak memory"):
        return f"{value / 1e6:.0f} MB"
    return f"{value:.1f} s" if value >= 0.9995 else f"{value * 1e3:.{0 if value >= 0.01 else 1}f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["100", "1000", "10000"])
    parser.add_argument("--through", choices=INTERFACES, action="append")
    args, columns = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as directory:
        benchmark_models = {
            name: prepare_model(name, Path(directory, str(index))) for index, name in enumerate(args.models)
        }
        measure_api(benchmark_models[args.models[0]])
        for interface, name in product(args.through or INTERFACES, benchmark_models):
            title = f"{interface} {f'{int(name):,}' if name.isdigit() else Path(name).stem}"
            print(title, file=sys.stderr, flush=True)
            columns[title] = INTERFACES[interface](benchmark_models[name])
    print(f"| Feature | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for feature in dict.fromkeys(feature for column in columns.values() for feature in column):
        print(f"| {feature} | {' | '.join(format_cell(feature, column.get(feature)) for column in columns.values())} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--in-process"]:
        print(json.dumps(time_api_features(*sys.argv[2:])))
    else:
        main()
