"""The command line's entry point and exit statuses."""

import io
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from stridescope.errors import StridescopeError
from stridescope_inspector.cli.escaping import escape_standard_streams, print_notice
from stridescope_inspector.worker.spawn import ENGINE_SERVICE, prestart_worker

EXIT_CHECK_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_INTERRUPTED = 130
_FLAGS_WITHOUT_WORKER = frozenset({"-h", "--help", "--version"})


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line.

    Args:
        argv: The arguments without the program's name. The default is `sys.argv[1:]`.

    Returns:
        The exit status.

    Raises:
        SystemExit: `--help` was given.
    """
    # By default each process that imports numpy, and each host matmul, leaves threads that spin for 0.1 s.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    with escape_standard_streams():
        return _run_command(list(sys.argv[1:] if argv is None else argv))


def _run_command(argv: list[str]) -> int:
    try:
        with prestart_worker(ENGINE_SERVICE) if _FLAGS_WITHOUT_WORKER.isdisjoint(argv) else nullcontext():
            # Imported here, so that these imports overlap with the worker's start-up.
            from stridescope_inspector.cli.parser import parse_arguments

            args = parse_arguments(argv)
            has_passed: bool | None = args.handler(args)
        print(end="", flush=True)
    except StridescopeError as error:
        print_notice(str(error))
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe on purpose.
        _discard_stdout()
        return 0
    except OSError as error:
        path = f"{error.filename}: " if error.filename else ""
        print_notice(f"cannot continue: {path}{error.strerror or error}")
        _discard_stdout()
        return EXIT_BAD_INPUT
    return 0 if has_passed is None or has_passed else EXIT_CHECK_FAILED


def _discard_stdout() -> None:
    """Otherwise Python flushes the buffered output again at exit, and prints that error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
