"""Statements for `Partials`, the schedule of a fold that keeps a partial result for each lane.

    terms      |  group  |  group  | single | single | rest      with 4 vectors of results
    vector       0 1 2 3   0 1 2 3      0        1       3

The rest takes the vector that ends at the last term, with a mask over the lanes already taken.
The counts may be data, and a term then goes where it would if they were constants.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from uop_ir import AxisKind, Op, UOp, dtypes
from uop_kernelize.cpu.machine import lanes_for
from uop_kernelize.cpu.schedules import Partials
from uop_kernelize.cpu.streams import streams
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer, identity, repeat, window_start
from uop_kernelize.nests.access import in_memory_order
from uop_kernelize.nests.nest import ZERO, Nest, extent, flatten, least, resolve, tidied, volume

Hints = Callable[[list[UOp]], Body]


def emit_partials(work: Problem, schedule: Partials, writer: Writer) -> Body:
    lane, axis = work.axis(schedule.lane), schedule.row and work.axis(schedule.row)
    nest = writer.layouts.settle(work.nest, axis if axis and schedule.across else None)
    outer = in_memory_order(nest.axes, nest.term_reads)
    if not axis:
        body, total = _PartialTotals(nest, lane, [], schedule, writer).fold(lambda _: [])
        body += resolve(nest.effects, {nest.total: total})
        return writer.spread(outer, body, schedule.tasks)

    height, target = schedule.rows, writer.context.target
    band = writer.steps(axis, height)
    top = window_start(band, height, extent(axis))
    if schedule.across:
        width = math.gcd(height, lanes_for(height, target))
        rows = each = [writer.axis(height // width), writer.axis(width, AxisKind.VECTOR)]
    else:
        rows, each = [writer.axis(height, AxisKind.UNROLL)], [writer.axis(height)]
    row, place = flatten(rows).node(), flatten(each).node()
    fetched = streams(nest, axis, target) if schedule.prefetch else []
    body, total = _PartialTotals(
        nest.rewritten({axis: top + row}), lane, rows, schedule, writer
    ).fold(lambda loops: [hint for s in fetched for hint in s.hints(top, height, loops, target)])
    # The effects may be long, so they stay in a loop and read their totals from scratch.
    totals = writer.scratch(total.dtype, height)
    body += repeat(rows, [totals.at(row).store(total)])
    finish = resolve(nest.effects, {axis: top + place, nest.total: totals.at(place).load()})
    body += repeat(each, finish)
    return writer.spread([band if x is axis else x for x in outer], body, schedule.tasks)


class _PartialTotals:
    """A few vectors of totals for each point of `rows`."""

    def __init__(
        self, nest: Nest, lane: UOp, rows: list[UOp], schedule: Partials, writer: Writer
    ) -> None:
        self.nest, self.lane, self.rows, self.writer = nest, lane, rows, writer
        self.schedule, self.width, self.vectors = schedule, schedule.lanes, schedule.vectors
        self.which = writer.axis(
            self.vectors, AxisKind.LOOP if schedule.across else AxisKind.UNROLL
        )
        self.lanes = self._lanes(self.width)
        self.parts = writer.scratch(nest.total.dtype, volume(rows) * self.vectors * self.width)

    def fold(self, hints: Hints) -> tuple[Body, UOp]:
        """Statements that fold all the terms, and the total that they leave.

        `hints` gives further statements for each step of the loops that it is shown.
        """
        nest, others, index = self.nest, [], {}
        for axis, start, stop, _ in map(nest.span, nest.fold_axes):
            if axis is not self.lane:
                count = least(stop - start, extent(axis))
                others.append(axis if count.bounds[0] == extent(axis) else self.writer.axis(count))
                index[axis] = start + others[-1]
        self.nest = nest.rewritten(index) if nest.spans else nest
        neutral = identity(nest.fold_op, nest.total.dtype)
        body = self._each([self.which, self.lanes], [self._part(self.which).store(neutral)])
        is_even = extent(self.lane) % (self.width * self.vectors) == 0
        if self.schedule.unroll and is_even and all(s.axis is not self.lane for s in nest.spans):
            body += self._written_out(others, hints)
        else:
            body += repeat(others, self._along_lane(lambda group: hints([*others, group])))
        joining, total = self._joined()
        return body + joining, total

    def _lanes(self, count: int) -> UOp:
        return self.writer.axis(count, AxisKind.LOOP if self.schedule.across else AxisKind.VECTOR)

    def _each(self, loops: list[UOp], body: Body) -> Body:
        """`body` in these loops and those of the rows. Whichever are in the lanes go innermost."""
        return repeat([*loops, *self.rows] if self.schedule.across else [*self.rows, *loops], body)

    def _cell(self, scratch: UOp, place: UOp) -> UOp:
        """A row's element in scratch that has equally many for each."""
        row, height = flatten(self.rows).node(), volume(self.rows)
        across, along = place * height + row, row * (scratch.size // height) + place
        return scratch.at(tidied(across if self.schedule.across else along))

    def _part(self, which: UOp | int) -> UOp:
        return self._cell(self.parts, ZERO.like(which) * self.width + self.lanes)

    def _add(self, which: UOp, vector: UOp) -> Body:
        """The statement that folds one whole vector of terms into part `which`."""
        position = self.nest.span(self.lane).start + vector * self.width + self.lanes
        return resolve([self.nest.accumulate(self._part(which))], {self.lane: position})

    def _written_out(self, others: list[UOp], hints: Hints) -> Body:
        """A row's terms along the lane axis all at once, so that they share what they read."""
        writer, looped = self.writer, list(others)
        while looped and looped[-1].src[0].bounds == (2, 2):
            looped.pop()
        pairs = {axis: writer.axis(2, AxisKind.UNROLL) for axis in others[len(looped) :]}
        group = writer.axis(extent(self.lane) // (self.vectors * self.width), AxisKind.UNROLL)
        add = resolve(self._add(self.which, group * self.vectors + self.which), pairs)
        inner = [*pairs.values(), group, self.which, self.lanes]
        return repeat(looped, [*hints(looped), *self._each(inner, add)])

    def _along_lane(self, hints: Callable[[UOp], Body]) -> Body:
        """Take whole groups of vectors, then single vectors, then what fills no vector."""
        writer, which, lanes = self.writer, self.which, self.lanes
        _, start, stop, _ = self.nest.span(self.lane)
        length = tidied(least(stop - start, extent(self.lane)).maximum(0))
        vectors = tidied(length // self.width)
        # A rolled loop takes one vector at a time, so a dear term is written only once for them.
        together = 1 if self.schedule.rolled else self.vectors
        groups, singles = tidied(vectors // together), tidied(vectors % together)
        body: Body = []
        if groups.bounds[1]:
            group = writer.axis(groups)
            if needed := writer.limits.get(self.lane):
                writer.limit(group, (needed - start) // (together * self.width) + 1)
            if self.schedule.rolled:
                step = self._each([lanes], self._add(group % self.vectors, group))
            else:
                step = self._each([which, lanes], self._add(which, group * together + which))
            body += repeat([group], [*hints(group), *step])
        if singles.bounds[1]:
            single = writer.axis(
                singles, which.arg.kind if singles.op is Op.CONST else AxisKind.LOOP
            )
            body += repeat(
                [single], self._each([lanes], self._add(single, groups * together + single))
            )
        rest = tidied(length % self.width)
        return body + self._rest(stop, rest) if rest.bounds[1] else body

    def _rest(self, stop: UOp, count: UOp) -> Body:
        """Fold the `count` terms before `stop`.

        On an axis shorter than a vector they fall in other lanes than on a longer one. That only
        rotates the lanes, which does not change what `_joined` makes of them.
        """
        nest, lanes, cell = self.nest, self.lanes, self._part(self.vectors - 1)
        assert nest.term is not None
        first = tidied((stop - self.width).maximum(0))
        term = nest.term
        # A term that is met twice does not change a maximum.
        if nest.fold_op is not Op.MAX or nest.spans or extent(self.lane) < self.width:
            lane, low, high = (
                tidied(x).cast(dtypes.i32) for x in (lanes, stop - count - first, stop - first)
            )
            neutral = identity(nest.fold_op, term.dtype)
            term = lane.lt(low).where(neutral, term)
            term = lane.lt(high).where(term, neutral) if high.bounds[0] < self.width else term
        position = least(first + lanes, extent(self.lane) - 1)
        update = cell.store(cell.load().apply(nest.fold_op, term))
        return self._each([lanes], resolve([update], {self.lane: position}))

    def _joined(self) -> tuple[Body, UOp]:
        """Join the vectors pairwise, and then each half of the lanes with the other half."""
        op, lanes, width = self.nest.fold_op, self.lanes, self.width
        values = [self._part(k).load() for k in range(self.vectors)]
        while len(values) > 1:
            values = [*values[2:], values[0].apply(op, values[1])]
        body, total = [], values[0]
        while width > 1:
            cells = self.writer.scratch(total.dtype, volume(self.rows) * width)
            body += self._each([lanes], [self._cell(cells, lanes).store(total)])
            width //= 2
            lanes = self._lanes(width)
            total = (
                self._cell(cells, lanes).load().apply(op, self._cell(cells, lanes + width).load())
            )
        return body, total
