"""Schedules for a nest with no fold: the cheapest axis goes in the vector lanes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from uop_ir import Op, Target, UOp
from uop_kernelize.cpu.machine import lanes_for, tasks_for
from uop_kernelize.cpu.schedules import Loops, Schedule, Squares
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.access import in_memory_order, strides
from uop_kernelize.nests.cost import ceil_div, expression_cost
from uop_kernelize.nests.nest import extent, volume

# Cycles for a vector that is transposed in a square: an 8 x 8 square takes 24 shuffles.
TRANSPOSED = 3.0
# Cycles for each lane of a vector that is put together one element at a time. Fitted.
GATHERED = 1.5
# Cycles for a vector that is read backwards, or from every other element: loads and a shuffle.
SHUFFLED_STEPS, SHUFFLED = (-1, 2), 2.0
# A store lane by lane is a little dearer than such a load, so that a tie goes to contiguous stores.
SCATTER_PENALTY = 1.1
# Cycles a vector that a later reader may spend on undoing a layout that is not row-major. The
# readers of an image mostly follow it, but a transposed matrix is nearly always undone. Fitted.
UNUSUAL_LAYOUT, TRANSPOSED_MATRIX = 1.0, 3 * TRANSPOSED
# A square of fewer lanes than the narrowest register has takes no fewer shuffles than gathering.
NARROWEST_SQUARE = 4


def elementwise_candidates(work: Problem) -> Iterator[Schedule]:
    nest = work.nest
    cost, lane = best_lane(work)
    outer = in_memory_order((axis for axis in nest.axes if axis is not lane), nest.writes)
    tasks = tasks_for(cost * volume(nest.axes)) if work.has_threads else 1
    if lane is None:
        yield Loops(work.names(outer), tasks=tasks)
        return
    lanes = lanes_for(extent(lane), work.context.target, work.lane_bytes)
    if (row := _row_to_transpose(work, outer, lane, lanes)) is not None:
        yield Squares(work.name(row), work.name(lane), lanes, tasks)
    plain = Loops(work.names([*outer, lane]), work.name(lane), lanes, tasks=tasks)
    yield from with_more_vectors(plain, extent(lane))


def with_more_vectors(schedule: Loops, size: int) -> Iterator[Loops]:
    """The schedule, and the same with longer steps along a lane axis of this size."""
    return (replace(schedule, vectors=n) for n in (1, 2, 4) if n * schedule.lanes <= size)


def best_lane(work: Problem) -> tuple[float, UOp | None]:
    """The cycles an element with the best axis in the lanes, and that axis; None if it is none."""
    nest, target = work.nest, work.context.target
    arithmetic = expression_cost(nest.effects)
    reads = [strides(view) for view in nest.reads]
    options: list[tuple[float, UOp | None]] = []
    for lane in reversed(nest.axes):
        moves = access_cost(reads, lane, target, nest.axes) + write_cost(work, lane)
        options.append(((arithmetic + moves) * vectors_in(lane, target) / extent(lane), lane))
    return min([*options, (arithmetic, None)], key=lambda option: option[0])


def vectors_in(lane: UOp, target: Target) -> int:
    return ceil_div(extent(lane), lanes_for(extent(lane), target))


def access_cost(
    accesses: Iterable[Mapping[UOp, int]], lane: UOp, target: Target, others: Iterable[UOp] = ()
) -> float:
    """The extra cycles a vector for the accesses that are not contiguous along `lane`.

    One that is contiguous along one of the `others` can be transposed.
    """
    lanes = lanes_for(extent(lane), target)
    wide = [axis for axis in others if extent(axis) >= lanes]

    def cost(steps: Mapping[UOp, int]) -> float:
        if steps[lane] in SHUFFLED_STEPS:
            return SHUFFLED
        return TRANSPOSED if 1 in map(steps.get, wide) else GATHERED * lanes

    return sum(cost(steps) for steps in accesses if steps.get(lane, 0) not in (0, 1))


def write_cost(work: Problem, lane: UOp) -> float:
    """The extra cycles a vector for a nest's writes, with the best layouts that they can take."""
    cost, target = 0.0, work.context.target
    for view in work.nest.writes:
        if (layout := work.layouts.layout_for(view, lane)) is None:
            scattered = strides(view).get(lane, 0) not in (0, 1)
            cost += scattered * SCATTER_PENALTY * GATHERED * lanes_for(extent(lane), target)
        elif layout.stride > 1 and view.memory.op is Op.BUFFER:
            cost += UNUSUAL_LAYOUT if len(work.nest.axes) > 2 else TRANSPOSED_MATRIX
    return cost


def _row_to_transpose(work: Problem, outer: list[UOp], lane: UOp, lanes: int) -> UOp | None:
    """An axis along which some operand is contiguous, though it is not along the lanes."""

    def fits(axis: UOp) -> bool:
        """Squares that overlapped would apply an update twice."""
        return extent(axis) % lanes == 0 if work.nest.updates_in_place else extent(axis) >= lanes

    if lanes < NARROWEST_SQUARE or not fits(lane):
        return None
    awkward = (steps for steps in map(strides, work.nest.reads) if steps.get(lane, 0) not in (0, 1))
    rows = (axis for steps in awkward for axis in outer if steps.get(axis) == 1)
    return next(filter(fits, rows), None)
