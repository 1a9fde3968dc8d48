"""Which devices are listed, and in what order."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pyopencl as cl
import pytest

from stridescope.runtime import device_selection
from stridescope.runtime.device import REFERENCE, DeviceTier, ReferenceDevice
from stridescope.runtime.device_ranking import rank_devices
from stridescope.runtime.opencl import drivers
from stridescope.runtime.opencl.discovery import find_opencl_devices
from stridescope.target import Target
from support import get_device

CPU, GPU = cl.device_type.CPU, cl.device_type.GPU
POCL_VERSION = "OpenCL 3.0 PoCL HSTR: cpu-x86_64-unknown-linux-gnu-haswell"


def create_platform(name, *handle_changes):
    platform = SimpleNamespace(name=name, version="OpenCL 3.0")
    defaults = {
        "platform": platform, "type": CPU, "version": "OpenCL 3.0", "driver_version": "1", "extensions": "",
        "host_unified_memory": True, "max_compute_units": 2, "max_work_group_size": 256, "local_mem_size": 32768,
        "max_work_item_sizes": [256] * 3, "native_vector_width_float": 8, "profile": "FULL_PROFILE",
    }  # fmt: skip
    platform.get_devices = lambda: [SimpleNamespace(**defaults | changes) for changes in handle_changes]
    return platform


def find_devices(monkeypatch, *platforms):
    monkeypatch.setattr(cl, "get_platforms", lambda: platforms)
    monkeypatch.setattr(drivers.forking, "mark_driver_loaded", lambda: None)
    return find_opencl_devices()


def test_tiers_order_devices_whatever_an_emulator_reports(monkeypatch):
    devices = find_devices(
        monkeypatch,
        create_platform("rusticl", {"name": "llvmpipe (LLVM 19)", "type": GPU, "max_compute_units": 64}),
        create_platform("Intel", {"name": "Xeon"}, {"name": "Iris", "type": GPU, "max_compute_units": 96}),
        create_platform("PoCL", {"name": "haswell", "version": POCL_VERSION}),
        create_platform("AMD", {"name": "Radeon", "type": GPU, "host_unified_memory": False}),
    )
    assert [device.name for device in devices] == ["Radeon", "Iris", "haswell", "Xeon", "llvmpipe (LLVM 19)"]


def test_a_driver_is_listed_once_with_all_of_its_identical_devices(monkeypatch):
    twins = [{"name": "Arc", "type": GPU}] * 2
    platforms = create_platform("Intel", *twins), create_platform("Intel", *twins), create_platform("Mesa", twins[0])
    assert [device.id for device in find_devices(monkeypatch, *platforms)] == ["gpu:0", "gpu:1", "gpu:2"]


@pytest.mark.slow
def test_two_icd_files_for_one_library_give_one_device(tmp_path):
    libraries = list(Path(cl.__file__).parent.glob(".libs/libpocl*.so"))
    if not libraries:
        pytest.skip("it needs the PoCL from pip")
    for name in ("first", "second"):
        (tmp_path / f"{name}.icd").write_text(str(libraries[0]))
    command = [sys.executable, "-m", "stridescope_inspector", "devices"]
    output = subprocess.check_output(command, env=os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}, text=True)
    assert [line.split()[0] for line in output.splitlines()] == ["id", "cpu:0", "reference"]


def test_a_device_is_found_by_the_name_of_its_driver(monkeypatch):
    platforms = create_platform("Intel(R) OpenCL", {"name": "EPYC"}), create_platform("PoCL", {"name": "EPYC"})
    assert [device.matches_text("intel") for device in find_devices(monkeypatch, *platforms)] == [True, False]


def test_limits_and_missing_features_are_detected(monkeypatch):
    handle = {"name": "Mali", "type": GPU, "max_work_group_size": 384, "max_work_item_sizes": [192] * 3}
    [device] = find_devices(monkeypatch, create_platform("Arm", handle | {"profile": "EMBEDDED_PROFILE"}))
    assert (device.target.group_size, device.target.has_fp64) == (128, False)
    assert "no 64-bit integers" in device.probe_error


@dataclass(frozen=True, eq=False)
class FakeDevice(ReferenceDevice):
    tier: DeviceTier = DeviceTier.CPU
    tuning_path: Path = Path()
    gflops: float = 0
    measurements: list = field(default_factory=list)

    def measure_gflops(self):
        self.measurements.append(self.gflops)
        return self.gflops


def create_devices(cache_directory, *speeds, tier=DeviceTier.CPU):
    return [
        FakeDevice(f"{tier.name}:{index}", Target("cpu"), tier, cache_directory / f"{tier.name}{speed}.json", speed)
        for index, speed in enumerate(speeds)
    ]


@pytest.mark.parametrize(
    ("tier", "speeds", "expected"),
    [
        (DeviceTier.DISCRETE_GPU, (20, 100, 30), [100, 30, 20]),
        (DeviceTier.DISCRETE_GPU, (100, 120, 0), [100, 120, 0]),
        (DeviceTier.CPU, (10, 50, 100), [50, 100, 10]),
    ],
)
def test_a_clearly_faster_device_of_the_same_tier_comes_first(tmp_path, tier, speeds, expected):
    assert [device.gflops for device in rank_devices(create_devices(tmp_path, *speeds, tier=tier))] == expected


def test_speeds_are_measured_once_and_a_corrupt_file_is_replaced(tmp_path):
    devices = create_devices(tmp_path, 10, 100)
    devices[0].tuning_path.with_suffix(".gflops").write_bytes(b"\xff")
    for _ in range(2):
        assert list(rank_devices(devices)) == devices[::-1]
    assert [device.measurements for device in devices] == [[10], [100]]


@pytest.mark.parametrize("gpu_speeds", [(50,), (50, 50)], ids=["one GPU", "identical GPUs"])
def test_choosing_a_device_without_a_competitor_measures_nothing(monkeypatch, tmp_path, gpu_speeds):
    devices = create_devices(tmp_path, *gpu_speeds, tier=DeviceTier.INTEGRATED_GPU) + create_devices(tmp_path, 1, 99)
    monkeypatch.setattr(device_selection, "list_devices", lambda: (*devices, REFERENCE))
    assert device_selection.choose_device(None) == (devices[0], [])
    assert not any(device.measurements for device in devices)


def test_a_broken_device_is_last_and_its_competitor_is_not_measured(tmp_path):
    broken, working = create_devices(tmp_path, 100, 10)
    vars(broken)["probe_error"] = "no compiler"
    assert list(rank_devices([broken, working])) == [working, broken]
    assert not working.measurements


@pytest.mark.slow
def test_the_test_device_has_a_speed():
    assert get_device().measure_gflops() > 0
