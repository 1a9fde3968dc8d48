"""Applies the examples of extending.md to a copy of the source, and checks that each has the documented effect."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from manual import ROOT, blocks

pytestmark = pytest.mark.slow

SOURCE_DIRECTORIES = ("engine", "inspector")
MODEL = """<ir_version: 8, opset_import: ["": 17, "com.example": 1]>
g (float[5, 4] x) => (float[5, 2] y) {
    wave = com.example.Snake<alpha = 2.0>(x)
    minus = Neg(wave)
    plus = Neg(minus)
    left, right = Split<axis = 1>(plus)
    y = Mul(left, right)
}"""
PANEL_SCRIPT = """
from PySide6.QtWidgets import QApplication
from inspector.window_driver import WindowDriver
application, driver = QApplication([]), WindowDriver("model.onnx").wait_until_idle()
driver.press_keys("Alt+0")
print(*(row["op"] for row in driver.window.tabs["Copies"].table.rows))
driver.close()
"""


def iter_changes(language, source_root):
    for block in blocks("extending.md", language):
        name, _, text = block.partition("\n")
        yield source_root / name.removeprefix("# "), text


@pytest.fixture(scope="module")
def source_root(tmp_path_factory):
    source_root = tmp_path_factory.mktemp("extended")
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / name, source_root / name)
    for path, code in iter_changes("python", source_root):
        with path.open("a", encoding="utf-8") as file:
            file.write(code)
    for path, diff in iter_changes("diff", source_root):
        lines, text = [line[1:] for line in diff.splitlines(keepends=True)], path.read_text("utf-8")
        for anchor, added in zip(lines[::2], lines[1::2], strict=True):
            assert text.count(anchor) == 1, anchor
            text = text.replace(anchor, anchor + added)
        path.write_text(text, "utf-8")
    onnx.save(onnx.parser.parse_model(MODEL), source_root / "model.onnx")
    return source_root


def run_python(source_root, *arguments):
    path = os.pathsep.join(map(str, [*(source_root / name for name in SOURCE_DIRECTORIES), ROOT / "tests"]))
    command, environment = [sys.executable, *arguments], os.environ | {"PYTHONPATH": path}
    process = subprocess.run(command, cwd=source_root, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def create_report(source_root, *arguments):
    run_python(
        source_root, "-m", "stridescope_inspector", "report", "model.onnx", "--no-run", "-o", "report.json", *arguments
    )
    return json.loads((source_root / "report.json").read_text("utf-8"))


def test_the_op_runs(source_root):
    x = np.random.default_rng(0).standard_normal((5, 4), np.float32)
    np.savez(source_root / "in.npz", x=x)
    run_python(source_root, "-m", "stridescope_inspector", "run", "model.onnx", "--inputs", "in.npz", "-o", "out.npz")
    wave = x + np.sin(2 * x) ** 2 / 2
    with np.load(source_root / "out.npz") as saved:
        np.testing.assert_allclose(saved["y"], wave[:, :2] * wave[:, 2:], rtol=1e-5)


@pytest.mark.parametrize(("overrides", "expected_neg_count"), [([], 0), ([("neg_2", "skip", "cancel-negations")], 2)])
def test_the_pass_acts_unless_overridden(source_root, overrides, expected_neg_count):
    rows = [dict(zip(("node", "kind", "value"), entry, strict=True)) for entry in overrides]
    (source_root / "overrides.json").write_text(json.dumps({"format_version": 1, "overrides": rows}))
    nodes = create_report(source_root, "--pass", "cancel-negations", "--overrides", "overrides.json")["nodes"]
    assert [node["op"] for node in nodes].count("Neg") == expected_neg_count


def test_the_rule_rejects(source_root):
    verdicts = [node["in_place"] for node in create_report(source_root)["nodes"] if node["op"] == "Crop"]
    assert [(entry["rule"], entry["reason"]) for entry in verdicts] == [
        ("crop-too-narrow", "Its rows have 2 elements.")
    ] * 2


def test_the_panel_opens_on_its_shortcut(source_root):
    assert run_python(source_root, "-c", PANEL_SCRIPT) == "Crop Crop\n"
