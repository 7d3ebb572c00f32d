"""Statements for `Tiles`, the schedule of `out[m, n] = f(sum over k of a[m, k] * b[k, n])`.

    for each block of outputs, on any thread:
        for each slice of each run of k:
            for each panel of columns:
                copy b[slice, panel] to a dense scratch            # it stays in the L1 cache
                for each tile of rows:
                    for k in the slice:
                        tile[i, j] += a[i, k] * panel[k, j]        # unrolled: it is in registers
                    totals[rows, panel] = tile
        out[block] = f(totals)

m and k may each be several axes, and a and b any expressions. The copies and the last step are
nests with no fold, and are scheduled as such.

With strips, all the panels are copied first. Then the block is made a strip at a time, each one
tile high.
"""

from __future__ import annotations

from dataclasses import replace

from uop_ir import AxisKind, UOp, substitute
from uop_kernelize.cpu.emit.cut import Cut
from uop_kernelize.cpu.emit.packing import pack_panel, pack_rows
from uop_kernelize.cpu.emit.prefetch import fetch_operands, fetch_results
from uop_kernelize.cpu.schedules import Tiles
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer, identity, repeat
from uop_kernelize.nests.nest import (
    ZERO,
    digits,
    extent,
    least,
    product_of,
    resolve,
    tidied,
)


def emit_tiles(work: Problem, schedule: Tiles, writer: Writer) -> Body:
    with writer.inside_task():
        task = _Task(work, schedule, writer)
        body = task.body()
    return writer.spread(task.cut.blocks, body, schedule.tasks)


