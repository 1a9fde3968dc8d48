"""After any failure or interruption, the user gets one line or a recovery, no data is lost, and no process leaks."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from PySide6.QtCore import QSettings

import stridescope
from inspector.stall_monitor import SERVICE, PartialWriteRequest, StallController
from inspector.window_driver import CNN, DETECTOR, wait_until
from stridescope_inspector.views.preferences import Preferences
from stridescope_inspector.worker.client import Worker

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses signals and resource limits")

STAGES = {
    "loading": "ModelMessage",
    "passes": "Running passes",
    "compiling": "RunMessage",
    "running": "KernelStartMessage",
    "timing": "Timing",
}
parametrize_stages = pytest.mark.parametrize(
    "stage",
    [
        pytest.param(stage, id=name, marks=() if name == "running" else pytest.mark.slow)
        for name, stage in STAGES.items()
    ],
)


@pytest.fixture
def stall(tmp_path_factory, monkeypatch):
    controller = StallController(tmp_path_factory.mktemp("stall"))
    monkeypatch.setenv("STALL_DIRECTORY", str(controller.directory))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    monkeypatch.setattr("stridescope_inspector.models.workers.ENGINE_SERVICE", SERVICE)
    return controller


def launch_until_stalled(launch, stall, stage, path=CNN):
    """Return a window's driver and its worker process, once the worker has stalled at `stage`."""
    stall.set_stage(stage)
    driver = launch(path)
    wait_until(stall.is_stalled)
    return driver, driver.inspection.workers.engine.start().process


def assert_model_is_shown(driver, output):
    inspection = driver.wait_until_idle().inspection
    assert (inspection.error, inspection.document["model"]["outputs"]) == (None, [output])
    assert inspection.document["outcome"]["timing"]
    assert not driver.window.error_banner.isVisible()


@parametrize_stages
def test_a_killed_worker_is_reported_and_replaced(launch, stall, stage):
    driver, process = launch_until_stalled(launch, stall, stage)
    process.kill()
    assert driver.wait_until_idle().window.error_banner.message.text().startswith("the worker process was killed")
    driver.inspection.open_source(CNN)
    assert_model_is_shown(driver, "probabilities")


@parametrize_stages
def test_cancel_ends_the_worker_and_the_next_run_works(launch, stall, stage):
    driver, process = launch_until_stalled(launch, stall, stage)
    driver.click_widget(driver.window.status_bar.cancel_button)
    assert (process.wait(10), driver.inspection.error) == (-signal.SIGKILL, None)
    driver.inspection.open_source(CNN)
    assert_model_is_shown(driver, "probabilities")


@parametrize_stages
def test_opening_a_second_model_interrupts_the_first(launch, stall, stage):
    driver, process = launch_until_stalled(launch, stall, stage)
    driver.inspection.open_source(DETECTOR)
    assert_model_is_shown(driver, "detections")
    assert process.wait(10) == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("stage", [STAGES[name] for name in ("passes", "compiling", "running", "timing")])
def test_file_modified_during_loading_is_reloaded(launch, stall, stage, tmp_path):
    path = str(shutil.copy(CNN, tmp_path / "model.onnx"))
    driver, _ = launch_until_stalled(launch, stall, stage, path)
    shutil.copy(DETECTOR, path)
    wait_until(lambda: driver.inspection.document["model"]["outputs"] == ["detections"])
    assert_model_is_shown(driver, "detections")


@pytest.mark.slow
def test_corrupted_file_keeps_the_previous_model_shown(launch, tmp_path):
    path = Path(shutil.copy(CNN, tmp_path / "model.onnx"))
    driver = launch(str(path)).wait_until_idle()
    path.write_bytes(Path(DETECTOR).read_bytes()[:1000])
    wait_until(lambda: driver.inspection.error)
    assert "model.onnx" in driver.inspection.error
    assert driver.inspection.document["outcome"]["timing"]
    shutil.copy(DETECTOR, path)
    wait_until(lambda: driver.inspection.document["model"]["outputs"] == ["detections"])
    assert_model_is_shown(driver, "detections")


def test_weights_are_never_read_from_a_file_that_has_changed(tmp_path):
    path = shutil.copy(CNN, tmp_path / "model.onnx")
    model = stridescope.compile(path)
    shutil.copy(DETECTOR, path)
    with pytest.raises(stridescope.StridescopeError, match="has changed since the model was opened"):
        model.report()


