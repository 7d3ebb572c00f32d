"""Statements for `Passes`, the schedule of a long fold with outputs in the lanes."""

from __future__ import annotations

from uop_ir import AxisKind, UOp
from uop_kernelize.cpu.emit.slices import slices_of
from uop_kernelize.cpu.schedules import Passes
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer, identity, repeat, window_start
from uop_kernelize.nests.access import in_memory_order
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, extent, resolve, steps_for


def emit_passes(work: Problem, schedule: Passes, writer: Writer) -> Body:
    """A strip's totals wait in scratch from one pass to the next.

    for each strip:
        totals[:] = 0
        for each pass:
            for each group of a few vectors in the strip:
                for each of the pass's terms:
                    running += term                  # in registers
                totals[group] += running
        store f(totals[:])
    """
    lane = ZERO if schedule.lane is None else work.axis(schedule.lane)
    width, vectors = schedule.lanes, schedule.vectors
    nest = writer.layouts.settle(work.nest, None if lane is ZERO else lane)
    dtype, start = nest.total.dtype, identity(nest.fold_op, nest.total.dtype)
    count = ceil_div(extent(lane), width)
    group = writer.axis(ceil_div(count, schedule.strips * vectors))
    slot = writer.axis(extent(group) * vectors)  # it counts the vectors of a strip
    strip = writer.axis(ceil_div(count, extent(slot)))
    which, lanes = writer.axis(vectors, AxisKind.UNROLL), writer.axis(width, AxisKind.VECTOR)
    totals = writer.scratch(dtype, extent(slot) * width)
    running = writer.scratch(dtype, vectors * width).at(which * width + lanes)

    if lane in writer.limits:
        needed = steps_for(writer.limits[lane], width)
        writer.limit(strip, steps_for(needed, extent(slot)))
        groups = steps_for(needed - strip * extent(slot), vectors)
        writer.limit(group, groups)
        writer.limit(slot, groups.maximum(1) * vectors)

    def at(vector: UOp) -> dict[UOp, UOp]:
        place = window_start(strip * extent(slot) + vector, width, extent(lane)) + lanes
        return {} if lane is ZERO else {lane: place}

    passes = slices_of(nest, None if nest.has_runs else schedule.depth, writer)
    update = resolve([nest.accumulate(running)], at(group * vectors + which) | passes.origin)
    kept = totals.at((group * vectors + which) * width + lanes)
    if (
        work.may_reorder and not work.is_chain
    ):  # a sum of short sums is more accurate than one long one
        first, last = start, kept.load().apply(nest.fold_op, running.load())
    else:
        first, last = kept.load(), running.load()
    one_group = [
        *repeat([which, lanes], [running.store(first)]),
        *repeat([*passes.steps, which, lanes], resolve(update, passes.at_step)),
        *repeat([which, lanes], [kept.store(last)]),
    ]
    total = totals.at(slot * width + lanes)
    body = [
        *repeat([slot, lanes], [total.store(start)]),
        *repeat([*passes.runs, *passes.outer, group], one_group),
        *repeat([slot, lanes], resolve(nest.effects, at(slot) | {nest.total: total.load()})),
    ]
    outer = in_memory_order((axis for axis in nest.axes if axis is not lane), nest.term_reads)
    return writer.spread([*outer, strip], body, schedule.tasks)
