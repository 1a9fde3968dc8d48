import subprocess
import sys

import pytest

from stridescope_inspector.cli.display import describe_probe_failure

LIBRARIES = {
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libEGL.so.1": "libegl1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
    "libdbus-1.so.3": "libdbus-1-3",
    "libglib-2.0.so.0": "libglib2.0-0",
}


@pytest.mark.parametrize(("library", "package"), LIBRARIES.items())
def test_a_missing_library_is_named_with_its_package(library, package):
    probe_output = f"Traceback:\nImportError: {library}: cannot open shared object file: No such file or directory\n"
    assert (
        describe_probe_failure(probe_output)
        == f"Qt lacks system libraries (on Debian or Ubuntu: apt install {package})"
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the X11 plugin")
def test_x11_without_a_server_is_a_display_error(monkeypatch):
    monkeypatch.setenv("QT_QPA_PLATFORM", "xcb")
    monkeypatch.delenv("DISPLAY", raising=False)
    script = "from stridescope_inspector.cli import display; assert display.find_display_error()"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_all_missing_libraries_are_listed():
    ldd_output = "".join(f"\t{library} => not found\n" for library in [*LIBRARIES, "libEGL.so.1"])
    message = describe_probe_failure(f"\tlibc.so.6 => /lib/libc.so.6 (0x7f00)\n{ldd_output}")
    assert message.endswith(f"apt install {' '.join(sorted(LIBRARIES.values()))})")
