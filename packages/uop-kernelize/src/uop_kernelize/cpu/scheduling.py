"""One nest's way to statements: tidy it, ask the scheduler, check the answer, and emit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from uop_ir import Op, StageError, UOp, stage, stage_name
from uop_kernelize.cpu.choose import scheduler as ours
from uop_kernelize.cpu.choose.elementwise import best_lane
from uop_kernelize.cpu.emit.loops import emit_loops, emit_squares
from uop_kernelize.cpu.emit.partials import emit_partials
from uop_kernelize.cpu.emit.passes import emit_passes
from uop_kernelize.cpu.emit.tiles import emit_tiles
from uop_kernelize.cpu.legal import why_illegal
from uop_kernelize.cpu.machine import is_tuned
from uop_kernelize.cpu.schedules import Loops, Partials, Passes, Schedule, Squares, Tiles
from uop_kernelize.cpu.work import Problem
from uop_kernelize.cpu.writer import Body, Writer
from uop_kernelize.nests.nest import ZERO, Nest
from uop_kernelize.nests.order import rounded
from uop_kernelize.nests.reshaping import axis_limits, coalesce, partition, refine

# A nest is cut where its masks change, into at most so many parts, and so many nodes in all. The
# edges of a padded image take nine parts; past that, the C compiler's time outweighs the masks'.
MOST_PARTS, MOST_NODES = 12, 1000

_EMITTERS: dict[type, Callable[[Problem, Any, Writer], Body]] = {
    Loops: emit_loops,
    Squares: emit_squares,
    Passes: emit_passes,
    Partials: emit_partials,
    Tiles: emit_tiles,
}


class Scheduling:
    """Schedules the nests of one kernel, and keeps a line of text for each.

    Where the choice is ours, `variant` 0 takes our best candidate, and the others its rivals.
    """

    def __init__(self, variant: int = 0) -> None:
        self.variant, self.scheduler = variant, stage("scheduler")
        self.lines: list[str] = []

    def write(self, nest: Nest, writer: Writer) -> Body:
        body: Body = []
        for work in map(writer.problem, _tidy_parts(writer.layouts.apply(nest), writer)):
            schedule = self._theirs(work) or self._ours(work)
            self.lines.append(f"{work}: {schedule}")
            body += emit(work, schedule, writer)
            writer.limits.clear()
        is_needed = axis_limits(nest).get(ZERO)
        return body if is_needed is None or not writer.in_task else writer.when(is_needed, body)

    def _ours(self, work: Problem) -> Schedule:
        if not self.variant:
            return ours.schedule(work, work.context)
        rivals = ours.candidates(work, work.context)
        return rivals[self.variant % len(rivals)]

    def _theirs(self, work: Problem) -> Schedule | None:
        """The answer of a swapped scheduler, if there is one and it has one.

        It is not asked about pieces of unequal lengths, which only some schedules could take.
        """
        if self.scheduler is ours.schedule or work.nest.steering:
            return None
        try:
            schedule: Schedule | None = self.scheduler(work, work.context)
        except Exception as error:
            error.add_note(f"raised in the scheduler {stage_name('scheduler')}, for {work}")
            raise
        if schedule is not None and (reason := why_illegal(schedule, work)):
            who, found = f"the scheduler {stage_name('scheduler')}", f"{schedule!r:.400}"
            raise StageError(f"{who} broke a rule: {reason}: {found}, for {work}")
        return schedule


def emit(work: Problem, schedule: Schedule, writer: Writer) -> Body:
    for axis, count in axis_limits(work.nest).items():
        writer.limit(axis, count)
    if work.context.numerics == "fast" and work.nest.updates_in_place:
        effects = tuple(map(_unfused, work.nest.effects))
        work = writer.problem(replace(work.nest, effects=effects))
    return _EMITTERS[type(schedule)](work, schedule, writer)


def _unfused(effect: UOp) -> UOp:
    """An update must round as it would if its result had memory of its own."""
    is_sum = effect.op is Op.STORE and effect.src[1].op is Op.ADD and effect.src[1].dtype.is_float
    return effect.src[0].store(rounded(effect.src[1])) if is_sum else effect


def write_chore(nest: Nest, writer: Writer) -> Body:
    """A nest that is part of another's schedule always gets our choice."""
    works = map(writer.problem, _tidy_parts(nest, writer))
    return [s for work in works for s in emit(work, ours.schedule(work, work.context), writer)]


def _tidy_parts(nest: Nest, writer: Writer) -> list[Nest]:
    """Nests that together do the same, with as few axes, divisions and masks as can be had."""
    context, ids = writer.context, writer.ids
    if not is_tuned(context):
        return [coalesce(nest, ids) if context.opt else nest]
    nest = refine(nest, ids)
    if nest.term is not None:
        return [coalesce(nest, ids)]
    if writer.layouts.open.intersection(nest.nodes):  # all the parts must agree on one layout
        nest = coalesce(nest, ids)
        nest = writer.layouts.settle(nest, best_lane(writer.problem(nest))[1])
    parts = partition(nest, ids, min(MOST_NODES // len(nest.nodes), MOST_PARTS))
    return [coalesce(refine(part, ids), ids) for part in parts]
