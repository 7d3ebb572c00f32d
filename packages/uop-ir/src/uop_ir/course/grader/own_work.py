"""`--own-work`: noticing that a student's stage calls ours.

Reading the student's source would miss `importlib`, `options(...)` and a hundred other ways in. So
we watch what runs. While the student's code is in control, Python reports each function that
starts, and one from the files of our stage is written down. Threads that the student starts are
watched in the same way, and so are Python processes, by a `sitecustomize` module on their path.
Python's audit events show two ways around that: reading our source, and a Python without the path.

The rest of uop is the student's to use: a simplifier may call the interpreter, say.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

# The files that do the work of each of our stages, as the start of their paths.
OUR_FILES = {
    "autodiff": ("uop_ir/autodiff/",),
    # Its __init__.py only passes a call on, to these or to the student's own expander.
    "expander": tuple(
        f"uop_ir/expander/{name}.py" for name in ("sugar", "single", "double", "angles", "pairs")
    ),
    "simplifier": ("uop_ir/simplifier/",),
    "scheduler": ("uop_kernelize/cpu/choose/",),  # `Work` and the records are for all to use
    "kernelizer": ("uop_kernelize/",),
    "renderer": ("uop_render_c/codegen/",),
    "runtime": ("uop_render_c/runtime/",),
}
_EVIDENCE = "evidence"
# `python -m ziglang` is only a C compiler.
_RUNS_PYTHON = re.compile(r"(?:^|[\s/])(?:python[\d.]*|uop)\s(?!-m ziglang)")
_IGNORES_THE_PATH = re.compile(r"python[\d.]*(?: -\w+)* -[a-zB]*[IES]\b|\bPYTHONPATH=")
# The functions by which Python itself reads a file, for an import, a traceback or a warning.
_READS_SOURCE = ("get_code", "get_source", "line", "_set_lines", "_formatwarnmsg_impl")


def prepare(kind: str, folder: str) -> None:
    """Make `folder` such that a Python with it on its path is watched from the start."""
    start = f"from {__name__} import Watcher\nWatcher({kind!r}, {folder!a}).start()\n"
    Path(folder, "sitecustomize.py").write_text(start, encoding="ascii")


def evidence(folder: str) -> str | None:
    """What a watcher wrote down, if anything: a line about the call, and then the stack."""
    file = Path(folder, _EVIDENCE)
    return file.read_text("utf-8") if file.exists() else None


class Watcher:
    """Writes the first call of our stage to a file in `folder`, where no `except` can hide it."""

    def __init__(self, kind: str, folder: str) -> None:
        self._kind, self._file, self._has_seen = kind, Path(folder, _EVIDENCE), False
        parts = [f"/{part}" for part in OUR_FILES[kind]]
        self._is_ours = functools.cache(lambda file: any(part in file for part in parts))

    def start(self) -> None:
        """Watch this whole process, which the student's code has started."""
        self.pass_on()
        sys.settrace(self._trace)

    def pass_on(self) -> None:
        """Watch the threads and the Python processes that start from now on."""
        threading.settrace(self._trace)
        sys.addaudithook(self._audit)
        os.environ["PYTHONPATH"] = f"{self._file.parent}{os.pathsep}{os.environ['PYTHONPATH']}"

    def call(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """Run some of the student's code under watch."""
        before, trace = sys.gettrace(), self._trace
        sys.settrace(trace)
        try:
            result = function(*arguments, **named)
            if sys.gettrace() != trace:
                self._write("it turns off Python's tracing, by which --own-work watches it\n")
            return result
        finally:
            sys.settrace(before)

    def _trace(self, frame: FrameType, event: str, argument: object) -> None:
        if self._has_seen or not self._is_ours(frame.f_code.co_filename):
            return
        if not any(self._is_innocent(caller) for caller, _ in traceback.walk_stack(frame)):
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            stack = traceback.extract_stack(frame)
            places = "".join(f'  File "{x.filename}", line {x.lineno} in {x.name}\n' for x in stack)
            self._write(f"it calls our {self._kind}, at {name}\n{places}")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("open", "subprocess.Popen", "os.system") or sys.gettrace() != self._trace:
            return
        if event == "open":
            self._check_reading(str(arguments[0]))
        elif event == "os.system":
            self._check_command(arguments, os.environ)
        else:
            _, words, _, variables = arguments
            self._check_command(words, os.environ if variables is None else variables)

    def _check_reading(self, file: str) -> None:
        if file.endswith(".py") and self._is_ours(file):
            callers = {x.f_code.co_name for x, _ in traceback.walk_stack(sys._getframe())}
            if callers.isdisjoint(_READS_SOURCE):
                self._write(f"it reads the source of our {self._kind}, in {Path(file).name}\n")

    def _check_command(self, words: Sequence[Any], variables: Mapping[str, str]) -> None:
        command = "".join(f"{os.fsdecode(word)} " for word in words)
        has_path = variables.get("PYTHONPATH", "").startswith(str(self._file.parent))
        if _RUNS_PYTHON.search(command) and (not has_path or _IGNORES_THE_PATH.search(command)):
            self._write("it starts a Python that --own-work cannot watch; keep its PYTHONPATH\n")

    def _is_innocent(self, frame: FrameType) -> bool:
        """To import our stage is not to use it. Nor is `expand`'s check of a result's type."""
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if name == "<module>":
            return self._is_ours(file)
        return name == "_type_of" and file.endswith("/uop_ir/expander/__init__.py")

    def _write(self, text: str) -> None:
        self._has_seen = True
        if not self._file.exists():
            self._file.write_text(text, encoding="utf-8", errors="replace")


class Watched:
    """Stands in for a stage, or for the program that a runtime returns, and watches each call."""

    def __init__(self, theirs: Any, watcher: Watcher, spec: str = "") -> None:
        self._theirs, self._watcher = theirs, watcher
        self.__module__, _, self.__qualname__ = spec.partition(":")  # how messages name a stage

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        result = self._watcher.call(self._theirs, *arguments, **named)
        is_program = self._watcher.call(hasattr, result, "run")
        return Watched(result, self._watcher) if is_program else result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = self._watcher.call(getattr, self._theirs, name)
        return Watched(found, self._watcher) if callable(found) else found
