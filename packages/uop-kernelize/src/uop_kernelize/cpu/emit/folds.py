"""Statements for `Passes` and `Partials`, the schedules of long folds."""

from __future__ import annotations

from collections.abc import Callable

from uop_ir import AxisKind, Op, UOp
from uop_kernelize.cpu.schedules import Partials, Passes
from uop_kernelize.cpu.streams import streams
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer, identity, repeat, window_start
from uop_kernelize.nests.access import in_memory_order
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, Nest, extent, resolve, tidy_node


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
    lane, width, vectors = work.axis(schedule.lane), schedule.lanes, schedule.vectors
    nest = writer.layouts.settle(work.nest, lane)
    dtype, start = nest.total.dtype, identity(nest.fold_op, nest.total.dtype)
    count = ceil_div(extent(lane), width)
    group = writer.axis(ceil_div(count, schedule.strips * vectors))
    slot = writer.axis(extent(group) * vectors)  # it counts the vectors of a strip
    strip = writer.axis(ceil_div(count, extent(slot)))
    which, lanes = writer.axis(vectors, AxisKind.UNROLL), writer.axis(width, AxisKind.VECTOR)
    totals = writer.scratch(dtype, extent(slot) * width)
    running = writer.scratch(dtype, vectors * width).at(which * width + lanes)

    def at(vector: UOp) -> dict[UOp, UOp]:
        return {lane: window_start(strip * extent(slot) + vector, width, extent(lane)) + lanes}

    passes = writer.box(nest.fold_axes, schedule.depth)
    terms, past_overlap = writer.fold_steps(passes)
    update = resolve([nest.accumulate(running)], at(group * vectors + which) | passes.origin)
    kept = totals.at((group * vectors + which) * width + lanes)
    if work.may_reorder:  # a sum of short sums is more accurate than one long one
        first, last = start, kept.load().apply(nest.fold_op, running.load())
    else:
        first, last = kept.load(), running.load()
    one_group = [
        *repeat([which, lanes], [running.store(first)]),
        *repeat([*terms, which, lanes], resolve(update, past_overlap)),
        *repeat([which, lanes], [kept.store(last)]),
    ]
    total = totals.at(slot * width + lanes)
    body = [
        *repeat([slot, lanes], [total.store(start)]),
        *repeat([*passes.outer, group], one_group),
        *repeat([slot, lanes], resolve(nest.effects, at(slot) | {nest.total: total.load()})),
    ]
    outer = in_memory_order((axis for axis in nest.axes if axis is not lane), nest.term_reads)
    return writer.spread([*outer, strip], body, schedule.tasks)


def emit_partials(work: Problem, schedule: Partials, writer: Writer) -> Body:
    lane, nest = work.axis(schedule.lane), writer.layouts.settle(work.nest, None)
    outer = in_memory_order(nest.axes, nest.term_reads)
    if schedule.row is None:
        body, total = _PartialTotals(nest, lane, ZERO, schedule, writer).fold()
        body += resolve(nest.effects, {nest.total: total})
        return writer.spread(outer, body, schedule.tasks)

    axis, height = work.axis(schedule.row), schedule.rows
    band, row = writer.steps(axis, height), writer.axis(height, AxisKind.UNROLL)
    top = window_start(band, height, extent(axis))
    in_band = nest.rewritten({axis: top + row})
    target = writer.context.target
    fetched = streams(nest, axis, target) if schedule.prefetch else []
    body, total = _PartialTotals(in_band, lane, row, schedule, writer).fold(
        lambda loops: [hint for s in fetched for hint in s.hints(top, height, loops, target)]
    )
    # The effects may be long, so they stay in a loop and read their totals from scratch.
    totals, each = writer.scratch(total.dtype, height), writer.axis(height)
    body += repeat([row], [totals.at(row).store(total)])
    finish = resolve(nest.effects, {axis: top + each, nest.total: totals.at(each).load()})
    body += repeat([each], finish)
    return writer.spread([band if x is axis else x for x in outer], body, schedule.tasks)


