"""Writing a file never loses another, widens permissions, or leaves a temporary file."""

import io
import os
import signal
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import stridescope
from stridescope import files
from stridescope.errors import InputError
from stridescope.importers import iterate_model_files
from stridescope_inspector.cli.main import main

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses modes, links and signals")
NOBODY = 65534


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def save_external_model(directory, location):
    weight = numpy_helper.from_array(np.arange(4, dtype=np.float32), "w")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[4] x) => (float[4] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(weight)
    onnx.save(model, directory / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return directory / "model.onnx"


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755, 0o200], ids=oct)
def test_mode_is_kept_and_never_exceeded(mode, tmp_path):
    (target := tmp_path / "out.json").write_text("old")
    target.chmod(mode)
    with files.open_atomic(target) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 & ~mode == 0
        file.write(b"new!")
    assert (get_mode(target), target.stat().st_size) == (mode, 4)


def test_new_file_follows_the_umask(tmp_path):
    (tmp_path / "plain").touch()
    files.write_bytes(tmp_path / "out.json", b"")
    assert get_mode(tmp_path / "out.json") == get_mode(tmp_path / "plain")


def test_write_protected_file_is_rejected(tmp_path):
    (target := tmp_path / "out.json").write_text("old")
    target.chmod(0o444)
    for write in (lambda: files.check_output_path(target, [".json"], []), lambda: files.write_bytes(target, b"new")):
        with pytest.raises(InputError, match="write-protected"):
            write()
    assert target.read_text() == "old"


@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="changes the user id")
def test_ownership_across_users():
    script = f"""
import os, sys
from pathlib import Path
from stridescope import errors, files
os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
for name in ("root.json", "foreign_group.json"):
    try:
        files.write_bytes(Path(sys.argv[1], name), b"new")
    except errors.InputError as error:
        print(error)
"""
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).chmod(0o777)
        for file_name, owner in (("root.json", 0), ("foreign_group.json", NOBODY), ("user.json", NOBODY)):
            (directory / file_name).write_text("old")
            (directory / file_name).chmod(0o640)
            os.chown(directory / file_name, owner, 0)
        output = subprocess.check_output([sys.executable, "-c", script, name], text=True)
        assert output == f"cannot write {directory / 'root.json'}: it is write-protected\n"
        assert get_mode(directory / "foreign_group.json") == 0o600
        files.write_bytes(directory / "user.json", b"new")
        assert (directory / "user.json").stat().st_uid == NOBODY


def test_symlink_is_written_through(tmp_path):
    (link := tmp_path / "link.json").symlink_to("real.json")
    for content in (b"created", b"replaced"):
        files.write_bytes(link, content)
        assert link.is_symlink() and (tmp_path / "real.json").read_bytes() == content


@pytest.mark.parametrize(
    ("destination", "message"),
    [("/dev/stdout", "standard output"), ("out.json", "symbolic links"), ("absent/x", "no directory")],
)
def test_unusable_symlink_is_rejected(destination, message, tmp_path):
    (link := tmp_path / "out.json").symlink_to(destination)
    with pytest.raises(InputError, match=message):
        files.check_output_path(link, [".json"], [])


def test_fifo_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "out.npy")
    with ThreadPoolExecutor() as pool:
        content = pool.submit(fifo.read_bytes)
        files.write_arrays(fifo, {"x": np.arange(3)})
    assert np.load(io.BytesIO(content.result())).tolist() == [0, 1, 2]
    assert fifo.is_fifo()


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_signal_leaves_no_temporary_file(signal_name, tmp_path):
    (target := tmp_path / "out.json").write_text("old")
    script = f"""
import os, signal, sys, time
from pathlib import Path
from stridescope import files
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
with files.create_temporary_directory(Path(sys.argv[1])), files.open_atomic(Path(sys.argv[1])):
    os.kill(os.getpid(), signal.{signal_name})
    time.sleep(60)
"""
    result = subprocess.run([sys.executable, "-c", script, target], capture_output=True)
    assert result.returncode == -getattr(signal, signal_name)
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(target, "old")]


def test_model_files_include_data_of_subgraphs_and_ir_weights(tmp_path):
    tensor = onnx.TensorProto(name="w", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="nested.json")
    branch = helper.make_graph([helper.make_node("Constant", [], ["w"], value=tensor)], "branch", [], [])
    model = onnx.load(path := save_external_model(tmp_path, "top.npz"), load_external_data=False)
    model.graph.node.append(helper.make_node("If", ["x"], ["z"], then_branch=branch))
    path.write_bytes(model.SerializeToString())
    assert {Path(name).name for name in iterate_model_files(path)} == {"model.onnx", "top.npz", "nested.json"}
    assert {Path(name).name for name in iterate_model_files(tmp_path / "net.bin")} == {"net.xml", "net.bin"}


def test_python_api_does_not_overwrite_external_data(tmp_path):
    model = stridescope.compile(save_external_model(tmp_path, "w.stridescope"), "reference")
    with pytest.raises(InputError, match="it is an input"):
        model.capture(tmp_path / "w.stridescope")
    (tmp_path / "small.inputs.npz").symlink_to("w.stridescope")
    with pytest.raises(InputError, match="it is an input"):
        model.debug().reduce(tmp_path / "small.onnx")


@pytest.mark.parametrize(
    ("arguments", "suffix", "make_link"),
    [
        (["run", "-o"], ".npz", Path.hardlink_to),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                (["report", "-o"], ".json", Path.symlink_to),
                (["report", "-o"], ".stridescope", Path.hardlink_to),
                (["diff", "-o"], ".md", Path.symlink_to),
                (["value", "y", "-o"], ".npy", Path.symlink_to),
                (["kernel", "y", "-o"], ".cl", Path.symlink_to),
                (["what-if", "y", "--no-fusion", "-o"], ".json", Path.symlink_to),
                (["reduce", "-o"], ".onnx", Path.symlink_to),
                (["diff", "--screenshot"], ".png", Path.symlink_to),
            ]
        ),
    ],
)
def test_command_does_not_overwrite_external_data(arguments, suffix, make_link, tmp_path, capfd):
    path = save_external_model(tmp_path, "weights.data")
    expected = (tmp_path / "weights.data").read_bytes()
    make_link(target := tmp_path / f"out{suffix}", tmp_path / "weights.data")
    assert main([arguments[0], str(path), *arguments[1:], str(target), "--device", "reference"]) == 2
    assert capfd.readouterr().err == f"stridescope: will not overwrite {target}: it is an input\n"
    assert target.read_bytes() == expected
