import csv
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PySide6.QtCore import QTimer
from PySide6.QtGui import QImage

import stridescope
import stridescope_inspector
from inspector.window_driver import ATTENTION, CNN, DETECTOR
from stridescope_inspector.views.window import MainWindow

needs_x11 = pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")


def run_without_display(*argv):
    display_variables = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    environment = {name: value for name, value in os.environ.items() if name not in display_variables}
    command_line = [sys.executable, "-m", "stridescope_inspector", *map(str, argv)]
    return subprocess.run(command_line, env=environment, capture_output=True, text=True, timeout=120)


def test_report_fits_the_terminal_and_shows_the_chosen_dims(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    status, stdout, _ = command("report", ATTENTION, "--dim", "sequence=9", "--no-run")
    assert status == 0
    assert max(map(len, stdout.splitlines())) <= 80
    assert all(text in stdout for text in ("sequence=9", "Crop", "not run"))


@pytest.mark.slow
def test_report_files_follow_the_options(command, tmp_path):
    assert command("report", DETECTOR, "-o", tmp_path / "r.JSON", "--policy", "copy")[0] == 0
    report = json.loads((tmp_path / "r.JSON").read_text())
    assert {node["in_place"]["actual"] for node in report["nodes"] if node["op"] == "Crop"} == {False}
    assert report["summary"]["latency_ms"] > 0
    assert command("report", ATTENTION, "-o", tmp_path / "r.csv", "--shape", "tokens=2x3x64", "--no-run")[0] == 0
    with open(tmp_path / "r.csv", encoding="utf-8-sig", newline="") as file:
        assert {row["shape"] for row in csv.DictReader(file) if row["op"] == "Crop"} == {"[2, 3, 64]"}


def test_run_saves_correct_outputs_by_name(command, tmp_path):
    model = onnx.load(CNN)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "file"
    onnx.save(model, tmp_path / "модель 1.onnx")
    image = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    np.savez(tmp_path / "in.npz", image=image)
    assert (
        command("run", tmp_path / "модель 1.onnx", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")[0] == 0
    )
    [expected] = ReferenceEvaluator(model).run(None, {"image": image})
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_allclose(saved["file"], expected, rtol=1e-4)


def test_bench_prints_only_json(command):
    status, stdout, _ = command("bench", ATTENTION, "--json", "--dim", "sequence=5")
    result = json.loads(stdout)
    assert (status, result["dims"]["sequence"]) == (0, 5)
    assert result["median_ms"] > 0


def test_devices_end_with_the_reference(command):
    status, stdout, _ = command("devices")
    assert status == 0
    assert [line for line in stdout.splitlines() if "cannot be used" not in line][-1].startswith("reference")


BAD_ARGUMENTS = {
    "no such model": (["report", "absent.onnx"], "absent.onnx"),
    "no model given": (["run", "-o", "out.npz"], "MODEL"),
    "unknown option": (["--frobnicate"], "--frobnicate"),
    "unknown option of a command": (["bench", CNN, "--frobnicate"], "--frobnicate (see stridescope bench --help)"),
    "negative count": (["tune", CNN, "--rounds=-1"], "--rounds: expected a positive integer, not '-1'"),
    "malformed number": (["bench", CNN, "--kernel-timeout", "soon"], "expected a positive number, not 'soon'"),
    "unknown policy": (["report", CNN, "--policy", "fast"], "'fast'"),
    "unknown pass": (["report", CNN, "--disable-pass", "polish"], "polish"),
    "unknown device": (["bench", CNN, "--device", "abacus"], "abacus"),
    "malformed shape": (["report", CNN, "--shape", "image=1,three"], "1,three"),
    "malformed dim": (["report", CNN, "--dim", "128"], "NAME=128"),
    "unknown format": (["report", CNN, "-o", "out.txt"], "must end in .html, .json, .csv"),
    "no such directory": (["report", CNN, "-o", "absent/out.json"], "no directory"),
    "output is the input": (["run", CNN, "--inputs", "in.npz", "-o", "./in.npz"], "it is an input"),
    "wrong input shape": (["run", CNN, "--inputs", "in.npz", "-o", "old.npz"], "image"),
}


@pytest.mark.parametrize(("argv", "cause"), BAD_ARGUMENTS.values(), ids=BAD_ARGUMENTS.keys())
def test_bad_arguments_print_one_line_and_modify_no_file(command, tmp_path, monkeypatch, argv, cause):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", image=np.zeros((2, 2), np.float32))
    shutil.copy("in.npz", "old.npz")
    original_contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    status, _, stderr = command(*argv)
    [line] = stderr.splitlines()
    assert (status, cause in line) == (2, True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == original_contents


@needs_x11
def test_example_report_is_printed_without_a_display():
    result = run_without_display("--no-run")
    [line] = result.stderr.splitlines()
    assert (result.returncode, "no display" in line, "Crop" in result.stdout) == (0, True, True)


@needs_x11
def test_a_screenshot_needs_no_display(tmp_path):
    result = run_without_display(DETECTOR, "--screenshot", tmp_path / "window.png")
    assert (result.returncode, result.stderr) == (0, "")
    image = QImage(str(tmp_path / "window.png"))
    assert len({image.pixel(x, 300) for x in range(400, 1000)}) > 3


def test_command_line_imports_neither_qt_nor_the_engine():
    slow_modules = {"PySide6", "numpy", "onnx", "psygnal"}
    modules = "stridescope_inspector.cli.main, stridescope_inspector.cli.parser"
    script = f"import sys, {modules}; print({slow_modules} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
def test_show_opens_a_graph_from_the_builder_and_returns_when_closed(qapp, monkeypatch):
    builder = stridescope.Builder("halves")
    left, right = builder.split(builder.input("x", [1, 8, 4, 4]), 1, 2)
    monkeypatch.setattr("stridescope_inspector.views.application.QSettings", lambda *names: None)
    observed = []

    def close_when_idle():
        for window in qapp.allWidgets():
            if isinstance(window, MainWindow) and "halves" in window.windowTitle() and not window.inspection.is_waiting:
                observed.append(
                    (window.inspection.error, [row["op"] for row in window.tabs["Nodes"].table.rows].count("Crop"))
                )
                timer.stop()
                window.close()

    timer = QTimer(interval=10, timeout=close_when_idle)
    timer.start()
    stridescope_inspector.show(builder.graph(y=builder.concat([right, left], 1)))
    assert observed == [(None, 2)]