class _PartialTotals:
    """For each unrolled `row`, a few vectors of totals, and a scalar for the terms left over."""

    def __init__(self, nest: Nest, lane: UOp, row: UOp, schedule: Partials, writer: Writer) -> None:
        self.nest, self.lane, self.row, self.writer = nest, lane, row, writer
        self.width, self.vectors = schedule.lanes, schedule.vectors
        self.unroll = schedule.unroll and extent(lane) % (self.width * self.vectors) == 0
        self.which = writer.axis(self.vectors, AxisKind.UNROLL)
        self.lanes = writer.axis(self.width, AxisKind.VECTOR)
        self.parts = writer.scratch(nest.total.dtype, extent(row) * self.vectors * self.width)
        # A term that is met twice does not change a maximum, so its last vector may overlap.
        has_scalar = extent(lane) % self.width and nest.fold_op is not Op.MAX
        self.scalar = writer.scratch(nest.total.dtype, extent(row)).at(row) if has_scalar else None

    def fold(self, hints: Callable[[list[UOp]], Body] = lambda loops: []) -> tuple[Body, UOp]:
        """Statements that fold all the terms, and the total that they leave.

        `hints` gives further statements for each step of the loops that it is shown.
        """
        nest, row = self.nest, self.row
        start = identity(nest.fold_op, nest.total.dtype)
        body = repeat([row, self.which, self.lanes], [self._part(self.which).store(start)])
        if self.scalar is not None:
            body += repeat([row], [self.scalar.store(start)])
        others = in_memory_order((a for a in nest.fold_axes if a is not self.lane), nest.term_reads)
        if self.unroll:
            body += self._written_out(others, hints)
        else:
            body += repeat(others, self._along_lane(lambda group: hints([*others, group])))
        joining, total = self._joined()
        if self.scalar is not None:
            total = total.apply(nest.fold_op, self.scalar.load())
        return body + joining, total

    def _part(self, which: UOp | int) -> UOp:
        offset = (self.row * self.vectors + which) * self.width + self.lanes
        return tidy_node(self.parts.at(offset))

    def _add(self, cell: UOp, loops: list[UOp], position: UOp) -> Body:
        return repeat(loops, resolve([self.nest.accumulate(cell)], {self.lane: position}))

    def _written_out(self, others: list[UOp], hints: Callable[[list[UOp]], Body]) -> Body:
        """A row's terms along the lane axis all at once, so that they share what they read."""
        writer, looped = self.writer, list(others)
        while looped and extent(looped[-1]) == 2:
            looped.pop()
        pairs = {axis: writer.axis(2, AxisKind.UNROLL) for axis in others[len(looped) :]}
        group = writer.axis(extent(self.lane) // (self.vectors * self.width), AxisKind.UNROLL)
        position = (group * self.vectors + self.which) * self.width + self.lanes
        add = resolve([self.nest.accumulate(self._part(self.which))], pairs | {self.lane: position})
        inner = [self.row, *pairs.values(), group, self.which, self.lanes]
        return repeat(looped, [*hints(looped), *repeat(inner, add)])

    def _along_lane(self, hints: Callable[[UOp], Body]) -> Body:
        """Take whole groups of vectors, then single vectors, then what fills no vector."""
        writer, row, which, lanes, width = self.writer, self.row, self.which, self.lanes, self.width
        vectors, rest = divmod(extent(self.lane), width)
        groups, singles = divmod(vectors, self.vectors)
        group = writer.axis(groups)
        if self.lane in writer.limits:
            writer.limit(group, writer.limits[self.lane] // (self.vectors * width) + 1)
        position = (group * self.vectors + which) * width + lanes
        step = self._add(self._part(which), [row, which, lanes], position)
        body = repeat([group], [*hints(group), *step])
        if singles:
            single = writer.axis(singles)
            position = (single + (vectors - singles)) * width + lanes
            body += self._add(self._part(0), [single, row, lanes], position)
        if self.scalar is not None:
            term = writer.axis(rest)
            body += self._add(self.scalar, [term, row], term + vectors * width)
        elif rest:
            body += self._add(self._part(0), [row, lanes], lanes + (extent(self.lane) - width))
        return body

    def _joined(self) -> tuple[Body, UOp]:
        """Join the vectors pairwise, and then each half of the lanes with the other half."""
        op, row, lanes, width = self.nest.fold_op, self.row, self.lanes, self.width
        values = [self._part(k).load() for k in range(self.vectors)]
        while len(values) > 1:
            values = [*values[2:], values[0].apply(op, values[1])]
        body, total = [], values[0]
        while width > 1:
            cells, start = self.writer.scratch(total.dtype, extent(row) * width), row * width
            body += repeat([row, lanes], [cells.at(start + lanes).store(total)])
            width //= 2
            lanes = self.writer.axis(width, AxisKind.VECTOR)
            total = cells.at(start + lanes).load().apply(op, cells.at(start + lanes + width).load())
        return body, total