class _Task:
    """The statements that compute one block."""

    def __init__(self, work: Problem, schedule: Tiles, writer: Writer) -> None:
        self.schedule, self.writer = schedule, writer
        self.cut = cut = Cut(work, schedule, writer)
        self.dtype, self.fold_op = cut.nest.total.dtype, cut.nest.fold_op
        self.pitch = extent(cut.panel) * cut.span  # the distance between two rows of totals
        self.totals = writer.scratch(self.dtype, extent(cut.tile) * schedule.rows * self.pitch)
        # A run of several slices has totals of its own until it ends.
        has_both = cut.slices.runs and cut.slices.outer
        self.running = writer.scratch(self.dtype, self.totals.size) if has_both else self.totals

    def body(self) -> Body:
        cut = self.cut
        fill_rows, rows = self._rows()
        fill_panel, panel = self._panel()
        (term,) = substitute([cut.term], dict(zip(cut.params, rows + panel, strict=True)))
        tiles = repeat([cut.tile], self._tile(term))
        if self.schedule.strips:
            strip = [*fill_rows, *repeat([cut.panel], tiles), *self._finish()]
            return [*repeat([cut.panel], fill_panel), *repeat(cut.strips, strip)]
        one_slice = [*fill_rows, *repeat([cut.panel], [*fill_panel, *tiles])]
        run = repeat(cut.slices.outer, one_slice)
        if self.running is not self.totals:
            run = [*self._clear(self.running), *run, *self._end_run()]
        start = self._clear(self.totals) if cut.slices.runs or cut.slices.outer else []
        return [*start, *repeat(cut.slices.runs, run), *self._finish()]

    def _rows(self) -> tuple[Body, list[UOp]]:
        """Statements that get a slice's rows ready, and how a tile then reads them."""
        cut, schedule = self.cut, self.schedule
        if not schedule.pack_rows:
            return [], cut.row_operands
        packed = [pack_rows(x, cut, schedule.turn_rows, self.writer) for x in cut.row_operands]
        return [s for body, _ in packed for s in body], [operand for _, operand in packed]

    def _panel(self) -> tuple[Body, list[UOp]]:
        """The same for a panel. From here on, `cut.column` counts from the panel's start."""
        cut, schedule = self.cut, self.schedule
        if not schedule.pack_panel and extent(cut.column) % cut.span == 0:
            return [], resolve(cut.panel_operands, {cut.column: cut.panel * cut.span + cut.column})
        packed = [pack_panel(x, cut, schedule.strips, self.writer) for x in cut.panel_operands]
        return [s for body, _ in packed for s in body], [operand for _, operand in packed]

    def _each_total(self) -> UOp:
        each, tiles = self.writer.axis(self.totals.size), self.writer.needed(self.cut.tile)
        self.writer.limit(each, tiles * (self.schedule.rows * self.pitch))
        return each

    def _clear(self, totals: UOp) -> Body:
        each = self._each_total()
        return self.writer.copy([each], totals.at(each).store(identity(self.fold_op, self.dtype)))

    def _end_run(self) -> Body:
        each = self._each_total()
        joined = self.totals.at(each).load().apply(self.fold_op, self.running.at(each).load())
        return self.writer.copy([each], self.totals.at(each).store(joined))

    def _tile(self, term: UOp) -> Body:
        """Fold one slice's terms into one tile, which stays in registers meanwhile."""
        cut, schedule, writer = self.cut, self.schedule, self.writer
        i = writer.axis(schedule.rows, AxisKind.UNROLL)
        j = writer.axis(schedule.vectors, AxisKind.UNROLL)
        lanes = writer.axis(schedule.lanes, AxisKind.VECTOR)
        row, column = cut.tile * schedule.rows + i, j * schedule.lanes + lanes
        terms, term_index = self._term_loops()
        row_index = self._row_index(row)
        (term,) = resolve([term], row_index | {cut.column: column} | term_index)

        tile = writer.scratch(self.dtype, schedule.rows * cut.span).at(i * cut.span + column)
        total = self.running.at(row * self.pitch + cut.panel * cut.span + column)
        first, last = identity(self.fold_op, self.dtype), tile.load()
        if cut.slices.outer:
            first = total.load()
        elif cut.slices.runs:
            last = total.load().apply(self.fold_op, last)
        update = tile.store(tile.load().apply(self.fold_op, term))
        start, update, stop = resolve([tile.store(first), update, total.store(last)], {})
        target = writer.context.target
        results = fetch_results(cut, row_index, target) if schedule.prefetch_results else []
        operands = fetch_operands(cut, schedule, term_index, target)
        return [
            *repeat([i], results),
            *repeat([i, j, lanes], [start]),
            *repeat(terms, [*operands, *repeat([i, j, lanes], [update])]),
            *repeat([i, j, lanes], [stop]),
        ]

    def _row_index(self, row: UOp) -> dict[UOp, UOp]:
        """The row axes at a row of the block. A tile that hangs over the edge repeats the last."""
        inside = least(row, product_of(self.cut.lengths) - 1)
        return dict(zip(self.cut.rows, digits(inside, self.cut.lengths), strict=True))

    def _term_loops(self) -> tuple[list[UOp], dict[UOp, UOp]]:
        """The loops over a slice's terms, and the slice's axes in terms of them."""
        loops, index = self.cut.slices.steps, self.cut.slices.at_step
        if not self.schedule.unroll or len(loops) == 1 or loops[-1] not in self.cut.slices.inner:
            return loops, index
        unrolled = self.writer.axis(extent(loops[-1]), AxisKind.UNROLL)
        return [*loops[:-1], unrolled], index | {loops[-1]: unrolled}

    def _finish(self) -> Body:
        """The nest's own effects, on the block's totals."""
        cut = self.cut
        row = cut.rows[0]
        for axis, length in zip(cut.rows[1:], cut.lengths[1:], strict=True):
            row = row * length + axis
        total = self.totals.at(tidied(row * self.pitch + cut.column))
        axes = tuple(axis for axis in (*cut.rows, cut.column) if axis is not ZERO)
        rest = replace(cut.nest, axes=axes, term=None, fold_axes=())
        return self.writer.chore(rest.rewritten({cut.nest.total: total.load()}))
