"""The commands in tour.md and debugging.md behave as documented."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from manual import blocks
from stridescope_resources import EXAMPLES

pytestmark = pytest.mark.slow


def extract_commands(page):
    return re.findall(r"^(?:\$ )?(stridescope [a-z-]+ .*)", "".join(blocks(page, "console")), re.MULTILINE)


@pytest.fixture
def shell(tmp_path):
    for example in EXAMPLES:
        shutil.copy(example.path, tmp_path)
    env = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    return lambda line: subprocess.run(line, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)


def test_tour_commands(shell):
    results = list(map(shell, extract_commands("tour.md")))
    assert [result.returncode for result in results] == [0] * 5, [result.stderr for result in results]
    assert "At /c2f/Concat:" in results[0].stdout


def test_debugging_example_commands(shell):
    inject_command, reduce_command, verify_command, shapes_command = extract_commands("debugging.md")
    assert shell(inject_command).returncode == 0
    assert shell(reduce_command).stdout.splitlines()[-1] == verify_command
    assert "first bad node: /c2f/bottleneck/second/Conv (conv_7) (memory)" in shell(verify_command).stdout
    assert re.search(r"\(transpose_14\) +verdict +copy +in place", shell(shapes_command).stdout)
