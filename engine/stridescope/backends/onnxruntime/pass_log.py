"""Which graph transformers run on a model, read from ONNX Runtime's log.

The log goes to file descriptor 2, which the whole process shares. So a child process runs this module to write it.
"""

import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

from stridescope.backends.onnxruntime.sessions import SessionConfig, create_session
from stridescope.errors import ModelError

_INFO_SEVERITY = 1
_TRANSFORMER_LINE = re.compile(r"Apply\] GraphTransformer (\S+) modified: ([01]) ")


def read_applied_transformers(config: SessionConfig) -> dict[str, bool]:
    """Return whether each transformer that runs changes the graph.

    The order is that of a transformer's first change or, if it makes none, of its first run.
    """
    child_config = replace(config, log_severity=_INFO_SEVERITY, is_auxiliary=True, packs_weights=False)
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=pickle.dumps(child_config),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
    )
    if process.returncode:
        raise ModelError(f"cannot list ONNX Runtime's passes: loading the model ended with status {process.returncode}")
    return parse_log(process.stderr)


def parse_log(log: bytes) -> dict[str, bool]:
    is_modifying: dict[str, bool] = {}
    # On Windows the log is in UTF-16.
    for name, flag in _TRANSFORMER_LINE.findall(log.replace(b"\0", b"").decode(errors="replace")):
        if flag == "1" and not is_modifying.get(name):
            is_modifying.pop(name, None)
        is_modifying.setdefault(name, flag == "1")
    return is_modifying


if __name__ == "__main__":
    create_session(pickle.load(sys.stdin.buffer))
