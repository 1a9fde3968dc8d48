import json
import shlex

import numpy as np
import pytest

from debug.faults import ATTENTION, DETECTOR, KERNEL_FAULTS, create_debugger
from stridescope.options import InputSpec
from stridescope_inspector.input_parsing import parse_input_spec


@pytest.fixture
def faulty_kernel(tmp_path):
    """A function that returns the arguments that inject a fault into conv_4."""

    def create_arguments(fault):
        path = tmp_path / "edited.cl"
        path.write_text(KERNEL_FAULTS[fault](create_debugger(DETECTOR).kernel_source("conv_4")))
        return "--kernel", f"conv_4={path}"

    return create_arguments


@pytest.mark.slow
def test_reduce_writes_a_standalone_reproducer(command, tmp_path):
    status, source, _ = command("kernel", DETECTOR, "/c2f/bottleneck/first/Conv")
    assert status == 0
    edited = tmp_path / "my edit.cl"
    edited.write_text(KERNEL_FAULTS["wrong arithmetic"](source))
    status, stdout, _ = command("reduce", DETECTOR, "--kernel", f"mul_6={edited}", "-o", tmp_path / "small.onnx")
    assert status == 0 and "3 of 20 nodes" in stdout
    status, stdout, _ = command(*shlex.split(stdout.splitlines()[-1])[1:], "--json")
    assert (status, json.loads(stdout)["first_bad_node"]) == (1, "conv_4")


def test_verify_passes_a_correct_model_and_uses_expected_outputs(command, tmp_path):
    np.savez(tmp_path / "zeros.npz", detections=np.zeros((1, 12, 1600), np.float32))
    status, stdout, _ = command("verify", DETECTOR, "--json")
    assert (status, json.loads(stdout)["ok"], json.loads(stdout)["first_bad_node"]) == (0, True, None)
    status, stdout, _ = command("verify", DETECTOR, "--expect", tmp_path / "zeros.npz")
    assert status == 1 and "differs from zeros.npz" in stdout


@pytest.mark.parametrize(("fault", "cause"), [("crash", "crash"), ("endless loop", "hang")])
@pytest.mark.slow
def test_verify_identifies_a_kernel_that_crashes_or_hangs(command, faulty_kernel, fault, cause):
    status, stdout, _ = command("verify", DETECTOR, *faulty_kernel(fault), "--kernel-timeout", "4", "--json")
    assert (status, json.loads(stdout)["first_bad_node"], json.loads(stdout)["cause"]) == (1, "conv_4", cause)


def test_run_identifies_a_crashing_kernel(command, faulty_kernel, tmp_path):
    status, _, stderr = command("run", DETECTOR, *faulty_kernel("crash"), "-o", tmp_path / "out.npz")
    assert status == 2 and "the kernel of conv_4 crashed" in stderr
    assert not (tmp_path / "out.npz").exists()


@pytest.mark.slow
def test_a_crash_is_reduced_and_confirmed(command, faulty_kernel, tmp_path):
    status, stdout, _ = command("reduce", DETECTOR, *faulty_kernel("crash"), "-o", tmp_path / "small.onnx", "--json")
    assert (status, json.loads(stdout)["nodes"], json.loads(stdout)["cause"]) == (0, 3, "crash")


@pytest.mark.slow
def test_memcheck_and_blame(command, faulty_kernel):
    status, stdout, _ = command("memcheck", DETECTOR, *faulty_kernel("returns early"))
    assert status == 1 and "(conv_4) leaves" in stdout
    status, stdout, _ = command("blame", DETECTOR, *faulty_kernel("returns early"), "--json")
    assert (status, json.loads(stdout)["kind"], json.loads(stdout)["node"]) == (1, "edit", "conv_4")


@pytest.mark.slow
def test_what_if_saves_overrides_that_other_commands_accept(command, tmp_path):
    status, stdout, _ = command("what-if", DETECTOR, "concat_18", "--no-in-place", "-o", tmp_path / "o.json")
    assert status == 0 and all(label in stdout for label in ("before", "latency", "copies", "arena", "output error"))
    assert "override" in command("report", DETECTOR, "--overrides", tmp_path / "o.json", "--no-run")[1]


@pytest.mark.slow
def test_value_and_shapes(command, tmp_path):
    status, stdout, _ = command("value", DETECTOR, "conv_4", "-o", tmp_path / "v.npy")
    assert status == 0 and "float32 1×16×40×40" in stdout
    np.testing.assert_array_equal(np.load(tmp_path / "v.npy"), create_debugger(DETECTOR).value("conv_4"))
    status, stdout, _ = command("shapes", ATTENTION, "sequence=1", "batch=2,sequence=5", "--json")
    assert (status, json.loads(stdout)[1]["dims"]) == (0, {"batch": 2, "sequence": 5})


@pytest.mark.parametrize(
    ("argv", "expected_message"),
    [
        (["verify", DETECTOR, "--kernel", "conv_4"], "NODE=FILE.cl"),
        (["verify", DETECTOR, "--kernel", "conv_4=missing.cl"], "cannot read missing.cl"),
        (["verify", DETECTOR, "--overrides", DETECTOR], "not UTF-8"),
        (["verify", DETECTOR, "--kernel-timeout", "0"], "kernel-timeout"),
        (["reduce", DETECTOR, "-o", DETECTOR], "it is an input"),
        (["what-if", DETECTOR, "conv_4"], "at least one change"),
        (["shapes", ATTENTION, "8"], "a run is"),
        (["kernel", DETECTOR, "split_3.0"], "launches nothing"),
    ],
)
def test_invalid_arguments_print_one_error_line(command, argv, expected_message):
    status, stdout, stderr = command(*argv)
    assert (status, stdout, len(stderr.splitlines())) == (2, "", 1)
    assert expected_message in stderr


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("batch=2, sequence=8", InputSpec(dims={"batch": 2, "sequence": 8})),
        ("image=1,3,8,8,n=4", InputSpec(shapes={"image": (1, 3, 8, 8)}, dims={"n": 4})),
        (" a b.npz", InputSpec("a b.npz")),
    ],
)
def test_parse_input_spec(text, expected):
    assert parse_input_spec(text) == expected
