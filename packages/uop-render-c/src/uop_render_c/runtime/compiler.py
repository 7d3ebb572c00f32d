"""Finding a C compiler, and running it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uop_ir import UopError
from uop_render_c import cpu

# The source spells out each fused multiply-add, so the compiler may add none, in either numerics.
# It is unrolled already: clang's own unrolling triples the compile time, and spills registers.
# There is no -fno-trapping-math: with it, GCC 12.2 makes (float)(int)-0.5f a negative zero.
FLAGS = (
    *("-O2", "-fPIC", "-pipe", "-fno-unroll-loops"),
    *("-ffp-contract=off", "-fno-math-errno"),
)
# These passes take a fifth of GCC's time, and gain nothing on loops that are scheduled already.
GCC_FLAGS = (
    *("-fno-tree-vrp", "-fno-tree-pre", "-fno-code-hoisting"),
    *("-fno-tree-bit-ccp", "-fno-thread-jumps", "-fno-ipa-icf"),
)

# Starting one more compiler, and linking its output, takes about as long as this much kernel text.
LEAST_BYTES_PER_JOB = 6_000
MOST_JOBS = 8


class CompilerError(UopError):
    """There is no C compiler, or it did not build a library."""


@dataclass(frozen=True)
class Compiler:
    """A command, with our flags for it. `identity` changes when the program behind it does."""

    command: tuple[str, ...]
    flags: tuple[str, ...]
    identity: str

    def build(self, pieces: Sequence[str], folder: Path) -> Path:
        """Make a library in `folder`. Each piece but the first needs only the first before it."""
        units = _units(pieces)
        for k, unit in enumerate(units):
            (folder / f"{k}.c").write_text(unit, encoding="utf-8")
        inputs = ["0.c"]
        if len(units) > 1:
            self._run([["-c", f"{k}.c", "-o", f"{k}.o"] for k in range(len(units))], folder)
            inputs = [f"{k}.o" for k in range(len(units))]
        self._run([["-shared", *inputs, "-o", "out.so", "-pthread", "-lm"]], folder)
        if not (folder / "out.so").is_file():
            raise CompilerError(
                f"`{shlex.join(self.command)}` wrote no library; is it a C compiler?"
            )
        return folder / "out.so"

    def _run(self, jobs: Sequence[Sequence[str]], folder: Path) -> None:
        """Run the compiler once for each list of arguments, all at once."""
        import subprocess  # slow to import, and a warm cache never needs it

        name, running = shlex.join(self.command), []
        try:
            for arguments in jobs:
                process = subprocess.Popen(
                    [*self.command, *self.flags, *arguments],
                    cwd=folder,
                    env={**os.environ, "TMPDIR": str(folder)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                )
                running.append(process)
            for process in running:
                output = process.communicate()[0].decode(errors="replace")
                if process.returncode:
                    lines = [line for line in output.splitlines() if "error" in line.lower()]
                    said = "\n".join(line[:200] for line in (lines or output.splitlines())[:5])
                    status = f"the C compiler `{name}` failed with status {process.returncode}"
                    raise CompilerError(f"{status}:\n{said}" if said else status)
        except OSError as error:
            raise CompilerError(f"the C compiler `{name}` cannot run: {error.strerror}") from None
        finally:
            for process in running:
                with process:
                    process.kill()


def find_compiler() -> Compiler:
    """`$CC`, or else cc, gcc, clang or the ziglang package. Finding one does not start it."""
    return _find(os.environ.get("CC", "").strip(), os.environ.get("PATH"))


@functools.lru_cache(maxsize=8)
def _find(setting: str, path: str | None) -> Compiler:
    if setting:
        try:
            words = [setting] if os.path.isfile(setting) else shlex.split(setting)
        except ValueError as error:
            raise CompilerError(f"CC={setting} is not a command: {error}") from None
        if not (program := shutil.which(words[0], path=path)):
            raise CompilerError(f"CC={setting}: no such program; name a C compiler, or unset CC")
        return _describe([os.path.abspath(program), *words[1:]], path)
    for name in ("cc", "gcc", "clang"):
        if program := shutil.which(name, path=path):
            return _describe([os.path.abspath(program)], path)
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        return _describe([sys.executable, "-m", "ziglang", "cc"], path, zig.origin)
    raise CompilerError(
        "no C compiler found (tried $CC, cc, gcc and clang). Install gcc or clang with your "
        "system's package manager, or run `pip install ziglang`"
    )


def _describe(command: list[str], path: str | None, *files: str) -> Compiler:
    # Every word that names a program counts, as in `ccache gcc`. An upgrade replaces the file.
    programs = [*filter(None, (shutil.which(word, path=path) for word in command)), *files]
    stamps = [(os.path.realpath(p), (s := os.stat(p)).st_size, s.st_mtime_ns) for p in programs]
    flags: tuple[str, ...] = FLAGS + GCC_FLAGS * _is_gcc(command[0])
    if cpu.is_x86() and not any(word.startswith("-march=") for word in command):
        flags += ("-march=native",) + ("-mprefer-vector-width=512",) * (cpu.vector_unit()[0] == 64)
    return Compiler(tuple(command), flags, repr((command, flags, stamps, cpu.description())))


def _is_gcc(program: str) -> bool:
    """Judged without starting it. A script may run any compiler, and macOS's gcc is clang."""
    file = Path(program).resolve()
    if not re.fullmatch(r"(.+-)?gcc(-[\d.]+)?", file.name) or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"


def _units(pieces: Sequence[str]) -> list[str]:
    """The pieces, dealt into files of about equal size: one for each core that is worth using."""
    head, *rest = pieces
    jobs = min(cpu.cores(), MOST_JOBS, len(rest), sum(map(len, rest)) // LEAST_BYTES_PER_JOB)
    if jobs < 2:
        return ["\n".join(pieces)]
    units = [head] * jobs
    for piece in sorted(rest, key=len, reverse=True):
        units[min(range(jobs), key=lambda k: len(units[k]))] += "\n" + piece
    return units
