"""Schedules for a fold that is not a contraction. The lanes hold either outputs or terms.

    across: each lane has its own output      along: the lanes share an output
        for k:                                    for k in steps of 32:
            vector l: sum[l] += x[k, l]               vector l: part[l] += x[k + l]
                                                  sum = part[0] + part[1] + ...

Going across keeps each output's order of operations, so it serves exact numerics too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from uop_ir import UOp, toposort
from uop_kernelize.cpu.choose.elementwise import (
    access_cost,
    vectors_in,
    with_more_vectors,
    write_cost,
)
from uop_kernelize.cpu.choose.plain import plain
from uop_kernelize.cpu.machine import l1_room, lanes_for, tasks_for
from uop_kernelize.cpu.schedules import Loops, Partials, Passes, Schedule
from uop_kernelize.cpu.streams import streams
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.access import in_memory_order, strides
from uop_kernelize.nests.cost import ceil_div, expression_cost, op_cost
from uop_kernelize.nests.nest import Nest, extent, volume

# A pass reads this many rows side by side: few enough for the prefetcher to follow. Fitted.
ROWS_AT_ONCE = 8
# A fold of up to this many terms, the taps of a 3 x 3 window, is written out.
UNROLLED_FOLD = 9
# A lane axis of up to this many vectors, such as a block of quantised weights, is written out.
UNROLLED_VECTORS = 8
# A term of this many cycles hides the latency of its addition by itself. Fitted.
DEAR_TERM = 8
# Cycles to join the lanes of a vector: three rounds of a shuffle and an addition.
HORIZONTAL = 12
# What a scalar loop pays for each term besides its arithmetic: a count and a branch.
SCALAR_OVERHEAD = 2
# With fewer outer steps than this, threads need strips to share.
FEW_OUTER_STEPS = 4
# Outputs are made side by side only if there are this many such bands, as the last one overlaps.
FEW_BANDS = 4


def fold_candidates(work: Problem) -> Iterator[Schedule]:
    nest = work.nest
    costs = _costs(work)
    lane = min(costs, key=costs.__getitem__, default=None)
    each_term = expression_cost(nest.roots[-1:]) + SCALAR_OVERHEAD
    scalar_cost = volume(nest.fold_axes) * each_term + expression_cost(nest.effects)
    if lane is None or costs[lane] > scalar_cost:
        return iter([plain(work)])
    tasks = tasks_for(costs[lane] * volume(nest.axes)) if work.has_threads and nest.axes else 1
    if lane in nest.fold_axes:
        return _along(work, lane, tasks)
    if volume(nest.fold_axes) <= 2 * ROWS_AT_ONCE:
        return _across(work, lane, tasks)
    return _across_in_passes(work, lane, tasks)


def _costs(work: Problem) -> dict[UOp, float]:
    """For each axis that could go in the lanes, the cycles that one output would then take."""
    nest, target = work.nest, work.context.target
    reads, length = list(map(strides, nest.term_reads)), volume(nest.fold_axes)
    term, finish = expression_cost(nest.roots[-1:]), expression_cost(nest.effects)
    costs: dict[UOp, float] = {}
    for lane in reversed(nest.axes):
        vector = length * (term + access_cost(reads, lane, target)) + finish
        costs[lane] = (vector + write_cost(work, lane)) * vectors_in(lane, target) / extent(lane)
    for lane in reversed(nest.fold_axes) if work.may_reorder else ():
        whole, rest = divmod(extent(lane), lanes_for(extent(lane), target))
        row = whole * (term + access_cost(reads, lane, target)) + rest * term
        costs[lane] = length // extent(lane) * row + HORIZONTAL + finish
    return costs


def _across(work: Problem, lane: UOp, tasks: int) -> Iterator[Loops]:
    """A short fold, such as a pooling window: each vector of outputs is finished in a register."""
    nest = work.nest
    update = nest.accumulate(UOp.alloc(0, nest.total.dtype, 1).at(0))
    short = volume(nest.fold_axes) <= UNROLLED_FOLD and expression_cost([update]) <= 2 * DEAR_TERM
    order = work.names([*_outer(nest, lane), lane, *nest.fold_axes])
    lanes = lanes_for(extent(lane), work.context.target)
    for unroll in (work.fold_axes, ()) if short else ((), work.fold_axes):
        schedule = Loops(order, work.name(lane), lanes, unroll=unroll, tasks=tasks)
        yield from with_more_vectors(schedule, extent(lane))


def _across_in_passes(work: Problem, lane: UOp, tasks: int) -> Iterator[Passes]:
    """A strip of totals fits in the L1 cache. A narrow one takes more terms in each pass."""
    nest, target = work.nest, work.context.target
    count = vectors_in(lane, target)
    strips = ceil_div(extent(lane) * nest.total.dtype.itemsize, l1_room(target))
    if tasks > 1 and volume(_outer(nest, lane)) < FEW_OUTER_STEPS:
        strips += strips % 2
    depth = ROWS_AT_ONCE * (1 if count > target.latency else 4)
    vectors = min(_accumulators(work), ceil_div(count, strips))
    best = Passes(work.name(lane), lanes_for(extent(lane), target), depth, vectors, strips, tasks)
    yield best
    yield from (replace(best, vectors=n) for n in (1, 2, 4, 8) if n * strips <= count)
    yield from (replace(best, strips=n * strips) for n in (2, 4) if n * strips * vectors <= count)


def _along(work: Problem, lane: UOp, tasks: int) -> Iterator[Partials]:
    """Outputs that share an operand, as in a matrix-vector product, are made a few at a time."""
    nest, target = work.nest, work.context.target
    lanes, accumulators = lanes_for(extent(lane), target), _accumulators(work)
    alone = Partials(work.name(lane), lanes, min(accumulators, extent(lane) // lanes), tasks=tasks)
    moves = [move for move in map(strides, nest.term_reads) if lane in move]
    long = [axis for axis in _outer(nest, lane) if extent(axis) >= FEW_BANDS * accumulators]
    sharing = [axis for axis in long if any(axis not in move for move in moves)]
    if sharing and accumulators > 1:
        # The rows hide most of the latency already, so each needs fewer vectors of its own.
        alone, row = replace(alone, vectors=min(alone.vectors, 2)), work.name(sharing[-1])
        fetches = bool(streams(nest, sharing[-1], target))
        unroll = len(nest.fold_axes) > 1 and extent(lane) <= UNROLLED_VECTORS * lanes
        bands = replace(alone, row=row, unroll=unroll and _has_few_pairs(nest), prefetch=fetches)
        yield from (replace(bands, rows=n) for n in (accumulators, 2, 6))
    yield alone
    if long and not sharing:
        yield replace(alone, row=work.name(long[-1]), rows=2)


def _has_few_pairs(nest: Nest) -> bool:
    return sum(extent(axis) == 2 for axis in nest.fold_axes) <= 1


def _outer(nest: Nest, lane: UOp) -> list[UOp]:
    return in_memory_order((axis for axis in nest.axes if axis is not lane), nest.term_reads)


def _accumulators(work: Problem) -> int:
    """How many independent totals it takes to hide the latency of adding to one."""
    nest = work.nest
    term = sum(op_cost(u) for u in toposort(nest.roots[-1:]) if u.dtype is nest.total.dtype)
    return work.context.target.latency if term < DEAR_TERM else 1