@pytest.mark.parametrize("stop", [Worker.cancel, lambda worker: os.kill(worker.pid, signal.SIGKILL)])
def test_interrupted_write_keeps_the_old_file_and_no_temporary_file(qapp, stall, stop, tmp_path):
    (output_path := tmp_path / "report.json").write_text("old")
    stall.set_stage("writing")
    with Worker(SERVICE) as worker:
        worker.send_request(PartialWriteRequest(output_path), on_result=print, on_error=print)
        wait_until(stall.is_stalled)
        assert len(list(tmp_path.iterdir())) == 2
        stop(worker)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(output_path, "old")]


@contextmanager
def start_command(*argv, setup_code="pass", **environment):
    """Start the command line. Its workers share its pipes, which close only after all of them have exited."""
    script = f"import sys; from stridescope_inspector.cli import main, terminal; {setup_code}; sys.exit(main.main())"
    command_line, pipe = [sys.executable, "-c", script, *map(str, argv)], subprocess.PIPE
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    with subprocess.Popen(command_line, env=variables, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process):
    _, stderr = process.communicate(timeout=120)
    return process.returncode, stderr


@parametrize_stages
@pytest.mark.parametrize(("signal_name", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_signal_to_a_command_also_ends_its_worker(qapp, stall, stage, signal_name, status, tmp_path):
    stall.set_stage(stage)
    # A shell's background job inherits a SIGINT that is ignored.
    setup_code = f"terminal.ENGINE_SERVICE = {SERVICE!r}; import signal; signal.signal(2, signal.default_int_handler)"
    with start_command("report", CNN, setup_code=setup_code) as process:
        wait_until(stall.is_stalled)
        process.send_signal(getattr(signal, signal_name))
        assert wait_for_exit(process) == (status, "")


@pytest.mark.parametrize("name", ["out.html", pytest.param("out.stridescope", marks=pytest.mark.slow)])
def test_a_full_disk_gives_one_line_and_keeps_the_old_file(name, tmp_path):
    (output_path := tmp_path / name).write_text("old")
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    argv = "report", CNN, "--device", "reference", "-o", output_path
    # Under that limit Python would leave truncated bytecode in the checkout.
    with start_command(*argv, setup_code=limit_file_size, PYTHONDONTWRITEBYTECODE="1") as process:
        assert wait_for_exit(process) == (2, f"stridescope: cannot write {output_path}: File too large\n")
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(output_path, "old")]


@pytest.mark.slow
def test_two_instances_share_a_cold_cache_and_one_output(tmp_path):
    image = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    np.savez(tmp_path / "in.npz", image=image)
    argv = "run", CNN, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
    with (
        start_command(*argv, XDG_CACHE_HOME=tmp_path) as first,
        start_command(*argv, XDG_CACHE_HOME=tmp_path) as second,
    ):
        assert wait_for_exit(first) == wait_for_exit(second) == (0, "")
    [expected] = ReferenceEvaluator(onnx.load(CNN)).run(None, {"image": image})
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_allclose(saved["probabilities"], expected, rtol=1e-4)


@pytest.mark.slow
def test_two_windows_keep_each_others_recent_files(launch, tmp_path):
    def open_settings():
        return QSettings(str(tmp_path / "settings.ini"), QSettings.Format.IniFormat)

    for driver in [launch(path, open_settings(), run=False) for path in (CNN, DETECTOR)]:
        driver.wait_until_idle().window.close()
    assert set(Preferences(open_settings()).recent_files) == {CNN, DETECTOR}


def test_temporary_files_are_removed_when_a_launcher_starts_python(qapp, stall, tmp_path_factory, monkeypatch):
    """As in a virtual environment on Windows, whose launcher has its own pid, and whose exit ends Python."""
    launcher, output_directory = tmp_path_factory.mktemp("launcher") / "python", tmp_path_factory.mktemp("out")
    launcher.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    launcher.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(launcher))
    stall.set_stage("writing")
    with Worker(SERVICE) as worker:
        worker.send_request(PartialWriteRequest(output_directory / "report.json"), on_result=print, on_error=print)
        wait_until(stall.is_stalled)
        assert len(list(output_directory.iterdir())) == 1
        os.killpg(worker.pid, signal.SIGKILL)
    assert list(output_directory.iterdir()) == []
