"""A model of the cycles that a contraction takes, for one way of cutting it up.

A task's time is the sum of four parts: its tiles' loops, fetching and packing its panels, fetching
and packing its rows, and finishing its outputs. The constants are fitted.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from uop_ir import Op, Target, UOp
from uop_kernelize.cpu.boxes import box_shape
from uop_kernelize.cpu.choose.elementwise import access_cost, write_cost
from uop_kernelize.cpu.machine import MIN_PARALLEL_CYCLES, l1_room, l2_room, lanes_for
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.access import strides
from uop_kernelize.nests.cost import ceil_div, expression_cost, round_up
from uop_kernelize.nests.nest import extent, volume
from uop_kernelize.nests.product import Side
from uop_kernelize.nests.reshaping import axis_limits


class Costs(NamedTuple):
    """The model's constants, in cycles. `benchmarks/fit_tiles.py` fits them to a machine."""

    load: float = 1.2  # for a load in a tile's loop, of which the target issues `ports` at once
    step: float = 0.8  # to go round a tile's loop
    tile: float = 30  # to set a tile up and put it away
    inner_loop: float = 5  # to start the innermost of several loops over terms
    evicted_rows: float = 4  # more for each step, if the rows do not stay in L1
    strided_rows: float = 0.5  # more for each step, if each term of a row is in another cache line
    packed_rows: float = 4  # to pack a vector of the rows
    cached: float = 1  # for a vector from L2,
    streamed: float = 2  # for one from beyond it that is prefetched,
    missed: float = 10  # and for one that is not
    total: float = 0  # more for each vector of a tile, to load and store it between slices
    far_panel: float = 0  # more for each load from a panel that is larger than L1
    far_total: float = 0  # more to finish a vector of a block that is larger than L1


# The fits, by the bytes in a vector. That for AVX-512 is from a Zen 5.
FITTED = {
    32: Costs(),
    64: Costs(
        load=1.1,
        step=0.28,
        tile=100,
        cached=2,
        streamed=3.5,
        missed=8.7,
        total=1.4,
        far_panel=0.05,
        far_total=5.7,
    ),
}


def costs_for(target: Target) -> Costs:
    """A width with no fit of its own takes that of AVX2, with the same cost for each byte moved."""
    if target.vector_bytes in FITTED:
        return FITTED[target.vector_bytes]
    costs, scale = FITTED[32], target.vector_bytes / 32
    moves = ("cached", "streamed", "missed")
    return costs._replace(**{name: getattr(costs, name) * scale for name in moves})


# ---- What the caches and the hardware prefetcher manage
STREAMS = 32  # the prefetcher follows this many rows side by side,
LATE_START = 256  # once it has missed this many bytes of each
SHORT_STRIDE = 4  # cache lines; it also follows one stream with a stride up to this
L1_WAY_BYTES = 4096  # addresses a page apart compete for one set of the L1 cache,
OTHERS_WAYS = 4  # and one operand must leave this many of a set's lines to the others

# An innermost loop over this few terms, such as a row of a 3 x 3 filter, is written out.
UNROLLED_TERMS = 3

# ---- When packing pays
TURNED_DEPTH = 256  # from here on, rows that lie side by side are turned as they are packed
FEW_TILES = 2  # a panel that no more tiles than this read is packed only if it must be
FEW_STRADDLING_TILES = 4  # with more, a panel that straddles cache lines is packed

# ---- Threads
LAST_TASK = 0.15  # the share of a task for which the other threads wait at the end
MOST_USEFUL_CORES = 32  # blocks are not made smaller for any more cores than this


class Blocking(NamedTuple):
    """Blocks of up to `height` x `width` outputs and `depth` terms; tiles of `rows` x `vectors`."""

    height: int
    width: int
    depth: int
    rows: int
    vectors: int


class Estimate(NamedTuple):
    """The blocks that a blocking makes, the cycles for each, and what is best packed."""

    blocks: int
    cycles: float
    pack_panel: bool
    pack_rows: bool
    turn_rows: bool

    def time(self, cores: int) -> float:
        """The cycles that the cores spend, idle ones included.

        A plan must not depend on the number of threads, so this blends two and all the cores.
        """
        if not cores or self.blocks * self.cycles <= MIN_PARALLEL_CYCLES:
            return self.cycles * self.blocks
        turns = round_up(self.blocks, 2) + round_up(self.blocks, min(cores, MOST_USEFUL_CORES))
        return self.cycles * (turns / 2 + LAST_TASK)


