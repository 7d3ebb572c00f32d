"""The `uop` command: a shell that finds a verb, and turns a user's mistake into one message.

A verb is a module, registered in the entry-point group `uop.commands`. Its docstring is its help,
`add_arguments(parser)` declares its flags, and `run(args)` returns the exit status. Only the
chosen verb is imported. Given an `.onnx` file, the verb comes from `uop.commands.onnx` instead.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

from uop_ir.errors import UopError

__all__ = ["main"]

PACKAGES = ("uop-ir", "uop-kernelize", "uop-render-c", "uop-tensor", "uop-data", "uop-onnx")
_INTERRUPTED = 130  # the shell's status for Ctrl-C
_OURS = {
    **{v: f"uop_ir.cli.{v}" for v in ("run", "simplify", "render", "kernelize", "bench", "stages")},
    "doctor": "uop_ir.cli.doctor",
    **{v: f"uop_ir.course.verbs.{v}" for v in ("explain", "lab", "check", "ladder", "grade")},
}
# The first such file says what a command is about. A later one may be a script's own argument.
_SUBJECTS = (".onnx", ".uir", ".py", ".safetensors")
_HELP = """\
usage: uop [--version] COMMAND [ARGUMENTS]

An ML compiler: from graphs to kernels to C.

commands:
{}

`uop COMMAND --help` tells more, and `uop run MODEL.onnx --help` is about ONNX. For example:

    echo '%t = assert 1 1' | uop run -\
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default this process's, and return its exit status."""
    try:
        with _repeating_lost_interrupts():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except SystemExit as stop:  # argparse has printed the help, or what is wrong with the flags
        if isinstance(stop.code, str):
            return _refuse(stop.code)
        return stop.code or 0
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as in `uop render big.uir | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UopError as error:
        return _refuse(str(error))
    except OSError as error:
        named = error.filename and error.strerror
        return _refuse(f"{error.filename}: {error.strerror}" if named else str(error))
    except MemoryError as error:
        return _refuse(f"out of memory: {error}" if str(error) else "out of memory")


def _dispatch(argv: list[str]) -> int:
    if not argv:
        print(_overview(), file=sys.stderr)
        return 2
    name, *rest = argv
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_overview())
        return 0
    if name == "--version":
        print(_versions())
        return 0
    subject = next((word for word in map(str.lower, rest) if word.endswith(_SUBJECTS)), "")
    is_onnx = subject.endswith(".onnx")
    verb = _load(name, is_onnx)
    parser = argparse.ArgumentParser(
        prog=f"uop {name}",
        description=verb.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    verb.add_arguments(parser)
    parse = parser.parse_intermixed_args if is_onnx else parser.parse_args  # inputs follow flags
    return int(verb.run(parse(rest)))


def _registered(group: str) -> dict[str, str]:
    from importlib.metadata import entry_points  # slow, and our own verbs do without it

    return dict(sorted((entry.name, entry.module) for entry in entry_points(group=group)))


def _verbs() -> dict[str, str]:
    return _OURS | _registered("uop.commands") | _OURS


def _onnx_verbs(name: str) -> dict[str, str]:
    verbs = _registered("uop.commands.onnx")
    if not verbs:
        raise UopError('an .onnx file needs uop-onnx; from a clone, pip install ".[onnx]"')
    if name not in verbs:
        raise UopError(f"`uop {name}` takes no .onnx file; try one of {', '.join(verbs)}")
    return verbs


def _load(name: str, is_onnx: bool = False) -> ModuleType:
    verbs = _onnx_verbs(name) if is_onnx else _OURS if name in _OURS else _verbs()
    if name not in verbs:
        from difflib import get_close_matches

        close = ["run " + name] if name.endswith(".uir") else get_close_matches(name, verbs, 1)
        hint = f"did you mean `uop {close[0]}`?" if close else f"try one of {', '.join(verbs)}"
        raise UopError(f"no command `{name}`; {hint}")
    try:
        with _exiting_on_interrupt():
            return importlib.import_module(verbs[name])
    except ImportError as error:
        raise UopError(f"the command `{name}` cannot be loaded: {error}") from error


@contextmanager
def _exiting_on_interrupt() -> Iterator[None]:
    """Inside, Ctrl-C ends the process at once. An import has nothing to save, and may swallow a
    KeyboardInterrupt or turn it into another error, as numpy's does."""
    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not usual or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def _repeating_lost_interrupts() -> Iterator[None]:
    """Python prints and drops a Ctrl-C that lands in a finalizer, and a compile runs one for every
    node. Inside, it is sent again a moment later, when the finalizer has returned."""
    usual = sys.unraisablehook

    def hook(lost: sys.UnraisableHookArgs) -> None:
        if lost.exc_type is KeyboardInterrupt:
            threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGINT)).start()
        else:
            usual(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _overview() -> str:
    lines = []
    for name in _verbs():
        try:
            summary = (_load(name).__doc__ or "").strip().partition("\n")[0]
        except UopError as error:
            summary = f"({error})"
        lines.append(f"  {name:<10} {summary}")
    return _HELP.format("\n".join(lines))


def _versions() -> str:
    from importlib.metadata import PackageNotFoundError, version

    lines = []
    for package in PACKAGES:
        try:
            lines.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    return "\n".join(lines) or "uop-ir (from a source tree)"


def _refuse(message: str) -> int:
    print(f"uop: {message}", file=sys.stderr)
    return 2
