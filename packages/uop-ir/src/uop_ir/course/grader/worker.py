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
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import uop_ir
from uop_ir.course.grader import own_work
from uop_ir.course.grader.compare import Failure, Kind
from uop_ir.course.grader.foreign_process import warm_up
from uop_ir.course.grader.judges import Trial, judge, our_stages
from uop_ir.course.grader.meter import Meter, has_ended
from uop_ir.swap.registry import load_stage
from uop_ir.swap.system import require_posix

START_SECONDS = 120  # for Python and NumPy to start; the student's time is apart
LOAD_SECONDS = 10  # the least that the import of a stage is given
LARGEST_FILE = 2**28  # bytes, so that an endless `print` does not fill the disk
_NOT_THEIRS = (str(Path(uop_ir.__file__).parent), "<")
_OUR_PACKAGES = re.compile(r"/uop_(render_c|kernelize)/|/uop-check-\w+/sitecustomize")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class Terms:
    """What a stage is held to: the `seconds` of one case, the memory, and no help from ours."""

    seconds: float = 10
    megabytes: float = 2048
    own_work: bool = False


class Worker:
    """Judges programs with the stage `spec`. A process that dies is replaced for the next one.

    It runs in `folder`, with these `variables` added to its environment.
    """

    def __init__(
        self,
        kind: str,
        spec: str,
        terms: Terms,
        folder: Path = Path(),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        require_posix("grading")
        self.kind, self.spec, self.terms = kind, spec, terms
        self._folder, self._variables = folder, variables or {}
        self._process: subprocess.Popen[bytes] | None = None
        self.remark: str | None = None  # what the judge said of the last program that passed

    def load(self) -> Failure | None:
        """Start the process, unless it runs already. Returns what stops the stage from loading."""
        if self._process:
            return None
        self._start()
        if failure := self._ask(None, (), max(self.terms.seconds, LOAD_SECONDS)):
            self.close()
        return failure

    def judge(self, text: str, asks: Sequence[str]) -> Failure | None:
        """What is wrong with the stage on this program."""
        return self.load() or self._ask(text, asks, self.terms.seconds)

    def close(self) -> None:
        """End the process, and any that it started."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), process:
                self._output.close()
            self._scratch.cleanup()

    def _start(self) -> None:
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._scratch = tempfile.TemporaryDirectory(prefix="uop-check-", ignore_cleanup_errors=True)
        path = [os.path.abspath(x) for x in (*filter(None, sys.path), str(self._folder))]
        env = {**_environment(), **self._variables, "PYTHONPATH": os.pathsep.join(path)}
        command = [sys.executable, "-P", "-u", "-m", __name__, self.kind, self.spec]
        if self.terms.own_work:
            own_work.prepare(self.kind, self._scratch.name)
            command.append(self._scratch.name)
            # From a cache, the work of our stage could be had without a call.
            env["UOP_CACHE"] = os.path.join(self._scratch.name, "cache")
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            cwd=self._folder,
            env=env,
            start_new_session=True,
        )
        self._meter = Meter(self._process.pid, self.terms.megabytes)
        if isinstance(reply := self._reply(START_SECONDS), Failure):
            raise uop_ir.UopError(f"the grader does not start: {reply.message}\n{reply.detail}")

    def _ask(self, text: str | None, asks: Sequence[str], seconds: float) -> Failure | None:
        assert self._process and self._process.stdin
        self._output.seek(0)  # the process shares this position, and would write beyond the end
        self._output.truncate()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps([text, asks]).encode() + b"\n")
            self._process.stdin.flush()
        if isinstance(reply := self._reply(seconds), Failure):
            return reply
        if evidence := own_work.evidence(self._scratch.name):
            self.close()  # so that no later case gains from what the stage has borrowed
            message, *stack = evidence.splitlines()
            return Failure("borrowed", message, detail="\n".join(_their_lines(stack)[-4:]))
        try:
            if isinstance(fields := json.loads(reply), str | None):
                self.remark = fields
                return None
            failure = Failure(**fields)
        except (ValueError, TypeError):
            self.close()
            return Failure("crash", "it garbled the grader's pipe, by a `fork` or a stray write")
        return replace(failure, detail="\n".join(filter(None, [failure.detail, self._printed()])))

    def _reply(self, seconds: float) -> bytes | Failure:
        """The next line, or how the process came to end without one."""
        assert self._process and self._process.stdout
        pipe, line = self._process.stdout.fileno(), bytearray()

        def is_whole(within: float) -> bool:
            if not select.select([pipe], [], [], within)[0]:
                return False
            line.extend(more := os.read(pipe, 2**16))
            return not more or more.endswith(b"\n")

        if stopped := self._meter.wait(is_whole, seconds):
            self._process.send_signal(signal.SIGUSR1)  # it says where it is, and ends
        elif line.endswith(b"\n"):
            return bytes(line)
        status = self._process.returncode if has_ended(self._process, 2) else None
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        failure = stopped or Failure("crash", f"the process died: {how}")
        failure.detail = self._printed()
        self.close()
        return failure

    def _printed(self) -> str:
        """The end of the output, less the frames of a stack dump that are not the student's."""
        self._output.seek(max(os.fstat(self._output.fileno()).st_size - 8000, 0))
        lines = _their_lines(self._output.read().decode(errors="replace").splitlines())
        lines = [x for x in lines if x.strip() and not x.startswith("Extension modules")]
        if lines and lines[-1].startswith("Stack ("):
            lines[-1] = "No Python of yours was running. If this is C, see it with UOP_DEBUG=4."
        return "\n".join(["its output:", *lines[-12:]]) if lines else ""


def _their_lines(lines: Sequence[str]) -> list[str]:
    return [x for x in lines if not (found := _FRAME.match(x)) or _is_theirs(found[1])]


def _is_theirs(file: str) -> bool:
    standard = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not (standard or file.startswith(_NOT_THEIRS) or _OUR_PACKAGES.search(file))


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
    kind: Kind = "memory" if isinstance(error, MemoryError) else "error"
    return Failure(kind, message[:600], detail="\n".join(filter(None, [where, rest[:2000]])))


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


def _environment() -> Mapping[str, str]:
    """If the C compiler is zig, its slow first build is done here, and on no student's clock."""
    with contextlib.suppress(uop_ir.CompilerError):  # some labs need none
        if (cc := uop_ir.c_compiler()).is_zig:
            warm_up(cc, ("-O2", "-shared", "-fPIC", "-lm", "-pthread"))
            return cc.environment()
    return os.environ


def _limit_files() -> None:
    import resource  # which Windows lacks

    for which, most in ((resource.RLIMIT_FSIZE, LARGEST_FILE), (resource.RLIMIT_CORE, 0)):
        soft, hard = resource.getrlimit(which)
        resource.setrlimit(
            which, (most if soft == resource.RLIM_INFINITY else min(soft, most), hard)
        )


def _load(kind: str, spec: str, watcher: own_work.Watcher | None) -> Any:
    """Import the stage. Returns what the judges are to choose it by."""
    if watcher:
        return own_work.Watched(watcher.call(load_stage, kind, spec), watcher, spec)
    load_stage(kind, spec)
    return spec


def _serve(kind: str, spec: str, own_work_folder: str = "") -> None:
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
    _limit_files()
    watcher = own_work.Watcher(kind, own_work_folder) if own_work_folder else None
    if watcher:
        watcher.pass_on()
    print("ready", file=replies)
    chosen = spec
    for request in requests:
        text, asks = json.loads(request)
        reply: str | dict[str, Any] | None = None  # a remark, a failure, or neither
        try:
            with our_stages():
                if text is None:
                    chosen = _load(kind, spec, watcher)
                else:
                    reply = judge(kind, chosen, Trial(text, asks))
        except Failure as found:
            reply = asdict(found)
        except BaseException as error:  # even `sys.exit()` is only a failed case
            reply = asdict(_explain(error))
        print(json.dumps(reply), file=replies)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
