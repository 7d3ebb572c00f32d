"""Time rival versions of one kernel, for a kernelizer that searches. Verdicts are kept on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.driver.disk_cache import verdict_folder
from uop_ir.driver.pipeline import render_plan
from uop_ir.lower.elementwise import LOWERABLE_OPS, lower_plan
from uop_ir.node import UOp
from uop_ir.plan import Kernel, Plan, Storage
from uop_ir.plan_text import format_kernel
from uop_ir.stages import Context
from uop_ir.swap.boundary import call_stage
from uop_ir.swap.registry import stage_name
from uop_ir.swap.system import describe_processor

# A rival must beat the default by this much, in a second contest too, or it may just be noise.
MARGIN = 0.97
LEAST_ROUNDS, CONTEST_SECONDS = 7, 0.25


def fastest(version: Callable[[int], Kernel], count: int, context: Context) -> int:
    """Which of `count` versions of a kernel runs fastest. Version 0, the default, wins a tie.

    All have the same params. They are run on buffers of ones, or of zeros where not floats.
    """
    default = version(0)
    record = _record(default, count, context)
    with contextlib.suppress(OSError, ValueError):
        if (known := int(record.read_text())) in range(count):
            return known

    from tqdm import trange

    numbers = trange(count, desc=f"search {default.name}", leave=False, disable=None)
    args = tuple(range(len(default.params)))
    buffers = tuple(Storage(p.dtype, p.size, k) for k, p in enumerate(default.params))
    plan = Plan(buffers, tuple(replace(version(k), args=args) for k in numbers))
    plan = lower_plan(plan, LOWERABLE_OPS - context.target.ops, context)
    program = call_stage("runtime", plan, render_plan(plan, context), context)
    arrays = [_sample(param) for param in default.params]

    def winner(rivals: Sequence[int]) -> int:
        times = _contest(lambda k: program.run(arrays, k, k + 1), rivals)
        return min(rivals, key=lambda k: times[k] * (MARGIN if k == 0 else 1))

    best = winner(range(count))
    best = winner((0, best)) if best else 0
    with contextlib.suppress(OSError):
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = record.with_suffix(f".{os.getpid()}")
        draft.write_text(str(best))
        draft.replace(record)
    return best


def _record(default: Kernel, count: int, context: Context) -> Path:
    stages = [stage_name(kind) for kind in ("renderer", "runtime")]
    setting = (count, context.numerics, context.threads, os.environ.get("CC"))
    text = format_kernel(default) + repr((stages, setting, describe_processor()))
    return verdict_folder() / hashlib.sha256(text.encode(errors="replace")).hexdigest()[:40]


def _sample(param: UOp) -> NDArray[Any]:
    """An array that starts on a cache line, as real ones do."""
    raw = np.empty(param.size * param.dtype.itemsize + 64, np.uint8)
    array = raw[-raw.ctypes.data % 64 :][: raw.size - 64].view(param.dtype.numpy)
    array[:] = param.dtype.is_float
    return array


def _contest(run: Callable[[int], object], rivals: Sequence[int]) -> dict[int, float]:
    """Each rival's median time. They take turns, so a busy spell slows them all alike."""
    times: dict[int, list[float]] = {k: [] for k in rivals}
    deadline = time.perf_counter() + CONTEST_SECONDS
    while len(times[rivals[0]]) < LEAST_ROUNDS or time.perf_counter() < deadline:
        for k in rivals:
            start = time.perf_counter()
            run(k)
            times[k].append(time.perf_counter() - start)
    return {k: statistics.median(seconds) for k, seconds in times.items()}
