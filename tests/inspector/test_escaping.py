"""Control codes in a file's strings never reach the terminal."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

from reports.samples import VERSION_1_DIRECTORY
from stridescope_inspector.cli.parser import COMMANDS, Subcommand
from stridescope_inspector.worker.process import relay_to_stderr

CONTROL_CODES = "\x1b[2J\x07\r\x08\x9b\u202e"
UNESCAPED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def test_any_print_of_any_command_is_escaped(command, monkeypatch):
    def print_codes(args):
        print(f"a\tb{CONTROL_CODES}")
        print(CONTROL_CODES, file=sys.stderr)

    monkeypatch.setitem(COMMANDS, "print", Subcommand("print", lambda parser: None, print_codes))
    escaped = r"\x1b[2J\x07\r\x08\x9b\u202e"
    assert command("print") == (0, f"a\tb{escaped}\n", f"{escaped}\n")


def test_worker_output_is_escaped(capfd):
    read_end, write_end = os.pipe()
    os.write(write_end, b"node \x1b[31m\x9b\n")
    os.close(write_end)
    relay_to_stderr(os.fdopen(read_end, "rb"))
    assert capfd.readouterr().err == "node \\x1b[31m\\x9b\n"


@pytest.mark.parametrize("name", ["report", "diff"])
def test_strings_of_a_loaded_report_are_escaped(name, command, tmp_path):
    report = json.loads((VERSION_1_DIRECTORY / "detector-block.json").read_text())
    report["device"]["name"] += CONTROL_CODES
    report["model"]["name"] += CONTROL_CODES
    report["notices"].append(CONTROL_CODES)
    for node in report["nodes"]:
        node["name"] += CONTROL_CODES
        node["op"] += CONTROL_CODES
    (tmp_path / "report.json").write_text(json.dumps(report))
    other_paths = [VERSION_1_DIRECTORY / "detector-block.json"] if name == "diff" else []
    status, stdout, stderr = command(name, tmp_path / "report.json", *other_paths)
    assert status == 0 and "\\x1b[2J" in stdout
    assert not UNESCAPED.search(stdout + stderr)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["verify"], ["run", "-o", "out.npz"], ["shapes", "in.npz"], ["bench"]])
def test_names_in_a_model_are_escaped(arguments, tmp_path):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (y) { y = Relu(x) }')
    model.graph.output[0].name = model.graph.node[0].output[0] = model.graph.node[0].name = CONTROL_CODES
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = CONTROL_CODES
    onnx.save(model, tmp_path / "model.onnx")
    np.savez(tmp_path / "in.npz", x=np.ones(3))
    command_line = [sys.executable, "-m", "stridescope_inspector", arguments[0], "model.onnx", *arguments[1:]]
    result = subprocess.run([*command_line, "--device", "reference"], cwd=tmp_path, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert not UNESCAPED.search((result.stdout + result.stderr).decode())
