"""Timing schedules, and the steps by which a schedule gets its speed.

A schedule is cut down to a step by taking off what the later steps add. The scheduler lab times a
student's schedule against ours cut down in this way, and `uop ladder` times the student's own.

The clock is processor time on one thread, so other work on the machine hardly moves it. What
threads would gain is worked out from the plan, and so needs neither idle cores nor many.
"""

from __future__ import annotations

import importlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from uop_ir import AxisKind, Context, Op, Plan
from uop_ir.work import count_flops

STEPS = ("textbook", "reorder", "vectorise", "tile", "block", "thread")
CORES = 4  # the lab's schedules are made for this many, on any machine

clock = time.process_time

Scheduler = Callable[[Any, Context], Any]


def cut_down(scheduler: Scheduler, step: str) -> Scheduler:
    """`scheduler` with only what the steps up to `step` allow, for each contraction."""
    records = importlib.import_module("uop_kernelize")  # which need not be installed with uop-ir

    def schedule(work: Any, context: Context) -> Any:
        full = scheduler(work, context)
        is_loops, is_tiles = isinstance(full, records.Loops), isinstance(full, records.Tiles)
        if step == "thread" or not work.columns or not (is_loops or is_tiles):
            return full
        if step == "textbook":
            return records.Loops((*work.axes, *work.fold_axes))
        if is_loops:
            return records.Loops(full.order) if step == "reorder" else replace(full, tasks=1)
        order = (*(axis for axis in work.axes if axis != full.lane), *work.fold_axes, full.lane)
        fitting = min(full.lanes, 1 << work.sizes[full.lane].bit_length() - 1)
        return {
            "reorder": records.Loops(order),
            "vectorise": records.Loops(order, full.lane, fitting),
            "tile": records.Tiles(full.lane, full.lanes, full.rows, full.vectors),
            "block": replace(full, tasks=1),
        }[step]

    return schedule


def best_times(
    runs: Sequence[Callable[[], object]], rounds: int, timer: Callable[[], float] | None = None
) -> list[float]:
    """Each run's least time. They take turns, so a slow spell of the machine hits them alike."""
    now, best = timer or clock, [math.inf] * len(runs)
    for _ in range(rounds):
        for k, run in enumerate(runs):
            start = now()
            run()
            best[k] = min(best[k], max(now() - start, 1e-9))
    return best


def busiest_share(plan: Plan) -> float:
    """The part of a plan's arithmetic that falls to the busiest of `CORES` threads."""
    total = busiest = 0.0
    for statement in (statement for kernel in plan.kernels for statement in kernel.body):
        loop, flops = statement.src[-1], count_flops([statement]) or 0
        threaded = statement.op is Op.END and loop.arg.kind is AxisKind.THREAD
        tasks = max(loop.src[0].arg, 1) if threaded else 1
        total, busiest = total + flops, busiest + flops * math.ceil(tasks / CORES) / tasks
    return busiest / total if total else 1.0
