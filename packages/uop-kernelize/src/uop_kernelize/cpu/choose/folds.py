"""Schedules for a fold that is not a contraction. The lanes hold either outputs or terms.

    across: each lane has its own output      along: the lanes share an output
        for k:                                    for k in steps of 32:
            vector l: sum[l] += x[k, l]               vector l: part[l] += x[k + l]
                                                  sum = part[0] + part[1] + ...

Whichever is chosen must keep the fold's order (see `nests/order.py`). Going across can keep any.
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
from uop_kernelize.nests.order import Way
from uop_kernelize.nests.pieces import ROWS_AT_ONCE

# A fold of up to this many terms, the taps of a 3 x 3 window, is written out.
UNROLLED_FOLD = 9
# A lane axis of up to this many vectors, such as a block of quantised weights, is written out.
UNROLLED_VECTORS = 8
# A term of this many cycles hides the latency of its addition by itself. Fitted.
DEAR_TERM = 8
# Cycles to join the lanes of a vector: three rounds of a shuffle and an addition.
HORIZONTAL = 12
# With partial results in scratch: the cycles more for each term, and to clear and join them all.
KEPT_IN_SCRATCH, JOINED_ACROSS = 1, 64
# So many vectors of outputs then keep their partial results in a quarter of the L1 cache.
VECTORS_ACROSS = 8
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
    if lane is None or (costs[lane] > scalar_cost and work.way is not Way.LANES):
        loops = plain(work)
        return iter([Passes(None, 1, ROWS_AT_ONCE, tasks=loops.tasks) if nest.has_runs else loops])
    tasks = tasks_for(costs[lane] * volume(nest.axes)) if work.has_threads and nest.axes else 1
    if lane in nest.fold_axes:
        return _along(work, lane, tasks)
    if work.way is Way.LANES:
        return _partials_across(work, lane, tasks)
    if volume(nest.fold_axes) <= 2 * ROWS_AT_ONCE and not nest.has_runs:
        return _across(work, lane, tasks)
    return _across_in_passes(work, lane, tasks)


def _costs(work: Problem) -> dict[UOp, float]:
    """For each axis that could go in the lanes, the cycles that one output would then take."""
    nest, target = work.nest, work.context.target
    reads, length = list(map(strides, nest.term_reads)), volume(nest.fold_axes)
    term, finish = expression_cost(nest.roots[-1:]), expression_cost(nest.effects)
    in_lanes = work.way is Way.LANES
    costs: dict[UOp, float] = {}
    for lane in (axis for axis in reversed(nest.axes) if axis not in nest.steering):
        vector = length * (term + access_cost(reads, lane, target)) + finish
        vector += in_lanes * (length * KEPT_IN_SCRATCH + JOINED_ACROSS)
        costs[lane] = (vector + write_cost(work, lane)) * vectors_in(lane, target) / extent(lane)
    for lane in nest.fold_axes[-1:] if in_lanes else nest.fold_axes[::-1] * (work.way is Way.ANY):
        row = vectors_in(lane, target) * (term + access_cost(reads, lane, target))
        costs[lane] = length // extent(lane) * row + HORIZONTAL + finish
    return costs


def _across(work: Problem, lane: UOp, tasks: int) -> Iterator[Loops]:
    """A short fold, such as a pooling window: each vector of outputs is finished in a register."""
    nest = work.nest
    update = nest.accumulate(UOp.alloc(0, nest.total.dtype, 1).at(0))
    short = volume(nest.fold_axes) <= UNROLLED_FOLD and expression_cost([update]) <= 2 * DEAR_TERM
    order = work.names([*_outer(nest, lane), lane, *nest.fold_axes])
    lanes = lanes_for(extent(lane), work.context.target, work.lane_bytes)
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
    depth = ROWS_AT_ONCE * (1 if count > target.latency or nest.has_runs else 4)
    vectors = min(_accumulators(work), ceil_div(count, strips))
    best = Passes(work.name(lane), lanes_for(extent(lane), target), depth, vectors, strips, tasks)
    yield best
    yield from (replace(best, vectors=n) for n in (1, 2, 4, 8) if n * strips <= count)
    yield from (replace(best, strips=n * strips) for n in (2, 4) if n * strips * vectors <= count)


def _along(work: Problem, lane: UOp, tasks: int) -> Iterator[Partials]:
    """Outputs that share an operand, as in a matrix-vector product, are made a few at a time."""
    nest, target = work.nest, work.context.target
    alone, accumulators = _partials(work, lane, tasks), _accumulators(work)
    lanes = alone.lanes
    moves = [move for move in map(strides, nest.term_reads) if lane in move]
    long = [axis for axis in _outer(nest, lane) if extent(axis) >= FEW_BANDS * accumulators]
    long = [axis for axis in long if axis not in nest.steering]
    sharing = [axis for axis in long if any(axis not in move for move in moves)]
    if sharing and accumulators > 1:
        # The rows hide most of the latency already, so each needs fewer vectors of its own.
        if work.way is Way.ANY:
            alone = replace(alone, vectors=min(alone.vectors, 2))
        row, fetches = work.name(sharing[-1]), bool(streams(nest, sharing[-1], target))
        unroll = len(nest.fold_axes) > 1 and extent(lane) <= UNROLLED_VECTORS * lanes
        bands = replace(alone, row=row, unroll=unroll and _has_few_pairs(nest), prefetch=fetches)
        yield from (
            replace(bands, rows=n) for n in (accumulators * 2 // max(alone.vectors, 2), 2, 6)
        )
    yield alone
    if long and not sharing:
        yield replace(alone, row=work.name(long[-1]), rows=2)


def _partials(work: Problem, lane: UOp, tasks: int) -> Partials:
    """The partial results that the fold's order asks for, less those that no term would reach."""
    order, size, accumulators = work.nest.order, extent(lane), _accumulators(work)
    if order is None or order.way is not Way.LANES:
        lanes = lanes_for(size, work.context.target, work.lane_bytes)
        # Such a fold mostly checks indices. More vectors would only make it longer to compile.
        is_of_indices = work.nest.total.dtype.is_int and work.lane_bytes == 8
        vectors = min(1 if is_of_indices else accumulators, size // lanes)
        return Partials(work.name(lane), lanes, vectors, tasks=tasks)
    reach = 1 << (size - 1).bit_length()
    lanes = min(order.lanes, reach)
    vectors = min(order.vectors, reach // lanes)
    rolled = accumulators == 1 and size > 2 * vectors * lanes
    return Partials(work.name(lane), lanes, vectors, tasks=tasks, rolled=rolled)


def _partials_across(work: Problem, row: UOp, tasks: int) -> Iterator[Partials]:
    """The same order when terms lie side by side along an output axis, as in channels-last."""
    lanes = lanes_for(extent(row), work.context.target)
    best = replace(_partials(work, work.nest.fold_axes[-1], tasks), row=work.name(row), across=True)
    count = vectors_in(row, work.context.target)
    vectors = min(ceil_div(count, ceil_div(count, VECTORS_ACROSS)), extent(row) // lanes)
    return (replace(best, rows=n * lanes, rolled=True) for n in dict.fromkeys((vectors, 1)))


def _has_few_pairs(nest: Nest) -> bool:
    return sum(extent(axis) == 2 for axis in nest.fold_axes) <= 1


def _outer(nest: Nest, lane: UOp) -> list[UOp]:
    return in_memory_order((axis for axis in nest.axes if axis is not lane), nest.term_reads)


def _accumulators(work: Problem) -> int:
    """How many independent totals it takes to hide the latency of adding to one."""
    nest = work.nest
    term = sum(op_cost(u) for u in toposort(nest.roots[-1:]) if u.dtype is nest.total.dtype)
    return work.context.target.latency if term < DEAR_TERM else 1
