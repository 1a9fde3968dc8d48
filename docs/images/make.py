"""Regenerate the screenshots in this directory from the bundled examples: `python docs/images/make.py`."""

import os
import runpy
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from PySide6.QtGui import QPainter, QPixmap

import stridescope
from stridescope.options import Options
from stridescope_inspector.cli.main import main as run_command
from stridescope_inspector.models.inspection import Inspection
from stridescope_inspector.views.application import get_application, save_screenshot
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.views.window import MainWindow
from stridescope_inspector.worker.job import Job
from stridescope_resources import EXAMPLES

DETECTOR, ATTENTION, CNN = (str(example.path) for example in EXAMPLES)


def wait_until_idle(window):
    """Wait for the workers, and for at least one second so that a plot can load."""
    deadline = time.monotonic() + 1
    while window.inspection.is_waiting or time.monotonic() < deadline:
        get_application().processEvents()
        time.sleep(0.005)


def open_window(model, theme, size, **options):
    get_application()
    window = MainWindow(Inspection(Job(model, Options(**options))), Preferences(None))
    window.set_theme(theme)
    window.resize(*size)
    window.show()
    wait_until_idle(window)
    return window


@contextmanager
def capture_window(name, model, theme, **options):
    window = open_window(model, theme, (1500, 940), **options)
    yield window
    wait_until_idle(window)
    save_screenshot(window, Path(__file__).with_name(name))
    window.close()


def select_first_match(window, predicate):
    node = next(node for node in window.selection.snapshot.nodes.values() if predicate(node))
    window.selection.select_node(node["id"])


def main():
    os.environ.update(QT_QPA_PLATFORM="offscreen", QT_LOGGING_RULES="default.warning=false")
    with capture_window("window.png", DETECTOR, "light") as window:
        select_first_match(window, lambda node: node["op"] == "Crop")
    with capture_window("engine.png", DETECTOR, "light", engine="onnxruntime") as window:
        window.inspection.load_passes()
        wait_until_idle(window)
        window.show_tab("Findings")
        select_first_match(window, lambda node: "ReorderOutput" in node["op"])
    with capture_window("compare.png", CNN, "light") as window:
        window.selection.set_compared_stage(0)
        window.show_tab("Changes")
        window.show_tab("History")
        select_first_match(window, lambda node: node["fused"])
    with capture_window("memory.png", ATTENTION, "dark") as window:
        window.explorer.set_color_mode("Time")
        window.show_tab("Memory")
        window.show_tab("Kernel")
        select_first_match(window, lambda node: node["category"] == "matrix")
        while not window.tabs["Memory"].plot:
            wait_until_idle(window)
    capture_overview()
    capture_tour()
    capture_debugging()
    capture_reports()


def capture_overview():
    """The graph panel, folded and with one instance open. No bundled example has repeated blocks."""
    write_transformer = runpy.run_path(Path(__file__).parents[2] / "tests/benchmarks/large_model.py")[
        "write_transformer"
    ]
    with TemporaryDirectory() as directory:
        model = write_transformer(Path(directory, "transformer.onnx"), 12 * 28)
        window = open_window(str(model), "light", (1366, 900))
        panels = [window.graph_panel.grab()]
        window.explorer.step_instance(1)
        wait_until_idle(window)
        panels.append(window.graph_panel.grab())
        window.close()
    image = QPixmap(2 * panels[0].width() + 4, panels[0].height())
    image.fill(window.theme["faint"])
    with QPainter(image) as painter:
        for index, panel in enumerate(panels):
            painter.drawPixmap(index * (panel.width() + 4), 0, panel)
    image.save(str(Path(__file__).with_name("overview.png")))


def capture_tour():
    with capture_window("tour-copy.png", DETECTOR, "light", policy="openvino") as window:
        window.show_tab("Findings")
        window.selection.select_node("concat_11")
    with capture_window("tour-what-if.png", DETECTOR, "light") as window:
        window.selection.select_node("concat_11")
        window.show_tab("What if")
        window.experiments.apply_overrides(stridescope.Override("concat_11", "no-in-place"))


def capture_debugging():
    """The worked example of debugging.md."""
    correct_source = stridescope.compile(DETECTOR).debug().kernel_source("conv_7")
    kernels = (("conv_7", correct_source.replace("out += out_offset;", "out += out_offset - 16;")),)
    with capture_window("debug-verify.png", DETECTOR, "light", kernels=kernels) as window:
        window.commands["verify"].trigger()
    with capture_window("debug-values.png", DETECTOR, "light", kernels=kernels) as window:
        window.selection.select_node("conv_7")
        for command in ("breakpoint", "continue", "tab Values", "tab Kernel"):
            window.commands[command].trigger()
            wait_until_idle(window)
        window.values.set_display_mode("raw")
    with capture_window("debug-fixed.png", DETECTOR, "light", kernels=kernels) as window:
        window.selection.select_node("conv_7")
        window.show_tab("Kernel")
        window.show_tab("Checks")
        window.explorer.set_color_mode("Accumulated error")
        window.experiments.editor_sources["conv_7"] = correct_source
        window.experiments.rebuild_kernel("conv_7")


def capture_reports():
    """Capture the comparison window and the HTML report. The latter requires Chromium."""
    output_directory = Path(__file__).parent
    run_command(["diff", DETECTOR, "--b-policy", "openvino", "--screenshot", str(output_directory / "diff.png")])
    with TemporaryDirectory() as temporary_directory:
        page = Path(temporary_directory, "report.html")
        run_command(["report", DETECTOR, "-o", str(page)])
        flags = ["--headless", "--no-sandbox", "--window-size=1400,1000", "--virtual-time-budget=3000"]
        argv = [
            "chromium",
            *flags,
            f"--screenshot={output_directory / 'report.png'}",
            f"{page.as_uri()}#node=split_3.1",
        ]
        subprocess.run(argv, check=True, capture_output=True)


if __name__ == "__main__":
    main()
