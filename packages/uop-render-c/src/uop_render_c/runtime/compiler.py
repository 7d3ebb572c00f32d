"""Our flags for the C compiler, and running it."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import os
import re
import shlex
import signal
import sys
import time
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from uop_ir import CCompiler, CompilerError, c_compiler
from uop_render_c import cpu

if TYPE_CHECKING:
    import subprocess

# The source spells out each fused multiply-add, so the compiler may add none, in either numerics.
# It is unrolled already: clang's own unrolling triples the compile time, and spills registers.
# There is no -fno-trapping-math: with it, GCC 12.2 makes (float)(int)-0.5f a negative zero.
FLAGS = (
    *("-O2", "-fPIC", "-pipe", "-fno-unroll-loops"),
    *("-ffp-contract=off", "-fno-math-errno"),
)
# These passes take a fifth of GCC's time, and gain nothing on our loops.
GCC_FLAGS = (
    *("-fno-tree-vrp", "-fno-tree-pre", "-fno-code-hoisting"),
    *("-fno-tree-bit-ccp", "-fno-thread-jumps", "-fno-ipa-icf"),
    # This one ties a tile's totals to other values, so an unrolled tile spills and loses a third.
    "-fno-tree-coalesce-vars",
)
AVX512_FLAGS = ("-mprefer-vector-width=512",)
# Tuned for Zen, GCC keeps a tile's row pointers in spare vector registers, and its operands on the
# stack. That costs a convolution a fifth of its speed. This tuning suits all AVX-512 processors.
GCC_AVX512_FLAGS = ("-mtune=skylake-avx512",)
# For kernels that are scheduled already. -Og is GCC's short list of passes, to which these add
# back some cheap ones that work on instructions.
GCC_FEW_PASSES = (
    *("-Og", "-fif-conversion", "-fcaller-saves", "-fpeephole2", "-falign-loops"),
    *("-w", "-ftrack-macro-expansion=0"),  # nobody reads its warnings
    "-fno-asynchronous-unwind-tables",  # and no exception passes through a kernel
)
LIBRARIES = ("-pthread", "-lm")
NO_LIBRARIES = ("-nostdlib", "-fno-use-linker-plugin")

MOST_JOBS = 8
POLL_SECONDS = 0.002

INPUT = "/dev/stdin"
# The pipes at which compilers wait. A forked child that kept one open would stall its compiler.
_AWAITED: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: [pipe.close() for pipe in _AWAITED])


@dataclass(frozen=True)
class Compiler:
    """A command, with our flags for it. `identity` changes when the program behind it does.

    `few_passes` are further flags for kernels that are scheduled already, and `no_libraries` are
    the linker's flags for code that calls only what every process has. One that `starts_early` can
    be started before its source is written: see `Jobs.start_early`.
    """

    program: CCompiler
    flags: tuple[str, ...]
    few_passes: tuple[str, ...]
    no_libraries: tuple[str, ...]
    identity: str
    starts_early: bool = False

    @property
    def command(self) -> tuple[str, ...]:
        return self.program.command

    @property
    def name(self) -> str:
        return shlex.join(self.command)


class Jobs:
    """Runs of the compiler in `folder`, as many at once as there are cores. Close it after use."""

    def __init__(self, compiler: Compiler, folder: Path) -> None:
        self.compiler, self.folder = compiler, folder
        self._queue: deque[Sequence[str]] = deque()
        self._running: dict[subprocess.Popen[bytes], Path] = {}  # each with the file of its output
        self._numbers = itertools.count()
        self._early: dict[subprocess.Popen[bytes], Path] = {}  # one at most

    def start(self, arguments: Sequence[str]) -> None:
        """Run the compiler with these arguments, as soon as a core is free."""
        _end(self._early)  # it was started in vain
        self._queue.append(arguments)
        self.advance()

    def start_early(self, arguments: Sequence[str]) -> None:
        """Start a run that sets itself up, and then waits to read `INPUT`, which `resume` gives.

        If this process is killed meanwhile, the input ends, and so the run does too.
        """
        process, log = self._spawn(arguments, has_input=True)
        self._early[process] = log
        _AWAITED.add(process.stdin)

    @property
    def is_paused(self) -> bool:
        """Whether a run waits for `resume`."""
        return bool(self._early)

    def resume(self, text: str) -> None:
        self._running |= self._early
        process, _ = self._early.popitem()
        pipe: Any = process.stdin
        with contextlib.suppress(BrokenPipeError), io.BufferedWriter(pipe) as stream:
            if process.poll() is None:  # if it has failed already, `advance` will report that
                stream.write(text.encode())

    def advance(self) -> None:
        """Check the runs that have ended, and start others in their place."""
        for process in [process for process in self._running if process.poll() is not None]:
            log = self._running.pop(process)
            if process.returncode:
                raise self._failure(process.returncode, log.read_text(errors="replace"))
        while self._queue and len(self._running) < min(cpu.cores(), MOST_JOBS):
            process, log = self._spawn(self._queue.popleft())
            self._running[process] = log

    def wait(self) -> None:
        while self._running:
            if self._queue:  # any of them may be the first to free a core
                time.sleep(POLL_SECONDS)
            else:
                next(iter(self._running)).wait()
            self.advance()

    def close(self) -> None:
        """End whatever still runs, after an error or Ctrl-C."""
        _end(self._early)
        _end(self._running)

    def _spawn(
        self, arguments: Sequence[str], has_input: bool = False
    ) -> tuple[subprocess.Popen[bytes], Path]:
        import subprocess  # slow to import, and a warm cache never needs it

        # zig would keep our objects for ever, so that part of its cache goes with the folder.
        scratch = dict.fromkeys(("TMPDIR", "ZIG_LOCAL_CACHE_DIR"), str(self.folder))
        log = self.folder / f"{next(self._numbers)}.log"
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    [*self.compiler.command, *self.compiler.flags, *arguments],
                    cwd=self.folder,
                    env=self.compiler.program.environment() | scratch,
                    stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
                    bufsize=0,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    process_group=0,  # a compiler has children, which `close` must reach too
                )
            except OSError as error:
                name = self.compiler.name
                raise CompilerError(
                    f"the C compiler `{name}` cannot run: {error.strerror}"
                ) from None
        return process, log

    def _failure(self, status: int, output: str) -> CompilerError:
        errors = [line for line in output.splitlines() if "error" in line.lower()]
        said = "\n".join(line[:200] for line in (errors or output.splitlines())[:5])
        message = f"the C compiler `{self.compiler.name}` failed with status {status}"
        return CompilerError(f"{message}:\n{said}" if said else message)


def _end(processes: dict[subprocess.Popen[bytes], Path]) -> None:
    for process in processes:
        if process.returncode is None:  # otherwise its number may be another's by now
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
    for process in list(processes):
        with process:  # which closes its input, and waits for it
            del processes[process]


def find_compiler() -> Compiler:
    return _find(c_compiler())


@functools.lru_cache(maxsize=8)
def _find(program: CCompiler) -> Compiler:
    command = program.command
    stamps = [
        (os.path.realpath(p), (s := os.stat(p)).st_size, s.st_mtime_ns) for p in program.files
    ]
    is_gcc = _is_gcc(command[0])
    flags: tuple[str, ...] = FLAGS + GCC_FLAGS * is_gcc
    is_chosen = any(word.startswith(("-march=", "-mcpu=")) for word in command)
    if cpu.is_x86() and not is_chosen:
        flags += ("-march=native",)
        if cpu.vector_unit()[0] == 64:
            is_tuned = any(word.startswith("-mtune=") for word in command)
            flags += AVX512_FLAGS + GCC_AVX512_FLAGS * (is_gcc and not is_tuned)
    elif "asimddp" in cpu.description() and not is_chosen:
        flags += ("-march=armv8.2-a+dotprod",)
    # Reading the C library takes the linker two thirds of its time. A user's flags may need it.
    is_plain = is_gcc and sys.platform == "linux" and len(command) == 1
    options = (flags, GCC_FEW_PASSES * is_gcc, NO_LIBRARIES if is_plain else LIBRARIES)
    identity = repr((command, options, stamps, cpu.description()))
    return Compiler(program, *options, identity, starts_early=is_plain)


def _is_gcc(program: str) -> bool:
    """Judged without starting it. A script may run any compiler, and macOS's gcc is clang."""
    file = Path(program).resolve()
    if not re.fullmatch(r"(.+-)?gcc(-[\d.]+)?", file.name) or not os.access(file, os.R_OK):
        return False
    with file.open("rb") as stream:
        return stream.read(4) == b"\x7fELF"
