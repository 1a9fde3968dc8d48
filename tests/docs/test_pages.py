"""The manual's examples run, with bundled models substituted for those that they name, and its links resolve."""

import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import stridescope
from accuracy import samples
from manual import PAGES, blocks
from reports import tensorrt_samples
from reports.onnxruntime_samples import save_onnxruntime_run
from reports.runtime_samples import write_runtime_graph
from stridescope.overrides import write_overrides
from stridescope_inspector.cli.parser import COMMANDS
from stridescope_resources import EXAMPLES

DETECTOR, ATTENTION, CNN = (example.path for example in EXAMPLES)
SUBSTITUTE_MODELS = {"gpt2": ATTENTION, "resnet50": CNN, "yolo": DETECTOR, "old": CNN, "new": DETECTOR}
IMAGES = "np.random.default_rng(0).random((1, 16, 40, 40), np.float32)"
PREAMBLES = {
    "models.md": f"import numpy as np, onnx; x = {IMAGES}",
    "engines.md": f"""
import numpy as np
from stridescope.backends.onnxruntime.runner import import_onnxruntime
onnxruntime, inputs = import_onnxruntime(), dict(images={IMAGES})
""",
    "debugging.md": f"""
import numpy as np, stridescope
array = {IMAGES}
source = stridescope.compile("model.onnx").debug().kernel_source("conv_7")
# A multiple of the vector width: a misaligned vector store crashes on some CPUs.
source = source.replace("+= out_offset", "+= out_offset - 16")
""",
}
TESTED_ELSEWHERE = {"extending.md": "python", "tour.md": "console", "debugging.md": "console"}


def find_pages(language):
    return [page for page in sorted(PAGES) if blocks(page, language) and TESTED_ELSEWHERE.get(page) != language]


def parse_commands(page):
    lines = re.findall(r"^stridescope .*", "".join(blocks(page, "console")), re.MULTILINE)
    return [shlex.split(line, comments=True)[1:] for line in lines]


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    for name, path in SUBSTITUTE_MODELS.items():
        shutil.copy(path, directory / f"{name}.onnx")
    model = onnx.load(DETECTOR)
    model.graph.input[0].name = model.graph.node[0].input[0] = "images"
    onnx.save(model, directory / "model.onnx")
    stridescope.compile(DETECTOR).capture(directory / "yolo.stridescope")
    shutil.copy(directory / "yolo.stridescope", directory / "main.stridescope")
    np.savez(directory / "frame.npz", features=np.ones((1, 16, 40, 40), np.float32))
    Image.new("RGB", (80, 60), "orange").save(directory / "cat.jpg")
    write_overrides(directory / "overrides.json", [])
    write_runtime_graph(directory / "run.xml")
    tensorrt_samples.write_layer_info(directory)
    shutil.copy(tensorrt_samples.write_profile(directory), directory / "other-profile.json")
    save_onnxruntime_run(DETECTOR, directory)[1].rename(directory / "onnxruntime_profile.json")
    float_model = samples.build_model(samples.CNN, samples.CNN_WEIGHTS)
    onnx.save(float_model, directory / "float.onnx")
    onnx.save(samples.quantize_qdq(float_model, samples.generate_images(), directory), directory / "int8.onnx")
    (directory / "samples").mkdir()
    np.savez(directory / "samples" / "0.npz", **samples.generate_images())
    return directory


def run_python(directory, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=directory, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize("page", find_pages("python"))
def test_the_python_examples_run(page, working_directory):
    code = "\n".join([PREAMBLES.get(page, ""), *blocks(page, "python")])
    process = run_python(working_directory, "-c", code)
    assert (process.returncode, process.stdout.splitlines()) == (0, re.findall(r"# prints: (.*)", code)), process.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(parse_commands, find_pages("console"))))
def test_the_commands_run(page, working_directory):
    for arguments in parse_commands(page):
        opens_window = arguments[0] not in COMMANDS or "--window" in arguments
        arguments = ["cpu" if argument == "gpu" else argument for argument in arguments]
        if opens_window:
            arguments += ["--screenshot", "window.png"]
        process = run_python(working_directory, "-m", "stridescope_inspector", *arguments)
        # Whether a run is slower than another depends on the machine.
        allowed_exit_codes = (0, 1) if "--max-slowdown" in arguments else (0,)
        assert process.returncode in allowed_exit_codes and "Traceback" not in process.stderr, (
            arguments,
            process.stderr,
        )


def find_anchors(path):
    titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text("utf-8")):
        target = PAGES[page].parent / (name or page)
        assert target.exists() and (not anchor or anchor in find_anchors(target)), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text("utf-8")
    assert [page for page in PAGES if page != "README.md" and f"{page})" not in readme] == []


def test_every_command_is_listed():
    listed = re.findall(r"^\| `stridescope (\w[\w-]*)", PAGES["command-line.md"].read_text("utf-8"), re.MULTILINE)
    assert set(listed) == set(COMMANDS)
