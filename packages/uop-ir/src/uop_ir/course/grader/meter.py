"""Limits on a group of processes, which a busy machine does not make any tighter.

A clock on the wall would also count the time spent waiting for a processor. So ten times a second
the meter looks at the group, and charges it the processor time that it has used. A stage that
sleeps for ever uses none, so it is also charged for each look that finds all its threads asleep.
"""

from __future__ import annotations

import contextlib
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from uop_ir.course.grader.compare import Failure

_INTERVAL = 0.1  # seconds between looks
_MEGABYTE = 2**20
_AWAKE = ("R", "D", "U")  # the states of a thread that runs, or waits for a processor or a disk


class Usage(NamedTuple):
    seconds: float  # of processor time, since the process began
    memory: int  # the bytes that it holds now
    is_awake: bool


class Meter:
    """Watches the process group that `leader` started, so a C compiler counts with its caller."""

    def __init__(self, leader: int, megabytes: float = math.inf) -> None:
        self._leader, self._megabytes = leader, megabytes
        self._next_look = time.monotonic() + _INTERVAL

    def wait(self, is_done: Callable[[float], bool], seconds: float) -> Failure | None:
        """Wait until the group is done, or is past a limit. `is_done(t)` waits up to t seconds."""
        charged, before = 0.0, None
        while True:
            # The looks keep their pace from one wait to the next, or quick cases could leak unseen.
            if (left := self._next_look - time.monotonic()) > 0:
                if is_done(left):
                    return None
                continue
            now, self._next_look = self._usage(), time.monotonic() + _INTERVAL
            if now.memory > self._megabytes * _MEGABYTE:
                return Failure("memory", f"it took more than {self._megabytes:g} MB of memory")
            if before:
                charged += max(now.seconds - before.seconds, 0 if now.is_awake else _INTERVAL)
            if charged > seconds:
                how = "of processor time" if now.is_awake else "and was asleep"
                return Failure("hang", f"it gave no answer in {seconds:g} s {how}")
            before = now

    def _usage(self) -> Usage:
        each = list((_from_proc if sys.platform == "linux" else _from_ps)(self._leader))
        return Usage(
            sum(x.seconds for x in each), sum(x.memory for x in each), any(x.is_awake for x in each)
        )


def has_ended(process: subprocess.Popen[bytes], within: float) -> bool:
    """Wait up to so many seconds for a process to end."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(within)
    return process.returncode is not None


def _from_proc(group: int) -> Iterator[Usage]:
    """The fields of /proc/PID/stat are numbered as in proc(5)."""

    def fields(folder: Path) -> dict[int, str]:
        after_the_name = (folder / "stat").read_bytes().rpartition(b")")[2]
        return dict(enumerate(after_the_name.decode().split(), 3))

    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            if os.getpgid(int(pid)) != group:
                continue
            stat = fields(Path("/proc", pid))
            ticks = sum(int(stat[k]) for k in (14, 15, 16, 17))  # with its children's that ended
            memory = int(stat[24]) * os.sysconf("SC_PAGE_SIZE")
            is_awake = True
            with contextlib.suppress(OSError):  # a thread that has just ended was awake
                threads = Path("/proc", pid, "task").iterdir()
                is_awake = any(fields(thread)[3] in _AWAKE for thread in threads)
            yield Usage(ticks / os.sysconf("SC_CLK_TCK"), memory, is_awake)


def _from_ps(group: int) -> Iterator[Usage]:
    """macOS and the BSDs have no /proc. Their `ps` writes a time as minutes:seconds."""
    command = ["ps", "-A", "-o", "pgid=", "-o", "time=", "-o", "rss=", "-o", "state="]
    for line in subprocess.check_output(command, text=True).splitlines():
        its_group, clock, kilobytes, state = line.split()
        if int(its_group) == group:
            seconds = sum(float(x) * 60**k for k, x in enumerate(reversed(clock.split(":"))))
            yield Usage(seconds, int(kilobytes) * 1024, state.startswith(_AWAKE))
