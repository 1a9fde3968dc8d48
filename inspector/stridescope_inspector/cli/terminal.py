"""What every command shares: executing requests, and showing their progress and notices on standard error."""

import gc
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stridescope.document import Document
from stridescope.messages import Message, NoticeMessage, ProgressMessage, Request, apply_message
from stridescope.reports import formatting
from stridescope_inspector.cli.escaping import print_notice
from stridescope_inspector.worker.client import Worker
from stridescope_inspector.worker.requests import JobRequest
from stridescope_inspector.worker.spawn import ENGINE_SERVICE

PIPED_WIDTH = 200


def print_line(text: str) -> None:
    print(formatting.escape_control_characters(text))


def execute_in_new_worker[Result](request: JobRequest[Result], document: Document | None = None) -> Result:
    with Worker(ENGINE_SERVICE, request.job.kernel_timeout_seconds) as worker:
        return execute_request(worker, request, document)


def execute_request[Result](worker: Worker, request: Request[Result], document: Document | None = None) -> Result:
    """Return the result of `request`. The records that it streams are stored in `document`."""
    printed_notices: set[str] = set()
    with _open_progress_display() as show_progress:

        def handle_message(message: Message) -> None:
            if document is not None:
                apply_message(document, message)
                # A document is many objects that are never garbage; scanning them would double the time.
                gc.freeze()
            match message:
                case ProgressMessage():
                    show_progress(message)
                case NoticeMessage(text) if text not in printed_notices:
                    printed_notices.add(text)
                    print_notice(text)

        return worker.execute_request(request, handle_message)


@contextmanager
def _open_progress_display() -> Iterator[Callable[[ProgressMessage], None]]:
    if not sys.stderr.isatty():
        yield lambda progress: None
        return
    # rich's renderers are slow to import, and only a terminal needs them.
    from rich.console import Console
    from rich.text import Text

    # The spinner is drawn with escape codes, so it bypasses the filter on sys.stderr.
    with Console(file=sys.__stderr__).status("starting") as status:
        yield lambda progress: status.update(Text(formatting.format_progress(progress)))


def get_terminal_width() -> int:
    return max(shutil.get_terminal_size((PIPED_WIDTH, 0)).columns, 20)
