"""The schedule for a contraction, `out[m, n] = f(sum over k of a[m, k] * b[k, n])`.

    for each block of outputs, on any thread:
        for each slice of k:
            for each panel of columns:
                copy b[slice, panel] to a dense scratch            # it stays in the L1 cache
                for each tile of rows:
                    for k in the slice:
                        tile[i, j] += a[i, k] * panel[k, j]        # unrolled: it is in registers
                    block[rows, panel] += tile
        out[block] = f(block)

m and k may each be several axes, and a and b any expressions. The copies and the last step are
elementwise nests, so they are vectorised, or transposed, by that schedule.

If k is one slice and the panels are few, they are all copied first. Then the block is made a strip
at a time, each one tile high.
"""

from __future__ import annotations

from dataclasses import replace

from uop_ir import AxisKind, Linear, Op, UOp
from uop_kernelize.cost import ceil_div
from uop_kernelize.elementwise import elementwise, in_memory_order
from uop_kernelize.layout import strides
from uop_kernelize.loops import Body, Loops, identity, repeat
from uop_kernelize.nest import (
    ZERO,
    Nest,
    extent,
    flatten,
    resolve,
    tidy_node,
    unflatten,
    views_in,
    volume,
)
from uop_kernelize.product import LINE, Blocking, Product, fold_order
from uop_kernelize.reduction import fold_steps, may_reorder

# An innermost loop over this few terms, such as a row of a 3 x 3 filter, is written out.
UNROLLED_TERMS = 3
# With more tiles to a panel, fetching it takes little of the time; with one, there is no work to
# hide the fetch behind.
FEW_TILES = range(2, 7)


def contraction(nest: Nest, product: Product, blocking: Blocking, loops: Loops) -> Body:
    nest = loops.layouts.settle(nest, blocking.lane)
    threaded, loops.threaded = loops.threaded, False
    task = _Task(nest, product, blocking, loops)
    body = task.body()
    loops.threaded = threaded
    return loops.spread(task.outer, body, blocking.cycles)


