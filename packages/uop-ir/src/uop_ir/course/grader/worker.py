"""The process in which a student's code runs, so that a crash or a hang costs only one case.

The grader sends it a line of JSON for each case, and gets one back. What the code prints goes to a
file, as does Python's report of where it was when it crashed or was stopped.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import re
import select
import signal
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import uop_ir
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.judges import Trial, judge, our_stages

START_SECONDS = 120  # for Python and NumPy to start on a busy machine; the student's time is apart
_NOT_THEIRS = (str(Path(uop_ir.__file__).parent), "<")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Worker:
    """Judges programs with the stage `spec`. A process that dies is replaced for the next one."""

    def __init__(self, kind: str, spec: str) -> None:
        self.kind, self.spec = kind, spec
        self._process: subprocess.Popen[bytes] | None = None

    def judge(self, text: str | None, asks: Sequence[str], seconds: float) -> Failure | None:
        """What is wrong with the stage on this program. Without a program, it is only loaded."""
        if self._process is None:
            self._start()
            if text is not None and (failure := self.judge(None, (), max(seconds, 10))):
                return failure
        assert self._process and self._process.stdin
        self._output.seek(0)  # the process shares this position, and would write beyond the end
        self._output.truncate()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([text, asks]).encode() + b"\n")
            self._process.stdin.flush()
        reply = self._reply(seconds)
        if not reply:
            return self._death(seconds if reply is None else None)
        if (fields := json.loads(reply)) is None:
            return None
        failure = Failure(**fields)
        return replace(failure, detail="\n".join(filter(None, [failure.detail, self._printed()])))

    def close(self) -> None:
        """End the process, and any that it started."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:
                self._output.close()

    def _start(self) -> None:
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        path = os.pathsep.join([*filter(None, sys.path), os.getcwd()])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, self.kind, self.spec],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env={**os.environ, "PYTHONPATH": path},
            start_new_session=True,
        )
        if not self._reply(START_SECONDS):
            raise uop_ir.UopError(f"the grader's process does not start; {self._printed()}")

    def _reply(self, seconds: float) -> bytes | None:
        """The next line; empty if the process has died, and None if it is too slow."""
        assert self._process and self._process.stdout
        ready = select.select([self._process.stdout], [], [], seconds)[0]
        return self._process.stdout.readline() if ready else None

    def _death(self, after_seconds: float | None) -> Failure:
        assert self._process
        if after_seconds is not None:
            self._process.send_signal(signal.SIGUSR1)  # it says where it is, and ends
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(2)
        detail = self._printed()
        self.close()
        if after_seconds is not None:
            return Failure("hang", f"it gave no answer in {after_seconds:g} s", detail=detail)
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return Failure("crash", f"the process died: {how}", detail=detail)

    def _printed(self) -> str:
        """The end of the output, less the frames of a stack dump that are not the student's."""
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - 8000, 0))
        lines = self._output.read().decode(errors="replace").splitlines()
        lines = [x for x in lines if not (found := _FRAME.match(x)) or _is_theirs(found[1])]
        lines = [x for x in lines if x.strip() and not x.startswith("Extension modules")]
        if lines and lines[-1].startswith("Stack ("):
            lines[-1] = "No Python of yours was running. If this is C, see it with UOP_DEBUG=4."
        return "\n".join(["its output:", *lines[-12:]]) if lines else ""


def _is_theirs(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not (standard or file.startswith(_NOT_THEIRS) or "uop_render_c" in file)


def _explain(error: BaseException) -> Failure:
    """An exception as a failure, with the student's own frames from where it began."""
    frames: list[traceback.FrameSummary] = []
    cause: BaseException | None = error
    while cause is not None and not frames:
        frames = [f for f in traceback.extract_tb(cause.__traceback__) if _is_theirs(f.filename)]
        error, cause = cause if frames else error, cause.__cause__ or cause.__context__
    where = "".join(traceback.format_list(frames[-4:])).rstrip()
    if isinstance(error, NotImplementedError):
        where = "".join(f'File "{f.filename}", line {f.lineno}, in {f.name}' for f in frames[-1:])
        return Failure("unfinished", f"not written yet: {error}".rstrip(": "), detail=where)
    name = "" if isinstance(error, uop_ir.UopError) else f"{type(error).__name__}: "
    message, _, rest = f"{name}{error}".partition("\n")
    if isinstance(error, subprocess.CalledProcessError) and error.stderr:
        rest = os.fsdecode(error.stderr)
    return Failure("error", message[:600], detail="\n".join(filter(None, [where, rest[:2000]])))


def _prefer_this_folder(spec: str) -> None:
    """A whole class has one module name, so the one here must win over one that is installed.

    Otherwise the folder stays last, where a stray `random.py` in it hides nothing.
    """
    found = PathFinder.find_spec(re.split(r"[.:]", spec)[0], [os.getcwd()])
    if found and found.origin:  # and not just a folder of that name
        sys.path.insert(0, os.getcwd())


def _end_with(grader: int) -> None:
    """If the grader is killed, as an autograder's limit may do, nobody else would stop a hang."""
    while os.getppid() == grader:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(kind: str, spec: str) -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.version_info >= (3, 14):  # its C stack would bury the student's own line
        faulthandler.enable(all_threads=False, c_stack=False)
    else:
        faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGUSR1, all_threads=False, chain=True)
    _prefer_this_folder(spec)
    print("ready", file=replies)
    chosen: dict[str, Any] = {kind: spec}
    for request in requests:
        text, asks = json.loads(request)
        failure = None
        try:
            with our_stages():
                if text is None:
                    with uop_ir.options(**chosen):
                        uop_ir.stage(kind)
                else:
                    judge(kind, spec, Trial(text, asks))
        except Failure as found:
            failure = found
        except BaseException as error:  # even `sys.exit()` is only a failed case
            failure = _explain(error)
        print(json.dumps(failure and asdict(failure)), file=replies)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
