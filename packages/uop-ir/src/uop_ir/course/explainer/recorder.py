"""Noting which programs run, and timing their kernels.

A program is timed just before its first run, on copies of the buffers that it writes. So the run
itself is the usual one, and a program that runs only once is still timed warm.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import linecache
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter as clock
from typing import Any

from numpy.typing import NDArray

from uop_ir.driver.compiled import Compiled
from uop_ir.driver.profiling import aligned_copy
from uop_ir.errors import FaultError, UopError
from uop_ir.node import UOp
from uop_ir.swap.config import KINDS, Given
from uop_ir.swap.registry import load_stage

LEAST_TRIALS, MOST_TRIALS, TRIAL_SECONDS = 3, 30, 0.5
SHORTEST = 2e-8  # seconds, for a kernel that is lost in the noise of its call
_OUR_PACKAGES = ("uop_ir", "uop_tensor", "contextlib")


@dataclass
class Recording:
    """A program that ran, and the line that first ran it. A fault leaves it without `seconds`.

    `stages` made it. They are held as objects, since a script's own lose their names when it ends.
    """

    compiled: Compiled
    stages: dict[str, Any]
    place: str
    line: str
    runs: int = 0
    seconds: Sequence[float] = ()
    call_seconds: float = 0.0
    fault: str = ""


class Recorder:
    """An observer of runs. `names` are what to call some nodes."""

    def __init__(self) -> None:
        self.steps: dict[Compiled, Recording] = {}
        self.names: Mapping[UOp, str] = {}
        self._lock = threading.RLock()

    def __call__(self, compiled: Compiled, buffers: Sequence[NDArray[Any]]) -> None:
        with self._lock:
            if (step := self.steps.get(compiled)) is None:
                step = Recording(compiled, _stages_of(compiled), *_users_line())
            if not step.seconds:
                try:
                    step.seconds, step.call_seconds = time_kernels(compiled, buffers)
                except FaultError as fault:  # the run itself is about to raise it
                    step.fault = str(fault)
            step.runs += 1
            self.steps[compiled] = step


def time_kernels(compiled: Compiled, buffers: Sequence[NDArray[Any]]) -> tuple[list[float], float]:
    """Each kernel's time within a whole run, and the cost of a call. `buffers` stay as they are.

    A kernel can only be timed by a call of its own, which may cost more than the kernel does. So a
    call that runs nothing is timed too, and taken off. What is left says how the kernels share the
    time of one call that runs them all.
    """
    kernels = compiled.plan.kernels
    written = {kernel.args[k] for kernel in kernels for k in kernel.written}
    copies = [aligned_copy(array) if k in written else array for k, array in enumerate(buffers)]
    arrays, count = [*copies, *compiled.constants], len(kernels)

    def timed(ranges: Sequence[tuple[int, int]]) -> list[float]:
        for copy, original in zip(copies, buffers, strict=True):
            if copy is not original:
                copy[...] = original
        marks = [clock()]
        for start, stop in ranges:
            if (code := compiled.program.run(arrays, start, stop)) != -1:
                raise compiled._fault(code)
            marks.append(clock())
        return [end - start for start, end in itertools.pairwise(marks)]

    nothing = count, count
    trials: list[list[float]] = []
    deadline = clock() + TRIAL_SECONDS
    while len(trials) < (MOST_TRIALS if clock() < deadline else LEAST_TRIALS):
        *_, call, whole = timed([nothing, nothing, nothing, (0, count)])  # the first calls are cold
        trials.append([call, whole, *timed([nothing, *((k, k + 1) for k in range(count))])[1:]])
    call, whole, *alone = map(min, zip(*trials, strict=True))
    net = [max(seconds - call, SHORTEST) for seconds in alone]
    return [max(whole - call, SHORTEST) * seconds / sum(net) for seconds in net], call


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