class _Task:
    """The statements that compute one block."""

    def __init__(self, nest: Nest, product: Product, blocking: Blocking, loops: Loops) -> None:
        self.blocking, self.loops, self.dtype = blocking, loops, nest.total.dtype
        self.span = blocking.tile_vectors * blocking.lanes
        self.any_order = may_reorder(nest, loops)
        side, own = blocking.side, product.rows(blocking.side)
        fold_axes = fold_order(nest, product.factors[1 - side], loops)

        rows = loops.box(own, blocking.height, blocking.tile_rows)
        height = blocking.tile_rows if blocking.by_strips else volume(rows.inner)
        self.rows = loops.box(rows.inner, height, blocking.tile_rows)
        self.columns = loops.box([blocking.lane], blocking.width, self.span)
        self.depth = loops.box(fold_axes, blocking.depth, 8)
        batch = [axis for axis in nest.axes if axis not in own and axis is not blocking.lane]
        self.outer = [*batch, *rows.outer, *self.columns.outer]
        origin = rows.origin | self.columns.origin | self.depth.origin
        self.nest, factors = nest.rewritten(origin), resolve(product.factors, origin)
        if self.rows.origin:
            self.nest = self.nest.rewritten(self.rows.origin)
            factors = resolve(factors, self.rows.origin)
        self.panel_factor, self.row_factor = factors[side], factors[1 - side]

        (self.column,) = self.columns.inner
        self.tile = loops.axis(ceil_div(volume(self.rows.inner), blocking.tile_rows))
        if len(self.rows.inner) == 1 and (needed := loops.limits.get(self.rows.inner[0])):
            # The last step may read a whole vector of rows beyond the limit.
            loops.limit(self.tile, (needed + blocking.lanes) // blocking.tile_rows + 1)
        self.panel = loops.steps(self.column, self.span)
        self.pitch = extent(self.panel) * self.span
        self.block = loops.scratch(self.dtype, extent(self.tile) * blocking.tile_rows * self.pitch)

    def body(self) -> Body:
        fill_rows, scalar = self._packed_rows()
        fill_panel, vector = self._packed_panel()
        tiles = repeat([self.tile], self._tile(scalar, vector))
        if self.blocking.by_strips:
            strip = [*fill_rows, *repeat([self.panel], tiles), *self._finish()]
            return [*repeat([self.panel], fill_panel), *repeat(self.rows.outer, strip)]
        panels = repeat([self.panel], [*fill_panel, *tiles])
        return [*self._clear(), *repeat(self.depth.outer, [*fill_rows, *panels]), *self._finish()]

    def _copy(self, axes: list[UOp], effect: UOp) -> Body:
        return elementwise(Nest(tuple(a for a in axes if a is not ZERO), (effect,)), self.loops)

    def _clear(self) -> Body:
        if volume(self.depth.outer) == 1:
            return []
        each = self.loops.axis(self.block.size)
        return self._copy([each], self.block.at(each).store(identity(Op.ADD, self.dtype)))

    def _packed_rows(self) -> tuple[Body, UOp]:
        """Statements that gather this slice of the scalar factor, and the factor as read then."""
        if not self.blocking.packs_rows:
            return [], self.row_factor
        axes = [*self.rows.inner, *self.depth.inner]
        if not self.blocking.turns_rows:
            axes = in_memory_order(axes, views_in(self.row_factor))
        # Rows that are an odd number of cache lines apart fall in every set of the cache.
        line = LINE // self.dtype.itemsize
        shape = [*map(extent, axes[:-1]), (ceil_div(extent(axes[-1]), line) | 1) * line]
        offset = flatten(axes, shape)
        cell = self.loops.scratch(self.dtype, offset.bounds[1] + 1).at(offset.node())
        # Tiles read past a limit on the rows, so the copy has rows of its own, with no limit.
        whole = {axis: self.loops.axis(extent(axis)) for axis in self.rows.inner}
        (store,) = resolve([cell.store(self.row_factor)], whole)
        return self._copy([whole.get(axis, axis) for axis in axes], store), cell.load()

    def _packed_panel(self) -> tuple[Body, UOp]:
        """Statements that gather one panel, and the vector factor as read inside that panel."""
        loops, start = self.loops, self.panel * self.span
        if not self.blocking.packs_panel:
            return [], resolve([self.panel_factor], {self.column: start + self.column})[0]
        kept = [self.panel] if self.blocking.by_strips and self.panel is not ZERO else []
        size = volume(self.depth.inner) * self.span
        scratch = loops.scratch(self.dtype, volume(kept) * size)
        row = (flatten([*kept, *self.depth.inner]) * self.span).node()

        def copy(first: UOp, count: int) -> Body:
            column = loops.axis(count)
            (value,) = resolve([self.panel_factor], {self.column: first + column})
            return self._copy([*self.depth.inner, column], scratch.at(row + column).store(value))

        whole, rest = divmod(extent(self.column), self.span)
        body = loops.when(-self.panel + whole, copy(start, self.span)) if whole else []
        if rest:  # the last panel is filled up with zeros, whose results are never used
            each = loops.axis(size)
            zeros = self._copy([each], scratch.at(each + (scratch.size - size)).store(0))
            body += loops.when(
                self.panel + (1 - whole), zeros + copy(ZERO + whole * self.span, rest)
            )
        return body, scratch.at(row + self.column).load()

    def _tile(self, scalar: UOp, vector: UOp) -> Body:
        loops, blocking = self.loops, self.blocking
        i = loops.axis(blocking.tile_rows, AxisKind.UNROLL)
        j = loops.axis(blocking.tile_vectors, AxisKind.UNROLL)
        lanes = loops.axis(blocking.lanes, AxisKind.VECTOR)
        row, column = self.tile * blocking.tile_rows + i, j * blocking.lanes + lanes

        # A tile that hangs over the block's edge repeats the last row.
        inside = tidy_node(row.apply(Op.MIN, volume(self.rows.inner) - 1))
        indices = unflatten(Linear.of(inside), [extent(axis) for axis in self.rows.inner])
        steps, skipped = fold_steps(self.depth, loops)
        if len(steps) > 1 and extent(steps[-1]) <= UNROLLED_TERMS:
            skipped[steps[-1]] = loops.axis(extent(steps[-1]), AxisKind.UNROLL)
            steps = [*steps[:-1], skipped[steps[-1]]]
        index = dict(zip(self.rows.inner, indices, strict=True)) | {self.column: column} | skipped

        total = loops.scratch(self.dtype, blocking.tile_rows * self.span).at(i * self.span + column)
        cell = self.block.at(row * self.pitch + self.panel * self.span + column)
        first, last = identity(Op.ADD, self.dtype), total.load()
        if volume(self.depth.outer) > 1:
            first, last = (first, cell.load() + last) if self.any_order else (cell.load(), last)
        a, b = resolve([scalar, vector], index)
        start, step, stop = resolve(
            [total.store(first), total.store(total.load() + a * b), cell.store(last)], {}
        )
        tile = [i, j, lanes]
        hints = self._hints(index)
        return [
            *repeat([i], hints),
            *repeat(tile, [start]),
            *repeat(steps, [*self._next_slice(skipped), *repeat(tile, [step])]),
            *repeat(tile, [stop]),
        ]

    def _hints(self, index: dict[UOp, UOp]) -> Body:
        """While a tile is summed, fetch the memory that the last step will need for its rows."""
        if volume(self.depth.outer) > 1:
            return []
        views = [
            view
            for view in self.nest.writes + views_in(*self.nest.effects)
            if self.loops.is_worth_prefetching(view.src[0]) and strides(view).get(self.column) == 1
        ]
        hints = []
        for start in range(0, self.span, LINE // self.dtype.itemsize):
            column = (self.panel * self.span + start).apply(Op.MIN, extent(self.column) - 1)
            where = index | {self.column: tidy_node(column)}
            hints += resolve([UOp(Op.PREFETCH, (view,)) for view in views], where)
        return hints

    def _next_slice(self, skipped: dict[UOp, UOp]) -> Body:
        """A panel that few tiles use goes by quickly, so fetch its next slice a term at a time."""
        if extent(self.tile) not in FEW_TILES or len(self.depth.inner) > 1 or not self.depth.outer:
            return []
        (term,) = self.depth.inner
        hints = []
        for view in views_in(self.panel_factor):
            block, moves = view.src[0], strides(view)
            if self.loops.is_worth_prefetching(block) and moves.get(self.column) == 1:
                ahead = view.src[1] + max(moves.get(term, 0), 0) * extent(term)
                hints.append(UOp(Op.PREFETCH, (block.at(ahead.apply(Op.MIN, block.size - 1)),)))
        return resolve(hints, skipped | {self.column: self.panel * self.span})

    def _finish(self) -> Body:
        cell = self.block.at(
            (flatten(self.rows.inner) * self.pitch + Linear.of(self.column)).node()
        )
        axes = tuple(axis for axis in (*self.rows.inner, self.column) if axis is not ZERO)
        rest = replace(self.nest, axes=axes, term=None, fold_axes=())
        return elementwise(rest.rewritten({self.nest.total: cell.load()}), self.loops)
