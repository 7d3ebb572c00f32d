"""Whether a schedule can be applied to a nest. One that can changes no bit in exact numerics."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from uop_kernelize.cpu.schedules import Loops, Partials, Passes, Squares, Tiles
from uop_kernelize.cpu.work import Problem

# No register is wider than 64 bytes, and so none has more lanes.
MOST_LANES = 64
# A statement is written out at most this many times. No machine has an eighth as many registers,
# and the C compiler's time grows faster than the text.
MOST_UNROLLED = 256

Reasons = Iterator[str]


def why_illegal(schedule: object, work: Problem) -> str | None:
    """The first reason why `schedule` does not suit `work`, or None if it does."""
    if (rules := _RULES.get(type(schedule))) is None:
        return f"a schedule is one of {', '.join(kind.__name__ for kind in _RULES)}, or None"
    return next(_fields(schedule, work), None) or next(rules(schedule, work), None)


def _fields(schedule: Any, work: Problem) -> Reasons:
    """Each field on its own must be what its annotation says."""
    names = [*work.axes, *work.fold_axes]
    for field in fields(schedule):
        value, kind = getattr(schedule, field.name), str(field.type)
        if value is None and kind.endswith("None"):
            continue
        if kind == "bool" and not isinstance(value, bool):
            yield f"`{field.name}` is True or False"
        elif kind.startswith("int") and (type(value) is not int or value < 1):
            yield f"`{field.name}` is a Python int of 1 or more"
        elif kind.startswith("str") and not (isinstance(value, str) and value in names):
            yield f"`{field.name}` names one of the axes {names}"
        elif kind.startswith("tuple") and not (
            isinstance(value, tuple) and all(name in names for name in value)
        ):
            yield f"`{field.name}` is a tuple of names from {names}"
    if schedule.lanes.bit_count() != 1 or schedule.lanes > MOST_LANES:
        yield f"`lanes` is a power of two, up to {MOST_LANES}"


def _loops(schedule: Loops, work: Problem) -> Reasons:
    order, lane = schedule.order, schedule.lane
    if sorted(order) != sorted(work.sizes):
        yield f"`order` names each of {list(work.sizes)} once"
    if not work.may_reorder and tuple(a for a in order if a in work.fold_axes) != work.fold_axes:
        yield f"exact numerics keep the fold's axes in the order {work.fold_axes}"
    if schedule.tasks > 1 and order and order[0] in work.fold_axes:
        yield f"threads would race on the totals, as the outermost loop, {order[0]}, is of the fold"
    if lane is None and schedule.lanes * schedule.vectors > 1:
        yield "`lanes` and `vectors` need a `lane`"
    if lane is not None:
        yield from _lanes_hold_outputs(lane, work)
        yield from _fits(lane, schedule.lanes * schedule.vectors, work)
    if lane in schedule.unroll:
        yield "the lane axis is unrolled by `vectors`, not by `unroll`"
    yield from _unrolls(schedule.vectors * math.prod(work.sizes[a] for a in set(schedule.unroll)))


def _squares(schedule: Squares, work: Problem) -> Reasons:
    if work.nest.term is not None:
        yield "Squares is for a nest with no fold"
    sides = (work.sizes[schedule.row], work.sizes[schedule.lane])
    if work.nest.updates_in_place and any(size % schedule.lanes for size in sides):
        yield "these squares would overlap, and this nest would then update an element twice"
    if schedule.row == schedule.lane:
        yield "`row` and `lane` are two different axes"
    yield from _fits(schedule.row, schedule.lanes, work)
    yield from _fits(schedule.lane, schedule.lanes, work)


def _passes(schedule: Passes, work: Problem) -> Reasons:
    if work.nest.term is None:
        yield "Passes is for a nest with a fold"
    if schedule.lane is None and schedule.lanes * schedule.vectors * schedule.strips > 1:
        yield "`lanes`, `vectors` and `strips` need a `lane`"
    if schedule.lane is not None:
        yield from _lanes_hold_outputs(schedule.lane, work)
        yield from _fits(schedule.lane, schedule.lanes, work)
    yield from _unrolls(schedule.vectors)


def _partials(schedule: Partials, work: Problem) -> Reasons:
    if schedule.lane not in work.fold_axes:
        yield "the lanes of Partials hold terms, so `lane` is an axis of the fold"
    if not work.may_reorder:
        yield "terms in the lanes change the order of the fold, which exact numerics forbid"
    if schedule.row in work.fold_axes or (schedule.row is None and schedule.rows > 1):
        yield "`rows` are taken along `row`, which is an output axis"
    if schedule.row is not None:
        yield from _fits(schedule.row, schedule.rows, work)
    if schedule.prefetch and schedule.row is None:
        yield "`prefetch` fetches a band of rows, so it needs a `row`"
    if schedule.across and (schedule.row is None or schedule.unroll):
        yield "`across` puts a `row` in the lanes, and writes nothing out"
    vectors = 0 if schedule.across else schedule.vectors
    if schedule.unroll:
        pairs = sum(work.sizes[axis] == 2 for axis in work.fold_axes if axis != schedule.lane)
        vectors = work.sizes[schedule.lane] // schedule.lanes * 2**pairs
    yield from _unrolls(schedule.rows * vectors)


def _tiles(schedule: Tiles, work: Problem) -> Reasons:
    if not work.columns:
        yield "Tiles is for a contraction, and nothing that this nest reads can be reused"
    if schedule.lane not in work.rows + work.columns:
        yield f"`lane` is an axis of one side: one of {work.rows + work.columns}"
    terms = [work.sizes[axis] for axis in work.fold_axes]
    if schedule.strips and (schedule.depth or math.prod(terms)) < math.prod(terms):
        yield "a strip is finished in one go, so with `strips` the `depth` is the whole fold"
    if schedule.turn_rows and not schedule.pack_rows:
        yield "rows are turned as they are packed, so `turn_rows` needs `pack_rows`"
    written_out = terms[-1] if schedule.unroll and len(terms) > 1 else 1
    yield from _unrolls(schedule.rows * schedule.vectors * written_out)


def _lanes_hold_outputs(lane: str, work: Problem) -> Reasons:
    if lane not in work.axes:
        yield f"the lanes would race on one total, as {lane} is of the fold; see Partials"


def _fits(axis: str, step: int, work: Problem) -> Reasons:
    if step > work.sizes[axis]:
        yield f"a step of {step} does not fit in {axis}, whose size is {work.sizes[axis]}"


def _unrolls(count: int) -> Reasons:
    if count > MOST_UNROLLED:
        yield f"it writes a statement out {count} times, and the limit is {MOST_UNROLLED}"


_RULES: dict[type, Callable[[Any, Problem], Reasons]] = {
    Loops: _loops,
    Squares: _squares,
    Passes: _passes,
    Partials: _partials,
    Tiles: _tiles,
}
