"""Timing plans, and the steps by which a schedule gets its speed.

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
from functools import partial
from typing import Any

import uop_ir
from uop_ir import AxisKind, Context, Graph, Op, Plan, Program, UopError, options, toposort
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.trial import Trial
from uop_ir.driver.pipeline import render_plan
from uop_ir.swap.boundary import call_stage
from uop_ir.work import count_flops

STEPS = ("textbook", "reorder", "vectorise", "tile", "block", "thread")
CORES = 4  # the lab's schedules are made for this many, on any machine

# A schedule passes as soon as it is fast enough after a set of rounds, and fails after the last.
ROUNDS, SETS = 3, 4
# One that reaches less than this part of what is asked is not just unlucky, and is not run again.
HOPELESS = 0.4

clock = time.process_time

Scheduler = Callable[[Any, Context], Any]


def judge(plan: Plan, context: Context, trial: Trial) -> None:
    """Raise `Failure` unless `plan` is as fast as the trial asks."""
    step, least = trial.asks.get("step", STEPS[-1]), float(trial.asks["speed"])
    if step not in STEPS:
        raise UopError(f"the case asks for step={step}; the steps are {', '.join(STEPS)}")
    # A C compiler may vectorise a loop by itself, so time alone cannot show this step.
    loops = (u for k in plan.kernels for u in toposort(k.body) if u.op is Op.RANGE)
    has_vectors = any(loop.arg.kind is AxisKind.VECTOR for loop in loops)
    if step == "vectorise" and context.target.vector_bytes and not has_vectors:
        raise Failure("limit", "the values are right, but no loop is a vector loop")
    with options(scheduler="default"):
        ours = uop_ir.stage("scheduler")
    with options(scheduler=cut_down(ours, step)):
        plans = [plan, load(trial.graph, checks=False)[0]]

    shares = [busiest_share(p) if step == "thread" else 1.0 for p in plans]
    _race(plans, shares, context, trial, least)


def judge_kernelizer(plan: Plan, context: Context, trial: Trial) -> str:
    """How fast `plan` is beside our kernelizer's. It fails only if the trial names a least."""
    with options(kernelizer="default"):
        ours = uop_ir.make_plan(trial.graph, checks=False)[0]
    return _race([plan, ours], [1, 1], context, trial, float(trial.asks["speed"] or 0))


def _race(
    plans: Sequence[Plan], shares: Sequence[float], context: Context, trial: Trial, least: float
) -> str:
    """Time a plan and its reference in turn. Says how they compare, or raises `Failure`."""
    alone, arrays = replace(context, threads=1), trial.inputs()
    programs = [call_stage("runtime", p, render_plan(p, alone), alone) for p in plans]
    best = [math.inf, math.inf]
    for _ in range(SETS):
        times = best_times([partial(program.run, arrays) for program in programs], ROUNDS)
        best = [min(x, t * share) for x, t, share in zip(best, times, shares, strict=True)]
        ratio = best[1] / best[0]
        times_taken = f"({best[0] * 1e3:.1f} ms against {best[1] * 1e3:.1f} ms)"
        if ratio >= least:
            return f"{ratio:.2g} of our speed {times_taken}"
        if ratio < HOPELESS * least:
            break
    wanted = f"at least {least:g} of the reference's speed"
    found = f"{ratio:.2g} {times_taken}"
    raise Failure("limit", "the values are right, but it is too slow", wanted, found)


def load(graph: Graph, checks: bool) -> tuple[Plan, Context, Program]:
    """A graph compiled for this machine, as if that had `CORES` cores."""
    _, context, _ = uop_ir.make_plan(Graph((), ()))
    target = replace(context.target, cores=CORES)
    plan, context, _ = uop_ir.make_plan(graph, checks=checks, target=target)
    return plan, context, call_stage("runtime", plan, render_plan(plan, context), context)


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
