"""The ONNX standard's node tests, through the standard's Backend interface."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import stridescope
from models.node_cases import RANDOM_CASES, load_numeric_cases, run_case
from support import get_device

IMAGE_FORMATS = (
    "bmp_rgb", "jpeg2k_rgb", "jpeg_bgr", "jpeg_grayscale", "jpeg_rgb", "png_rgb", "pnm_rgb", "tiff_rgb", "webp_rgb",
)  # fmt: skip
PILLOW_CASES = {f"test_image_decoder_decode_{name}": "needs the Python module 'PIL'" for name in IMAGE_FORMATS}
EXPECTED_REJECTIONS = {} if find_spec("PIL") else PILLOW_CASES
"""By case name, a part of the error message."""


@pytest.fixture(scope="module")
def cases():
    return load_numeric_cases()


def assert_only_expected_cases_fail(cases, device):
    """Return the fraction of `cases` that pass without a host node."""
    results = {case.name: run_case(case, device) for case in cases}

    def select_cases(expected_outcome):
        return {name: detail for name, (outcome, detail) in results.items() if outcome == expected_outcome}

    assert select_cases("wrong") == {}
    assert select_cases("random").keys() == RANDOM_CASES & results.keys()
    rejections = select_cases("rejected")
    assert rejections.keys() == EXPECTED_REJECTIONS.keys() & results.keys(), rejections
    for name, message in rejections.items():
        assert EXPECTED_REJECTIONS[name] in message
    return len(select_cases("device")) / len(cases)


@pytest.mark.slow
def test_only_the_listed_cases_fail_and_most_need_no_host_node(cases):
    assert {case.name for case in cases} >= RANDOM_CASES | EXPECTED_REJECTIONS.keys()
    assert assert_only_expected_cases_fail(cases, "reference") >= 0.88


@pytest.mark.slow
@pytest.mark.parametrize(("device_kind", "first_index"), [("cpu", 0), ("gpu", 4)])
def test_kernels_pass_a_sample(cases, device_kind, first_index):
    assert assert_only_expected_cases_fail(cases[first_index::9], get_device(device_kind)) >= 0.85


def test_the_backend_runs_a_single_node():
    x = np.float32([-1, 2])
    [y] = stridescope.onnx_backend.run_node(onnx.helper.make_node("Relu", ["x"], ["y"]), [x], "CPU")
    np.testing.assert_array_equal(y, [0, 2])
    assert stridescope.onnx_backend.supports_device("CPU")
