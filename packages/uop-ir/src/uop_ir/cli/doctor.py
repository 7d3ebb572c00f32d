"""Check this installation by running one kernel, and say how to mend what is wrong.

Paste the output into a bug report. The exit status is 1 if anything is wrong.

example:
    uop doctor
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib import metadata

# Nothing here imports NumPy before a check does, since NumPy may be what is broken.
import uop_ir
from uop_ir.cli import PACKAGES
from uop_ir.errors import CompilerError, SettingError, UopError

_REINSTALL = "run `pip install .` in the clone, or install the course's wheels again"
_SIZE = 2**20  # enough work for vectors and threads
_SECRET = re.compile(r"(?<=://)[^/\s]*@|\?\S*")  # a URL's password, or its query


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    problems: dict[str, None] = {}
    for name, check in _CHECKS.items():
        lines = []
        try:
            for line in check():
                lines.append(line)  # what came before a failure is kept
        except Exception as error:
            problems[_advice(error)] = None
            lines.append("FAILED")
        print(f"{name:<10}", f"\n{'':11}".join(lines), flush=True)
    print("\nTo mend:" if problems else "\nAll is well.")
    for problem in problems:
        print("-", problem.replace("\n", "\n  "))
    return int(bool(problems))


def _advice(error: Exception) -> str:
    if isinstance(error, CompilerError):
        return f"{error}{_compiler_advice()}"
    if isinstance(error, UopError):
        return str(error)
    cure = _REINSTALL if isinstance(error, ImportError) else "please report this"
    return f"{type(error).__name__}: {error}; {cure}"


def _compiler_advice() -> str:
    try:
        uop_ir.c_compiler()
    except UopError:
        return ""  # none was found, and that error says what to do
    if os.environ.get("CC", "").strip():
        return "\nCC chooses the compiler; unset it, and uop looks for one that works"
    return (
        "\nA compiler needs the C library's headers and a linker: on Debian, build-essential."
        "\nOr name another in CC. For zig, run `pip install ziglang` and set "
        f'CC="{shlex.quote(sys.executable)} -m ziglang cc"'
    )


def _system() -> Iterator[str]:
    yield f"{platform.system()} {platform.release()} on {platform.machine()}"
    yield f"Python {platform.python_version()} at {sys.executable}"


def _packages() -> Iterator[str]:
    commits = set()
    for name in PACKAGES:
        module = importlib.util.find_spec(name.replace("-", "_"))
        if not (module and module.origin):
            yield f"{name} is not installed"
            continue
        version = next((x.version for x in metadata.distributions(name=name)), "(no version)")
        folder = os.path.dirname(module.origin)
        yield f"{name} {version} in {folder}"
        # An editable package runs today's code, whatever version it was installed as.
        if os.path.dirname(folder).endswith("-packages"):
            commits.add(version.removesuffix(".dirty"))
    yield ", ".join(f"{x} {importlib.import_module(x).__version__}" for x in ("numpy", "ml_dtypes"))
    if len(commits) > 1:
        raise UopError(
            f"the packages have different versions; {_REINSTALL}. "
            'uop-onnx is upgraded by `pip install ".[onnx]"`'
        )


def _settings() -> Iterator[str]:
    names = sorted(x for x in os.environ if x.startswith("UOP_") or x in ("CC", "OPT", "DEBUG"))
    yield from [f"{x}={_SECRET.sub('', os.environ[x])}" for x in names] or ["none are set"]
    uop_ir.settings()


def _stages() -> Iterator[str]:
    from uop_ir.swap.config import KINDS
    from uop_ir.swap.registry import is_swapped

    swapped = [f"the {kind} is {uop_ir.stage_name(kind)}" for kind in KINDS if is_swapped(kind)]
    yield from swapped or ["none is swapped"]
    for kind in KINDS:
        uop_ir.stage(kind)


def _compiler() -> Iterator[str]:
    cc = uop_ir.c_compiler()
    yield shlex.join(cc.command)
    command, env = [*cc.command, "--version"], cc.environment()
    try:
        said = subprocess.run(command, env=env, input=b"", capture_output=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UopError(f"the C compiler cannot run: {error}; set CC to one that can") from None
    yield from said.stdout.decode(errors="replace").splitlines()[:1]


def _target() -> Iterator[str]:
    target = uop_ir.make_plan(_graph(0))[1].target
    vectors = f"{target.registers} vector registers of {target.vector_bytes} bytes"
    yield vectors if target.vector_bytes else "scalars"


def _threads() -> Iterator[str]:
    cores = f"this process may use {uop_ir.usable_cores()} of {os.cpu_count()} cores"
    yield f"{uop_ir.settings().threads}; {cores}"


def _cache() -> Iterator[str]:
    cache = uop_ir.DiskCache.current()
    size = sum(status.st_size for _, status in cache.entries())
    yield f"{cache.folder}, {size / 2**20:.1f} of {cache.limit >> 20} MB"
    try:
        with cache.workspace() as folder:
            (folder / "probe").write_bytes(b"probe")
    except OSError as error:
        raise SettingError(
            f"the cache cannot be written ({error.strerror or error}), so each process compiles "
            "everything again; set UOP_CACHE to a folder of your own"
        ) from None


def _graph(offset: int) -> uop_ir.Graph:
    x = uop_ir.UOp.param(0, uop_ir.dtypes.f32, (_SIZE,))
    return uop_ir.Graph.of([x], [x * 2 + offset])


def _kernel() -> Iterator[str]:
    import numpy as np

    # With a new constant each time, the cache cannot hide a compiler that no longer works.
    started, offset = time.perf_counter(), time.time_ns() % 2**20
    data = np.arange(_SIZE, dtype=np.float32)
    result = np.zeros_like(data)
    uop_ir.compile(_graph(offset)).run([data, result])
    if not np.array_equal(result, data * 2 + offset):
        raise UopError(
            "the kernel gave wrong numbers. If a stage is swapped, run `uop check` on it; "
            "if none is, try another compiler with CC, and please report this"
        )
    yield f"compiled, ran and was right, in {time.perf_counter() - started:.2f} s"


_CHECKS: dict[str, Callable[[], Iterator[str]]] = {
    "system": _system,
    "packages": _packages,
    "settings": _settings,
    "stages": _stages,
    "compiler": _compiler,
    "target": _target,
    "threads": _threads,
    "cache": _cache,
    "kernel": _kernel,
}
