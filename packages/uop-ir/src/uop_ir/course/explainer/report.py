"""What was recorded, as the plain data that the page is drawn from.

A program may have been compiled long before anyone asked about it. So its rewrites, and the line
behind each node, are found by preparing and cutting its graph once more, under the settings that
it was compiled with.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from uop_ir.course.explainer.graphs import boxes_of
from uop_ir.course.explainer.lines import Lines, is_matmul
from uop_ir.course.explainer.listings import listings_of
from uop_ir.course.explainer.recorder import Recorder, Recording
from uop_ir.course.explainer.rewrites import rules_fired
from uop_ir.course.explainer.roofs import measure_roofs
from uop_ir.driver.compiled import Compiled, assert_hazard
from uop_ir.driver.pipeline import arrays_as_buffers, prepare
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.origins import Origins
from uop_ir.plan import Kernel, Note, Plan
from uop_ir.rewrite import record_rewrites
from uop_ir.swap.boundary import call_stage, simplify
from uop_ir.swap.config import KINDS, options, settings
from uop_ir.swap.registry import declared_ops, stage
from uop_ir.text.printer import format_uir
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


def simplification(out: UOp, names: Mapping[UOp, str]) -> dict[str, Any]:
    """The report on a value that is only simplified: a step with rewrites, and no kernel."""
    with options(numerics="exact"), record_rewrites(private=True) as firings:
        (simpler,) = simplify([out])
    step = {
        **dict.fromkeys(("place", "line", "fault"), ""),
        **dict.fromkeys(("kernels", "listings", "origins", "files"), ()),
        "swapped": _swapped(settings()),
        "uncut": boxes_of([Note(nodes=(out,))], names, {})[0],
        "source": format_uir(simpler),
        "rewrites": rules_fired(firings),
    }
    return {"steps": [step], "omitted": 0}


def _step(step: Recording, names: Mapping[UOp, str]) -> dict[str, Any]:
    compiled, context = step.compiled, step.compiled.context
    origins = Origins(compiled.graph.origins or {})
    origins.claim(compiled.graph.roots, None)
    for k, root in enumerate(compiled.graph.roots):
        if root.op is Op.ASSERT:  # the driver is about to give it a number
            origins[UOp(Op.ASSERT, root.src, assert_hazard(k))] = origins[root]
    as_when_made = options(**step.stages, numerics=context.numerics, opt=context.opt, debug=0)
    with as_when_made:
        with origins.following():
            with record_rewrites(private=True) as firings:
                whole, _ = arrays_as_buffers(compiled.graph)
                graph = prepare(whole, context, declared_ops(stage("kernelizer")))
            plan = _with_notes(compiled.plan, call_stage("kernelizer", graph, context).kernels)
        if not plan.kernels:  # Its asserts may have been proved by intervals, with no rewrite.
            with record_rewrites(private=True) as firings:
                simplify([x for root in whole.roots for x in root.src], context)
        first: dict[tuple[tuple[UOp, ...], ...], Kernel] = {}
        for kernel in plan.kernels:
            first.setdefault((kernel.params, kernel.body), kernel)
        listings = listings_of(list(first.values()), compiled)
    listing = {key: k for k, key in enumerate(first)}
    notes = [kernel.note for kernel in plan.kernels]
    # With no kernel, the graph is drawn as it was written. With no nodes in the notes, it is uncut.
    roots = graph.roots if plan.kernels else compiled.graph.roots
    drawn = notes if any(note.nodes for note in notes) else [Note(nodes=roots)]
    lines = Lines([node for note in drawn for node in note.nodes], origins)
    boxes = boxes_of(notes, names, lines.numbers)
    kernels = [
        {
            "name": kernel.name,
            "ops": kernel.note.ops,
            "matmul": any(map(is_matmul, kernel.note.nodes)),
            "made": lines.shares(kernel.note.nodes),
            "schedules": kernel.note.schedules,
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
        "call": step.call_seconds,
        "fault": step.fault,
        "numerics": context.numerics,
        "opt": context.opt,
        "threads": context.threads,
        "swapped": _swapped(compiled._settings),
        "temporaries": sum(s.size * s.dtype.itemsize for s in plan.buffers if s.slot is None),
        "kernels": kernels,
        "uncut": None if drawn is notes else boxes_of(drawn, names, lines.numbers)[0],
        **lines.tables(),
        "listings": listings,
        "source": compiled.source,
        "rewrites": rules_fired(firings),
        "roofs": measure_roofs(context.threads) if step.seconds else None,
    }


def _with_notes(plan: Plan, again: Sequence[Kernel]) -> Plan:
    """`plan` with the notes that were just made, unless the kernelizer has cut it otherwise."""
    if [kernel.name for kernel in again] != [kernel.name for kernel in plan.kernels]:
        return plan
    pairs = zip(plan.kernels, again, strict=True)
    return replace(plan, kernels=tuple(replace(old, note=new.note) for old, new in pairs))


def _swapped(chosen: object) -> dict[str, str]:
    choices = {kind: getattr(chosen, kind, "default") for kind in KINDS}
    return {kind: str(choice) for kind, choice in choices.items() if choice != "default"}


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