class Model:
    """A contraction with the axis `lane` in the lanes."""

    def __init__(self, work: Problem, lane: UOp) -> None:
        nest, target = work.nest, work.context.target
        self.work, self.lane, self.target = work, lane, target
        self.costs = costs_for(target)
        self.row_side, self.panel_side = work.product.facing(lane)
        self.row_sizes = tuple(map(extent, self.row_side.axes_in_memory_order))
        self.rows, self.columns = math.prod(self.row_sizes), extent(lane)
        limited = axis_limits(nest).keys()  # these axes get their lengths at run time
        self.open_rows = not limited.isdisjoint(self.row_side.axes)
        self.open_columns = lane in limited
        self.terms = volume(nest.fold_axes)
        self.batch = volume(nest.axes) // (self.rows * self.columns)
        self.itemsize = max(nest.total.dtype.itemsize, 4)
        self.lanes = lanes_for(round_up(self.columns, 4), target, self.itemsize)
        self.transposing = math.log2(max(self.lanes, 2))  # rounds of shuffles, in a square
        self.line, self.l1, self.l2 = target.line_bytes, l1_room(target), l2_room(target)

        self.fold_axes = nest.fold_axes
        innermost = extent(self.fold_axes[-1])
        self.inner_loops = 0 if innermost <= UNROLLED_TERMS else self.terms // innermost - 1
        self.panel_stride = self._bytes_between_terms(self.panel_side)
        self.row_stride = self._bytes_between_terms(self.row_side)
        self.can_turn = len(self.row_sizes) == len(nest.fold_axes) == 1 and self.rows_are_strided
        self.panel_is_computed = any(x.op is not Op.LOAD for x in self.panel_side.operands)
        self.rows_are_computed = any(x.op is not Op.LOAD for x in self.row_side.operands)
        self.shuffling = self._shuffling()
        self.packing = expression_cost(self.panel_side.operands) + self.shuffling
        self.finishing = expression_cost(nest.effects) + write_cost(work, lane) / 2
        self.result_strides = [strides(view).get(lane, 0) for view in nest.finishing_views]
        self.can_finish_by_rows = len(self.row_sizes) == 1 and set(self.result_strides) <= {0, 1}

    @property
    def rows_are_strided(self) -> bool:
        return self.row_stride > self.line

    @property
    def rows_clash(self) -> bool:
        """Whether a tile's rows all fall in one set of the cache."""
        axis = self.row_side.axes_in_memory_order[-1]
        steps = (strides(view).get(axis, 0) * self.itemsize for view in self.row_side.views)
        return any(step and step % L1_WAY_BYTES == 0 for step in steps)

    @property
    def panel_rows_clash(self) -> bool:
        """Whether a panel's rows fall in one set of the cache, where fetching more evicts them."""
        return self.panel_stride % L1_WAY_BYTES == 0

    def _bytes_between_terms(self, side: Side) -> int:
        steps = (abs(strides(view).get(self.fold_axes[-1], 0)) for view in side.views)
        return max(steps, default=0) * self.itemsize

    def _shuffling(self) -> float:
        """The cycles to put a vector of the panel together, if it is not contiguous."""
        moves = list(map(strides, self.panel_side.views))
        cost = access_cost(moves, self.lane, self.target, self.work.nest.fold_axes)
        along_terms = all(1 in map(move.get, self.fold_axes) for move in moves)
        in_squares = along_terms and self.terms >= self.lanes
        return self.transposing * len(moves) if in_squares and cost else cost

    def turns_rows(self, depth: int) -> bool:
        return self.can_turn and depth >= TURNED_DEPTH

    def tiles_down(self, height: int, rows: int) -> int:
        """How many tiles of `rows` rows use each panel, in a block of about this height."""
        return ceil_div(_cut(self.row_sizes, height, rows)[1], rows)

    def estimate(self, blocking: Blocking) -> Estimate:
        depth, span = blocking.depth, blocking.vectors * self.lanes
        row_blocks, height = _cut(self.row_sizes, blocking.height, blocking.rows)
        column_blocks, width = _cut((self.columns,), blocking.width, span)
        tiles, panels = ceil_div(height, blocking.rows), ceil_div(width, span)

        pack_panel = bool(width % span) or self._packs_panel(tiles, depth, span)
        rows_stay = self._stays_cached(self.row_stride, depth)
        pack_rows = panels > 1 and (self.rows_are_computed or not rows_stay)
        turn_rows = pack_rows and self.turns_rows(depth)
        if pack_rows and not rows_stay:  # packed terms lie an odd number of lines apart
            rows_stay = turn_rows or self._stays_cached(3 * self.line, depth)

        strided = self.rows_are_strided and not turn_rows
        step = self.least_step(blocking.rows, blocking.vectors)
        step += (
            self.costs.step
            + self.costs.evicted_rows * (not rows_stay)
            + self.costs.strided_rows * strided
            + self.costs.far_panel * blocking.vectors * (depth * span * self.itemsize > self.l1)
        )
        slices = ceil_div(self.terms, depth)
        tile = self.terms * step + slices * self.costs.tile
        tile += (slices - 1) * blocking.rows * blocking.vectors * self.costs.total
        tile += self.inner_loops * self.costs.inner_loop
        panel_vector = self._fetch_panel(depth, width) + pack_panel * self.packing
        row_vector = self._fetch_rows(depth, pack_rows, turn_rows)
        # Of a length that comes at run time, half is used, and half a step is wasted, on average.
        down = height / blocking.rows + 1 / row_blocks if self.open_rows else tiles
        across = width / span + 1 / column_blocks if self.open_columns else panels
        cycles = down * across * tile
        cycles += panels * blocking.vectors * self.terms * panel_vector
        in_strips = self.can_finish_by_rows and slices == 1
        is_far = not in_strips and height * width * self.itemsize > self.l1
        finishing = self.finishing + self.costs.far_total * is_far
        cycles += height * (self.terms * row_vector + width * finishing) / self.lanes
        if column_blocks > 1:  # each row of each result then starts with a miss
            cycles += height * sum(map(bool, self.result_strides)) * self.costs.missed
        blocks = self.batch * row_blocks * column_blocks
        return Estimate(blocks, cycles, pack_panel, pack_rows, turn_rows)

    def _stays_cached(self, stride: int, count: int) -> bool:
        """Whether reads `stride` bytes apart stream in, or are spread enough to stay in L1."""
        ways = max(self.target.l1_bytes // L1_WAY_BYTES - OTHERS_WAYS, 1)
        return stride <= self.line or _most_in_a_set(stride, count, self.line) <= ways

    def _packs_panel(self, tiles: int, depth: int, span: int) -> bool:
        """A panel is packed if it needs shuffles, or if several tiles would each read it badly."""
        straddles = self.panel_stride % self.line != 0 and tiles > FEW_STRADDLING_TILES
        is_dense = self.panel_stride == span * self.itemsize  # a copy would lie no better
        evicted = not (is_dense or self._stays_cached(self.panel_stride, depth))
        reads_badly = self.panel_is_computed or straddles or evicted
        few = 1 if evicted and self.panel_rows_clash else FEW_TILES
        return bool(self.shuffling) or (tiles > few and reads_badly)

    def least_step(self, rows: int, vectors: int) -> float:
        """One term of one tile. It waits for its arithmetic, its loads or the term before it.

        A term counts as one multiply-add. A dearer one slows all tiles alike, or uses other ports.
        """
        arithmetic, target = rows * vectors, self.target
        loads = rows * len(self.row_side.operands) + vectors * len(self.panel_side.operands)
        return max(
            arithmetic / target.ports, self.costs.load * loads / target.ports, target.latency + 1
        )

    def least_time(self, rows: int, vectors: int) -> float:
        """What tiles of this shape take at the least, however they are blocked."""
        tiles = self.batch * self.rows / rows * self.columns / (vectors * self.lanes)
        return tiles * self.terms * (self.least_step(rows, vectors) + self.costs.step)

    def _fetch_panel(self, depth: int, width: int) -> float:
        costs = self.costs
        if self.columns * self.terms * self.itemsize <= self.l2:
            return costs.cached
        if self.panel_stride <= SHORT_STRIDE * self.line:
            return costs.streamed
        missed = min(LATE_START / (width * self.itemsize), 1) if depth <= STREAMS else 1
        return costs.streamed + missed * (costs.missed - costs.streamed)

    def _fetch_rows(self, depth: int, pack_rows: bool, turn_rows: bool) -> float:
        cached = self.rows * self.terms * self.itemsize <= self.l2
        streamed = pack_rows or self.row_stride <= SHORT_STRIDE * self.line or depth <= STREAMS
        fetch = self.costs.streamed if cached or streamed else 2 * self.costs.missed
        return fetch + self.costs.packed_rows * pack_rows + self.transposing * turn_rows


@lru_cache(maxsize=1024)
def _most_in_a_set(stride: int, count: int, line: int) -> int:
    return max(Counter(k * stride % L1_WAY_BYTES // line for k in range(count)).values())


@lru_cache(maxsize=1024)
def _cut(sizes: tuple[int, ...], most: int, multiple: int) -> tuple[int, int]:
    """The number and the volume of the boxes that `Writer.box` makes."""
    cut, part = box_shape(sizes, most, multiple)
    if cut < 0:
        return 1, math.prod(sizes)
    return math.prod(sizes[:cut]) * ceil_div(sizes[cut], part), part * math.prod(sizes[cut + 1 :])
