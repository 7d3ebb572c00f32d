"""A deadline for starting MPI.

Starting waits for every rank, even one that has already failed, and it holds the GIL, so no thread
can watch it. This file runs as a small process that does, until its input is closed.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
from contextlib import AbstractContextManager


def deadline(seconds: float) -> AbstractContextManager[object]:
    """End this process, with a message, if the `with` block takes longer than `seconds`."""
    command = [sys.executable, "-I", "-S", __file__, str(min(seconds, 1e9)), str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.PIPE)


def _watch(seconds: float, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not select.select([sys.stdin], [], [], seconds)[0] and os.getppid() == parent:
        message = f"uop: not every rank opened its World in {seconds:g} s; did one fail before?"
        print(message, file=sys.stderr, flush=True)
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    _watch(float(sys.argv[1]), int(sys.argv[2]))
