"""What was recorded, as the plain data that the page is drawn from.

A program may have been compiled long before anyone asked about it. So its rewrites are found by
preparing its graph once more, under the settings that it was compiled with.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from uop_ir.course.explainer.graphs import boxes_of
from uop_ir.course.explainer.listings import listings_of
from uop_ir.course.explainer.recorder import Recorder, Step
from uop_ir.course.explainer.rewrites import rules_fired
from uop_ir.course.explainer.roofs import measure_roofs
from uop_ir.driver.compiled import Compiled
from uop_ir.driver.pipeline import arrays_as_buffers, prepare
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.plan import Kernel, Note, Plan
from uop_ir.rewrite import record_rewrites
from uop_ir.swap.config import KINDS, options
from uop_ir.swap.registry import declared_ops, stage
from uop_ir.walk import toposort

MOST_STEPS = 24  # A large one adds about a megabyte to the page.
_ARITHMETIC = ELEMENTWISE_OPS - {Op.CAST, Op.BITCAST}


def report(recorder: Recorder) -> dict[str, Any]:
    """The steps that took the most time in all, in the order in which they first ran."""
    steps = list(recorder.steps.values())
    ranked = sorted(steps, key=lambda step: (not step.fault, -step.runs * sum(step.seconds)))
    kept = {step.compiled for step in ranked[:MOST_STEPS]}
    return {
        "steps": [_step(step, recorder.names) for step in steps if step.compiled in kept],
        "omitted": len(steps) - len(kept),
    }


def _step(step: Step, names: Mapping[UOp, str]) -> dict[str, Any]:
    compiled, plan, context = step.compiled, step.compiled.plan, step.compiled.context
    first: dict[tuple[tuple[UOp, ...], ...], Kernel] = {}
    for kernel in plan.kernels:
        first.setdefault((kernel.params, kernel.body), kernel)
    listing = {key: k for k, key in enumerate(first)}
    as_when_made = options(**step.stages, numerics=context.numerics, opt=context.opt, debug=0)
    with as_when_made, record_rewrites(private=True) as firings:
        whole, _ = arrays_as_buffers(compiled.graph)
        graph = prepare(whole, context, declared_ops(stage("kernelizer")))
        rewrites = rules_fired(firings)
        listings = listings_of(list(first.values()), compiled)

    chosen = {kind: getattr(compiled._settings, kind, "default") for kind in KINDS}
    boxes = boxes_of([kernel.note for kernel in plan.kernels], names)
    kernels = [
        {
            "name": kernel.name,
            "ops": kernel.note.ops,
            "flops": int(kernel.note.flops) or _count_flops(kernel),
            "bytes": sum(p.size * p.dtype.itemsize for p in kernel.params),
            "seconds": step.seconds[k] if step.seconds else 0.0,
            "listing": listing[kernel.params, kernel.body],
            "params": _params(kernel, compiled, names),
            "needs": sorted(needs | {j for box in boxes[k] for j, _ in box["src"] if j != k}),
            "boxes": boxes[k],
        }
        for k, (kernel, needs) in enumerate(zip(plan.kernels, _writers(plan), strict=True))
    ]
    return {
        "place": step.place,
        "line": step.line,
        "runs": step.runs,
        "fault": step.fault,
        "numerics": context.numerics,
        "opt": context.opt,
        "threads": context.threads,
        "swapped": {kind: str(choice) for kind, choice in chosen.items() if choice != "default"},
        "temporaries": sum(s.size * s.dtype.itemsize for s in plan.buffers if s.slot is None),
        "kernels": kernels,
        # If the kernelizer does not say which nodes a kernel computes, the graph is drawn uncut.
        "uncut": None if any(boxes) else boxes_of([Note(nodes=graph.roots)], names)[0],
        "listings": listings,
        "source": compiled.source,
        "rewrites": rewrites,
        "roofs": measure_roofs(context.threads) if step.seconds else None,
    }


def _count_flops(kernel: Kernel) -> int:
    """The float ops that a kernel's loops run, or 0 if that depends on a loop of varying count."""
    total, pending = 0, [(statement, 1.0) for statement in kernel.body]
    while pending:
        statement, times = pending.pop()
        if statement.op is Op.END:
            (count,) = statement.src[-1].src
            times *= max(count.arg, 0) if count.op is Op.CONST else math.nan
            pending += [(inner, times) for inner in statement.src[:-1]]
        elif ops := sum(u.op in _ARITHMETIC and u.dtype.is_float for u in toposort([statement])):
            if not math.isfinite(times * ops):
                return 0
            total += int(times * ops)
    return total


def _params(kernel: Kernel, compiled: Compiled, names: Mapping[UOp, str]) -> list[list[str]]:
    """For each param: whether it is written, its type, and the memory that it is bound to."""
    given, rows = compiled.graph.buffers, []
    for k, (param, arg) in enumerate(zip(kernel.params, kernel.args, strict=True)):
        slot = compiled.plan.buffers[arg].slot
        place = f"temporary {arg}" if slot is None else f"buffer {slot}"
        place = names.get(given[arg], place) if arg < len(given) else place
        access = "writes" if k in kernel.written else "reads"
        rows.append([access, f"{param.dtype}[{param.size}]", place])
    return rows


def _writers(plan: Plan) -> list[set[int]]:
    """For each kernel, those that last wrote the memory that it only reads."""
    last: dict[int, int] = {}
    found = []
    for number, kernel in enumerate(plan.kernels):
        written = {kernel.args[k] for k in kernel.written}
        found.append({last[arg] for arg in kernel.args if arg in last and arg not in written})
        last |= dict.fromkeys(written, number)
    return found
