"""The installed wheel is self-contained: it works outside the checkout, and with no linker on the PATH."""

import os
import subprocess
import sys

import pytest

from manual import ROOT

pytestmark = pytest.mark.slow

SMOKE_TEST_SCRIPT = """
import stridescope, stridescope_kernels
from stridescope_inspector.cli.main import main
from stridescope_resources import EXAMPLES
example = str(EXAMPLES[0].path)
assert main([example, "--screenshot", "window.png"]) == main(["report", example, "-o", "report.html"]) == 0
summary = stridescope.compile(example).report()["summary"]
assert summary["kernel_launches"] and not summary["host_nodes"]
print(example, stridescope.__file__, stridescope_kernels.__file__, sep="\\n")
"""


def test_the_window_the_report_and_the_api_work_from_a_wheel(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, ROOT], check=True)
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    process = subprocess.run(
        [sys.executable, "-c", SMOKE_TEST_SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert [path.startswith(str(site)) for path in process.stdout.splitlines()[-3:]] == [True] * 3
    assert "conv_7" in (tmp_path / "report.html").read_text("utf-8")
    assert (tmp_path / "window.png").read_bytes().startswith(b"\x89PNG")
