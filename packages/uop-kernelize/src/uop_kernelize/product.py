"""Recognise a contraction, and choose its blocking by a model of its cost.

A contraction is any sum of `a * b` in which each factor ignores some output axes: a matrix product,
transposed or batched, a convolution, either of its gradients. One factor, the panel, has an axis
in the vector lanes; the other is read a scalar at a time, and its own axes are the rows.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from uop_ir import Op, UOp, toposort
from uop_kernelize.cost import L2_BYTES, MIN_PARALLEL_CYCLES, ceil_div, expression_cost, round_up
from uop_kernelize.elementwise import TRANSPOSED, access_cost, in_memory_order, write_cost
from uop_kernelize.layout import strides
from uop_kernelize.loops import Loops, box_shape
from uop_kernelize.nest import Nest, extent, views_in, volume
from uop_kernelize.reduction import may_reorder

# The block sizes to consider.
HEIGHTS, WIDTHS, DEPTHS = (512, 256, 128, 64), (2048, 1024, 256, 128, 64, 32, 16), (1024, 128, 16)
TURNED_DEPTH = 256  # from here on, rows that lie side by side are transposed as they are packed
SHALLOW = 64  # a sum of so few terms is never sliced
# A core issues two multiply-adds or two loads a cycle, and a multiply-add takes four.
PORTS, LATENCY = 2, 4
# Cycles to go round a tile's loop, and to set a tile up and put it away.
STEP_OVERHEAD, TILE_OVERHEAD = 0.8, 30
# An L1 cache has SETS sets of lines of LINE bytes. One operand may have this many lines of each.
LINE, SETS, WAYS = 64, 64, 4
# The cycles for a vector that comes from beyond L2, with the prefetcher's help and without it.
# It helps while no more than STREAMS rows are read side by side.
STREAMED, MISSED, STREAMS = 2, 10, 32
# Strips need their panels packed. That costs little once this many tiles use each.
MANY_TILES = 8


class Product(NamedTuple):
    """The two factors of a contraction, and for each the output axes that only it depends on."""

    factors: tuple[UOp, ...]
    sides: tuple[list[UOp], ...]

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(nest: Nest) -> Product | None:
        if nest.term is None or nest.fold_op is not Op.ADD or nest.term.op is not Op.MUL:
            return None
        a, b = (set(toposort([factor])) for factor in nest.term.src)
        sides = tuple([x for x in nest.axes if x in p and x not in q] for p, q in ((a, b), (b, a)))
        return Product(nest.term.src, sides) if all(sides) else None

    def rows(self, side: int) -> list[UOp]:
        """The row axes, in the order that their factor has them, if factor `side` is the panel."""
        return in_memory_order(self.sides[1 - side], views_in(self.factors[1 - side]))


class Blocking(NamedTuple):
    """A task is a block of at most `height` x `width` outputs, summed `depth` terms at a time.

    It is made of register tiles of `tile_rows` rows, and `tile_vectors` vectors along `lane`.
    `turns_rows` transposes the rows as they are packed. If it goes `by_strips`, one row of tiles
    is finished before the next is begun.
    """

    cycles: float
    side: int  # which factor is the panel
    lane: UOp
    lanes: int
    depth: int
    tile_rows: int
    tile_vectors: int
    height: int
    width: int
    packs_panel: bool
    packs_rows: bool
    turns_rows: bool
    by_strips: bool = False


def choose_blocking(nest: Nest, product: Product, loops: Loops) -> Blocking:
    """The blocking that the model finds cheapest, or for a search one of the runners-up."""
    models = [
        _Model(nest, product, side, lane, loops)
        for side in (1, 0)
        for lane in reversed(product.sides[side])
    ]
    found = (blocking for model in models for blocking in model.blockings())
    ranked = sorted(found, key=lambda blocking: blocking.cycles)
    # A rival keeps the lane axis, which sets layouts, and the depth, which sets each sum's order.
    rivals: dict[tuple[int, int], Blocking] = {}
    for blocking in ranked if loops.variant else ranked[:1]:
        if (blocking.lane, blocking.depth) == (ranked[0].lane, ranked[0].depth):
            rivals.setdefault((blocking.height, blocking.width), blocking)
    model = next(model for model in models if model.lane is ranked[0].lane)
    options = [
        option
        for rival in rivals.values()
        for option in (model.in_strips(rival), rival._replace(packs_rows=not rival.packs_rows))
    ]
    return options[loops.variant % len(options)]


def fold_order(nest: Nest, scalar: UOp, loops: Loops) -> list[UOp]:
    """The axes of the sum, in the order in which the scalar factor has them if that is allowed."""
    free = may_reorder(nest, loops)
    return in_memory_order(nest.fold_axes, views_in(scalar)) if free else list(nest.fold_axes)


class _Model:
    """The cost of a contraction with one axis in the lanes."""

    def __init__(self, nest: Nest, product: Product, side: int, lane: UOp, loops: Loops) -> None:
        panel, scalar = product.factors[side], product.factors[1 - side]
        self.side, self.lane, self.loops = side, lane, loops
        self.rows = tuple(map(extent, product.rows(side)))
        self.columns, self.terms = extent(lane), volume(nest.fold_axes)
        self.batch = volume(nest.axes) // (math.prod(self.rows) * self.columns)
        self.itemsize = max(panel.dtype.itemsize, 4)
        self.lanes = loops.width(round_up(self.columns, 4), self.itemsize)

        moves = [strides(view) for view in views_in(panel)]
        inner = fold_order(nest, scalar, loops)[-1]
        contiguous = self.terms >= self.lanes and all(move.get(inner) == 1 for move in moves)
        self.awkward = access_cost(moves, lane, loops, nest.fold_axes)
        self.awkward = min(self.awkward, TRANSPOSED * len(moves)) if contiguous else self.awkward
        self.packing = expression_cost([panel]) + self.awkward
        self.panel_step, self.rows_step = self._step(panel, inner), self._step(scalar, inner)
        self.panel_is_read, self.rows_are_read = panel.op is Op.LOAD, scalar.op is Op.LOAD
        rows_bytes = math.prod(self.rows) * self.terms * self.itemsize
        self.rows_are_easy = rows_bytes <= L2_BYTES or self.rows_step <= 4 * LINE  # to fetch
        self.can_turn = len(self.rows) == len(nest.fold_axes) == 1 and self.rows_step > LINE
        self.finish = expression_cost(nest.effects) + write_cost(nest, lane, loops) / 2
        results = [strides(view).get(lane, 0) for view in nest.writes + views_in(*nest.effects)]
        self.results = sum(map(bool, results))
        self.finishes_rows = len(self.rows) == 1 and set(results) <= {0, 1} and not loops.limits

    def _step(self, factor: UOp, axis: UOp) -> int:
        """The bytes from one term of a factor to the next."""
        steps = (abs(strides(view).get(axis, 0)) for view in views_in(factor))
        return max(steps, default=0) * self.itemsize

    def blockings(self) -> Iterator[Blocking]:
        depths: tuple[int, ...] = (*DEPTHS, TURNED_DEPTH) if self.can_turn else DEPTHS
        if self.terms <= SHALLOW:
            depths = (self.terms,)
        for height, width, depth, tile in itertools.product(
            dict.fromkeys(min(n, math.prod(self.rows)) for n in HEIGHTS),
            dict.fromkeys(min(n, self.columns) for n in WIDTHS),
            dict.fromkeys(min(n, self.terms) for n in depths),
            self._tiles(),
        ):
            # Deep slices of turned rows touch the block so seldom that it may lie beyond L2.
            block = width // 8 if self._turns_rows(depth) and depth < self.terms else width
            if height * (block + depth * (self.rows_step > LINE)) * self.itemsize <= L2_BYTES:
                yield self._blocking(height, width, depth, *tile)

    def _turns_rows(self, depth: int) -> bool:
        return self.can_turn and depth >= TURNED_DEPTH

    def in_strips(self, blocking: Blocking) -> Blocking:
        """The same tiles, a row of them at a time, if all of a task's panels can wait in L2.

        The strip's rows and results then stay in L1. A task is made narrower for this if otherwise
        every panel would fetch the rows from beyond L2.
        """
        span, height = blocking.tile_vectors * self.lanes, min(blocking.height, self.rows[0])
        tall = height >= (2 if blocking.packs_panel else MANY_TILES) * blocking.tile_rows
        if not (self.finishes_rows and tall and blocking.depth == self.terms):
            return blocking
        room = max(2 * L2_BYTES // 3 // (self.terms * self.itemsize) // span, 1) * span
        if blocking.width > room and height * self.terms * self.itemsize <= 2 * L2_BYTES:
            return blocking
        return blocking._replace(width=min(blocking.width, room), packs_panel=True, by_strips=True)

    def _tiles(self) -> Iterator[tuple[int, int]]:
        """Tiles whose sums, one row of the panel and two scalars all fit in registers."""
        registers, rows = self.loops.context.target.registers, math.prod(self.rows)
        for vectors in range(1, min(ceil_div(self.columns, self.lanes), 4) + 1):
            most = min((registers - 2) // vectors - 1, registers // 2, rows)
            even = ceil_div(rows, ceil_div(rows, most))
            yield from ((n, vectors) for n in dict.fromkeys((most, even, max(most - 1, 1))))

    def _blocking(
        self, most_rows: int, most_columns: int, depth: int, rows: int, vectors: int
    ) -> Blocking:
        span = vectors * self.lanes
        row_blocks, height = _cut(self.rows, most_rows, rows)
        column_blocks, width = _cut((self.columns,), most_columns, span)
        tiles, panels = ceil_div(height, rows), ceil_div(width, span)
        ready = self.panel_is_read and _stays_cached(self.panel_step, depth)
        ready = ready and (self.panel_step % LINE == 0 or tiles <= 4)  # else it straddles lines
        packs_panel = bool(self.awkward or width % span or (tiles > 2 and not ready))
        crowded = not _stays_cached(self.rows_step, depth)
        packs_rows = panels > 1 and (crowded or not self.rows_are_read)
        turns_rows = packs_rows and self._turns_rows(depth)
        crowded = crowded and not (turns_rows or (packs_rows and _stays_cached(3 * LINE, depth)))

        step = max(rows * vectors / PORTS, 1.2 * (rows + vectors) / PORTS, LATENCY + 1)
        step += STEP_OVERHEAD + 4 * crowded + 0.5 * (self.rows_step > LINE and not turns_rows)
        task = tiles * panels * (self.terms * step + ceil_div(self.terms, depth) * TILE_OVERHEAD)
        streams = self.panel_step <= 4 * LINE or (depth <= STREAMS and panels >= 8)
        near = self.columns * self.terms * self.itemsize <= L2_BYTES
        fetch = 1 if near else STREAMED if streams else MISSED
        task += panels * vectors * self.terms * (fetch + packs_panel * self.packing)
        rows_stream = packs_rows or self.rows_are_easy or depth <= STREAMS
        each = (STREAMED if rows_stream else 2 * MISSED) + 4 * packs_rows + TRANSPOSED * turns_rows
        task += height * (self.terms * each + width * self.finish) / self.lanes
        task += height * self.results * MISSED * (column_blocks > 1)

        tasks: float = self.batch * row_blocks * column_blocks
        if self.loops.threaded and task * tasks > MIN_PARALLEL_CYCLES:
            tasks = _turns(int(tasks), self.loops.context.target.cores)
        sizes = (self.lanes, depth, rows, vectors, most_rows, most_columns)
        packing = (packs_panel, packs_rows, turns_rows)
        return Blocking(task * tasks, self.side, self.lane, *sizes, *packing)


@lru_cache(maxsize=1024)
def _stays_cached(step: int, count: int) -> bool:
    """Whether reads `step` bytes apart stream in, or else spread over enough sets to stay in L1."""
    return (
        step <= LINE or max(Counter(k * step // LINE % SETS for k in range(count)).values()) <= WAYS
    )


@lru_cache(maxsize=1024)
def _cut(sizes: tuple[int, ...], most: int, multiple: int) -> tuple[int, int]:
    """The number and the volume of the boxes that `Loops.box` makes."""
    cut, part = box_shape(sizes, most, multiple)
    if cut < 0:
        return 1, math.prod(sizes)
    return math.prod(sizes[:cut]) * ceil_div(sizes[cut], part), part * math.prod(sizes[cut + 1 :])


def _turns(tasks: int, cores: int) -> float:
    """The tasks' worth of time that the cores spend, idle time included.

    A plan must not depend on the number of threads, so this blends two of them and the whole
    machine. Some of the last task is always waited for.
    """
    return (round_up(tasks, 2) + round_up(tasks, min(cores, 32))) / 2 + 0.15
