"""Statements for `Loops` and `Squares`.

for i in 100:                 for v in 13:                  # the last vector overlaps
    y[i] = f(x[i])      ->        vector l in 8:
                                      y[min(v * 8, 92) + l] = f(x[min(v * 8, 92) + l])
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from uop_ir import AxisKind, Op, UOp, dtypes, substitute
from uop_kernelize.cpu.schedules import Loops, Squares
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer, identity, repeat, window_start
from uop_kernelize.nests.access import in_memory_order, strides
from uop_kernelize.nests.cost import expression_cost
from uop_kernelize.nests.nest import ZERO, Nest, extent, flatten, least, resolve, volume

# A square whose statements cost more than this is not written out for each of its rows. Its
# transposed operands go through scratch, and the statements stay in a loop.
LITTLE_WORK = 4


def emit_loops(work: Problem, schedule: Loops, writer: Writer) -> Body:
    lane = None if schedule.lane is None else work.axis(schedule.lane)
    nest, step = writer.layouts.settle(work.nest, lane), schedule.lanes * schedule.vectors
    if lane is not None and nest.updates_in_place and (rest := extent(lane) % step):
        # A step that overlapped another would apply the update twice.
        main, tail = writer.axis(extent(lane) - rest), writer.axis(rest)
        whole_steps = writer.problem(nest.reindexed({lane: (main, [main])}))
        remainder = nest.reindexed({lane: (tail + extent(main), [tail])})
        return emit_loops(whole_steps, schedule, writer) + writer.chore(remainder)

    # Each axis gets a loop. That of the lane axis counts steps, and `vector` goes through a step.
    loop_of = {work.axis(name): work.axis(name) for name in schedule.order}
    index, vector = {}, []
    for axis in map(work.axis, schedule.unroll):
        loop_of[axis] = index[axis] = writer.axis(extent(axis), AxisKind.UNROLL)
    for axis, first, stop, _ in nest.spans if nest.term else ():
        if first is not ZERO or stop.bounds[0] < extent(axis):
            loop_of[axis] = writer.axis(least(stop - first, extent(axis)))
            index[axis] = first + loop_of[axis]
    hints: Body = []
    if lane is not None:
        loop_of[lane] = writer.steps(lane, step)
        which = writer.axis(schedule.vectors, AxisKind.UNROLL)
        lanes = writer.axis(schedule.lanes, AxisKind.VECTOR)
        start = window_start(loop_of[lane], step, extent(lane))
        if schedule.vectors > 1:
            start += which * schedule.lanes
        hints = resolve([u for u in nest.effects if u.op is Op.PREFETCH], index | {lane: start})
        nest = replace(nest, effects=tuple(u for u in nest.effects if u.op is not Op.PREFETCH))
        index[lane], vector = start + lanes, [which, lanes]
    nest = nest.rewritten(index) if index else nest

    outer = list(itertools.takewhile(lambda axis: axis not in nest.fold_axes, loop_of))
    if nest.term is None:
        body = repeat(vector[:1], [*hints, *repeat(vector[1:], list(nest.effects))])
    else:
        inner = [axis for axis in loop_of if axis not in outer]
        outputs = [loop_of[axis] for axis in inner if axis in nest.axes]
        body = _fold(
            nest,
            [*map(loop_of.__getitem__, inner), *vector],
            outputs + vector,
            work.is_chain,
            writer,
        )
    return writer.spread([loop_of[axis] for axis in outer], body, schedule.tasks)


def _fold(nest: Nest, loops: list[UOp], outputs: list[UOp], is_chain: bool, writer: Writer) -> Body:
    """Start, accumulate and use a total for each point of `outputs`, which are among `loops`."""
    dtype = nest.total.dtype
    # A long scalar sum drifts. A wider total keeps it as accurate as a pairwise one.
    drifts = dtype is dtypes.f32 and nest.fold_op is Op.ADD and not outputs and not is_chain
    wide = dtypes.f64 if drifts and writer.context.numerics == "fast" else dtype
    total = writer.scratch(wide, volume(outputs)).at(flatten(outputs).node())
    return [
        *repeat(outputs, [total.store(identity(nest.fold_op, wide))]),
        *repeat(loops, [nest.accumulate(total)]),
        *repeat(outputs, substitute(nest.effects, {nest.total: total.load().cast(dtype)})),
    ]


def emit_squares(work: Problem, schedule: Squares, writer: Writer) -> Body:
    row, lane, side = work.axis(schedule.row), work.axis(schedule.lane), schedule.lanes
    nest = writer.layouts.settle(work.nest, lane)
    effects = [u for u in nest.effects if u.op is not Op.PREFETCH]
    across, lanes = writer.steps(lane, side), writer.axis(side, AxisKind.VECTOR)
    down, unrolled = writer.steps(row, side), writer.axis(side, AxisKind.UNROLL)

    def at(row_in_square: UOp) -> dict[UOp, UOp]:
        top, left = window_start(down, side, extent(row)), window_start(across, side, extent(lane))
        return {row: top + row_in_square, lane: left + lanes}

    if expression_cost(effects) <= LITTLE_WORK:
        body = repeat([unrolled, lanes], resolve(effects, at(unrolled)))
    else:
        looped, fills, staged = writer.axis(side), [], {}
        for view in nest.reads:
            if strides(view).get(row) == 1 and strides(view).get(lane, 0) not in (0, 1):
                square = writer.scratch(view.dtype, side * side)
                fills.append(square.at(unrolled * side + lanes).store(view.load()))
                staged[view.load()] = square.at(looped * side + lanes).load()
        body = repeat([unrolled, lanes], resolve(fills, at(unrolled)))
        body += repeat([looped, lanes], resolve(effects, at(looped) | staged))
    outer = in_memory_order((axis for axis in nest.axes if axis not in (row, lane)), nest.writes)
    return writer.spread([*outer, down, across], body, schedule.tasks)
