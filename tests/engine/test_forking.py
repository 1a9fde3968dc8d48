"""A child that is forked after `compile` gets an error at once, and exits cleanly."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys
import numpy as np
import stridescope
from stridescope.errors import DeviceError

builder = stridescope.Builder()
graph = builder.graph(y=builder.elementwise("relu", builder.input("x", [4])))
inputs = {"x": np.array([-1, 2, -3, 4], np.float32)}
model, host_model = stridescope.compile(graph), stridescope.compile(graph, "reference")

def check_child(*calls):
    if pid := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        return
    signal.alarm(60)
    for call in calls:
        try:
            call()
        except DeviceError as error:
            assert "forked" in str(error)
        else:
            sys.exit("no DeviceError")
    assert host_model.run(inputs)["y"].tolist() == [0, 2, 0, 4]
    sys.exit(7)

calls = [lambda: model.run(inputs), model.report, lambda: model.debug().step(), lambda: stridescope.compile(graph)]
check_child(*calls)
with model._lock, host_model._lock:  # As when another thread is in `run`.
    check_child(*calls)
model.run(inputs)
debugger = model.debug(inputs)
debugger.step()
check_child(*calls, debugger.step, debugger.verify, debugger.check_memory, lambda: debugger.value("x"))
assert model.run(inputs)["y"].tolist() == [0, 2, 0, 4]
assert debugger.verify(runtime=False)["ok"]
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.slow
def test_forked_child_raises_and_parent_keeps_working(tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT]
    # With an empty cache PoCL's linker runs, and registers an exit handler that would block in the child.
    environment = os.environ | {"POCL_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr) == (0, "")
