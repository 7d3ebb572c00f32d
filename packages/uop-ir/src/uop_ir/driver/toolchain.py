"""Which C compiler to run. The runtime, the grader and a student's runtime all ask here."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import shlex
import shutil
import sys
from dataclasses import dataclass

from uop_ir.driver.disk_cache import DiskCache
from uop_ir.errors import CompilerError
from uop_ir.swap.system import require_posix

_ZIG = (sys.executable, "-m", "ziglang", "cc")
_ANSWER_SECONDS = 30


@dataclass(frozen=True)
class CCompiler:
    """Run it as `subprocess.run([*cc.command, ...], env=cc.environment())`.

    `files` are the programs behind the command, which an upgrade would replace.
    """

    command: tuple[str, ...]
    files: tuple[str, ...]

    @property
    def is_zig(self) -> bool:
        return any(os.path.basename(word) in ("zig", "ziglang") for word in self.command)

    def environment(self) -> dict[str, str]:
        """This process's variables, and for zig a place in our cache, unless it was given one."""
        variables = dict(os.environ)
        if self.is_zig and "ZIG_GLOBAL_CACHE_DIR" not in variables:
            with contextlib.suppress(OSError):  # then zig uses its usual place
                folder = DiskCache.current().tool_folder("zig")
                variables["ZIG_GLOBAL_CACHE_DIR"] = str(folder)
                if not any(folder.iterdir()):
                    (folder / "tmp").mkdir()  # so that only one process says this
                    note = "uop: zig first builds libraries of its own, which takes some seconds"
                    print(note, file=sys.stderr)
        return variables


def c_compiler() -> CCompiler:
    """`$CC`, or else the first that works of cc, gcc, clang and the ziglang package."""
    require_posix("compiling C")
    return _find(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.lru_cache(maxsize=8)
def _find(setting: str, path: str | None) -> CCompiler:
    if setting:
        return _named(setting, path)
    stubs = []
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name, path=path):
            if _works(program := os.path.abspath(program)):
                return CCompiler((program,), (program,))
            stubs.append(program)
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return CCompiler(_ZIG, (zig.origin,))
    broken = f"; {stubs[0]} is there, but does not work" if stubs else ""
    how = "with your system's package manager"
    how = "with `xcode-select --install`" if sys.platform == "darwin" else how
    raise CompilerError(
        f"no C compiler found (tried $CC, cc, gcc and clang{broken}). "
        f"Install gcc or clang {how}, or run `pip install ziglang`"
    )


def _named(setting: str, path: str | None) -> CCompiler:
    try:
        words = [setting] if os.path.isfile(setting) else shlex.split(setting)
    except ValueError as error:
        raise CompilerError(f"CC={setting} is not a command: {error}") from None
    if not (program := shutil.which(words[0], path=path)):
        raise CompilerError(f"CC={setting}: no such program; name a C compiler, or unset CC")
    command = (os.path.abspath(program), *words[1:])
    # Every word that names a program counts, as in `ccache gcc`.
    return CCompiler(command, tuple(filter(None, (shutil.which(x, path=path) for x in command))))


def _works(program: str) -> bool:
    """Every Mac has a /usr/bin/cc, which without the developer tools only asks for them.

    A Linux binary is taken on trust, so that a process with a warm cache starts nothing.
    """
    with contextlib.suppress(OSError), open(program, "rb") as file:
        if file.read(4) == b"\x7fELF":
            return True
    # Apple's stub opens a window each time that it runs, and `xcode-select` does not.
    is_apples = sys.platform == "darwin" and os.path.dirname(program) == "/usr/bin"
    if is_apples and not _succeeds("/usr/bin/xcode-select", "--print-path"):
        return False
    return _succeeds(program, "--version")


def _succeeds(*command: str) -> bool:
    from subprocess import DEVNULL, TimeoutExpired, call  # slow to import

    with contextlib.suppress(OSError, TimeoutExpired):
        return not call(
            command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL, timeout=_ANSWER_SECONDS
        )
    return False
