"""Running another compiler's commands, and the programs that it renders."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.meter import Meter, has_ended
from uop_ir.driver.toolchain import CCompiler
from uop_ir.swap.system import require_posix

_MOST_OUTPUT = 2**28


def bad_case(reason: str) -> Failure:
    return Failure("error", f"the case itself is wrong: {reason}")


@cache
def warm_up(cc: CCompiler, flags: tuple[str, ...]) -> None:
    """Have zig build the libraries that it needs for these flags, which takes it many seconds."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "a.c").write_text("int main(void) { return 0; }\n", "ascii")
        command = [*cc.command, "a.c", *flags]
        subprocess.run(command, cwd=folder, env=cc.environment(), capture_output=True)


def execute(
    what: str,
    command: Sequence[str],
    seconds: float,
    status: int = 0,
    given: bytes = b"",
    variables: Mapping[str, str] = os.environ,
) -> tuple[bytes, list[str]]:
    """The output of a command that must end in time with `status`, and its lines of errors."""
    require_posix("grading")
    with contextlib.ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        stdin.write(given)
        stdin.seek(0)
        env = {**variables, "ASAN_OPTIONS": "detect_leaks=0"}
        try:
            child = subprocess.Popen(
                command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True
            )
        except OSError as error:
            raise Failure("error", f"{what}: cannot start {command[0]}: {error.strerror}") from None
        try:
            if Meter(child.pid).wait(partial(has_ended, child), seconds):
                raise Failure("hang", f"{what} gave no answer in {seconds:g} s")
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            found = child.wait()
        stdout.seek(0)
        stderr.seek(0)
        output, errors = stdout.read(_MOST_OUTPUT), stderr.read(2**16).decode(errors="replace")
    detail = f"its errors:\n{errors[:2000]}" if errors else ""
    if found < 0:
        raise Failure("crash", f"{what} died: {signal.strsignal(-found)}", detail=detail)
    if found != status:
        raise Failure("wrong", f"{what} has the wrong exit status", str(status), str(found), detail)
    return output, errors.splitlines()
