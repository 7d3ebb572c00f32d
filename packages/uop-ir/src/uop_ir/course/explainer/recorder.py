"""Noting which programs run, and timing their kernels.

A program is timed just before its first run, on copies of the buffers that it writes. So the run
itself is the usual one, and a program that runs only once is still timed warm.
"""

from __future__ import annotations

import contextlib
import inspect
import linecache
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.driver.compiled import Compiled
from uop_ir.errors import FaultError, UopError
from uop_ir.node import UOp
from uop_ir.swap.config import KINDS, Given
from uop_ir.swap.registry import load_stage

LEAST_TRIALS, MOST_TRIALS, TRIAL_SECONDS = 3, 30, 0.5
_OUR_PACKAGES = ("uop_ir", "uop_tensor", "contextlib")


@dataclass
class Step:
    """A program that ran, and the line that first ran it. A fault leaves it without `seconds`.

    `stages` made it. They are held as objects, since a script's own lose their names when it ends.
    """

    compiled: Compiled
    stages: dict[str, Any]
    place: str
    line: str
    runs: int = 0
    seconds: Sequence[float] = ()
    fault: str = ""


class Recorder:
    """An observer of runs. `names` are what to call some nodes."""

    def __init__(self) -> None:
        self.steps: dict[Compiled, Step] = {}
        self.names: Mapping[UOp, str] = {}
        self._lock = threading.RLock()

    def __call__(self, compiled: Compiled, buffers: Sequence[NDArray[Any]]) -> None:
        with self._lock:
            if (step := self.steps.get(compiled)) is None:
                step = Step(compiled, _stages_of(compiled), *_users_line())
            if not step.seconds:
                try:
                    step.seconds = time_kernels(compiled, buffers)
                except FaultError as fault:  # the run itself is about to raise it
                    step.fault = str(fault)
            step.runs += 1
            self.steps[compiled] = step


def time_kernels(compiled: Compiled, buffers: Sequence[NDArray[Any]]) -> list[float]:
    """Each kernel's best time in a few trials, which leave `buffers` as they are."""
    written = {kernel.args[k] for kernel in compiled.plan.kernels for k in kernel.written}
    arrays = [aligned_copy(array) if k in written else array for k, array in enumerate(buffers)]
    trials: list[list[float]] = []
    deadline = time.perf_counter() + TRIAL_SECONDS
    while len(trials) < (MOST_TRIALS if time.perf_counter() < deadline else LEAST_TRIALS):
        for array, original in zip(arrays, buffers, strict=True):
            if array is not original:
                array[...] = original
        trials.append([timing.seconds for timing in compiled.profile(arrays)])
    return [min(times) for times in zip(*trials, strict=True)]


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line, as a tensor's memory does."""
    array = np.asarray(array)
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _stages_of(compiled: Compiled) -> dict[str, Any]:
    stages = {kind: getattr(compiled._settings, kind, "default") for kind in KINDS}
    for kind, choice in stages.items():
        if choice != "default":
            with contextlib.suppress(UopError):  # one that was never needed may not load
                stages[kind] = load_stage(kind, choice)
    return {kind: x.stage if isinstance(x, Given) else x for kind, x in stages.items()}


def _users_line() -> tuple[str, str]:
    """The innermost line on the stack that is not ours: its place, and its text."""
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in _OUR_PACKAGES:
        frame = frame.f_back
    if frame is None:
        return "", ""
    file, number = frame.f_code.co_filename, frame.f_lineno
    return f"{os.path.basename(file)}:{number}", linecache.getline(file, number).strip()
