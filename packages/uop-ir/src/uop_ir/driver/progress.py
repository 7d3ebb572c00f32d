"""The line that a long compile shows on a terminal: `compiling: kernel 31 of 93 [00:04]`."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 2.0  # a shorter wait needs no explaining
REFRESH_SECONDS = 0.2


@contextlib.contextmanager
def progress(wanted: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with what is now being done. The line is wiped at the end."""
    notes, finished, started = [""], threading.Event(), time.monotonic()

    def show() -> None:
        if finished.wait(QUIET_SECONDS):
            return
        import shutil

        from tqdm import tqdm

        columns, rows = shutil.get_terminal_size()  # which has a default for a window of no size
        with tqdm(bar_format="{desc}", leave=False, ncols=columns - 1, nrows=rows) as line:
            while not finished.is_set():
                elapsed = tqdm.format_interval(time.monotonic() - started)
                line.set_description_str(f"compiling: {notes[-1]} [{elapsed}]")
                finished.wait(REFRESH_SECONDS)

    # A stage knows nothing of the clock, so a thread watches it.
    watcher = threading.Thread(target=show, daemon=True)
    try:
        with contextlib.suppress(AttributeError, ValueError, RuntimeError):  # no stderr, or thread
            if wanted and sys.stderr.isatty():
                watcher.start()
        yield notes.append
    finally:
        finished.set()
        if watcher.ident:
            watcher.join()
