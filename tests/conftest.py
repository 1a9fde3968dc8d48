import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Otherwise a comparison with ONNX Runtime would pass for an op that ONNX Runtime itself computes.
os.environ["STRIDESCOPE_NO_DELEGATION"] = "1"
# Otherwise the tables of the terminal reports would have fewer columns under xdist, whose workers see 80.
os.environ["COLUMNS"] = "200"
# The tests already use every core.
os.environ.setdefault("STRIDESCOPE_COMPILER_COUNT", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# PoCL compiles on its own threads, which must be free to move to an idle core.
os.environ.setdefault("POCL_AFFINITY", "0")
# Otherwise each of several hundred subprocesses compiles the sources of an editable install again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# pyopencl's loader always adds the PoCL from pip, so the tests see the same devices whatever else is installed.
if "STRIDESCOPE_TEST_DEVICE" not in os.environ and find_spec("pocl_binary_distribution"):
    os.environ["OCL_ICD_VENDORS"] = str(Path(__file__).parent)
    os.environ.pop("OCL_ICD_FILENAMES", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of the loaded modules. Parsing them takes seconds, and the examples would depend on
# the order of the tests.
providers.is_local_module_file = lambda path: False


def pytest_collection():
    gc.disable()


def pytest_collection_finish():
    """The modules and the collected tests stay alive, so no later garbage collection needs to scan them."""
    gc.freeze()
    gc.enable()


@pytest.fixture(autouse=True, scope="session")
def fail_on_warnings_about_generated_kernels():
    """Users would see such a warning as a notice."""
    from stridescope.runtime.opencl import compiler_warnings, launch_builder

    def assert_no_warnings(handle, source):
        warnings = compiler_warnings.load_warnings(handle, source)
        assert not warnings, f"the compiler warns about a generated kernel: {warnings[:3]}"
        return warnings

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(launch_builder, "load_warnings", assert_no_warnings)
        yield
