"""Our scheduler stage: list a nest's candidates, and take the one that the models put first."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from uop_ir import Context
from uop_kernelize.cpu.choose.elementwise import elementwise_candidates
from uop_kernelize.cpu.choose.folds import fold_candidates
from uop_kernelize.cpu.choose.plain import plain
from uop_kernelize.cpu.choose.tiles import tile_candidates
from uop_kernelize.cpu.machine import MAX_TASKS, is_tuned
from uop_kernelize.cpu.schedules import Schedule
from uop_kernelize.cpu.work import Problem, Work
from uop_kernelize.nests.order import Way

# For a search: so few tasks that each thread keeps to its own memory, and many small ones.
OTHER_TASK_COUNTS = (1, 8, MAX_TASKS)


def schedule(work: Work, context: Context, /) -> Schedule:
    """The schedule that our cost models choose."""
    return next(_by_kind(_problem(work, context)))


def candidates(work: Work, context: Context, /) -> list[Schedule]:
    """Our choice, and then the rivals that a search times against it.

    They all give the same bits, in fast numerics too, and leave their results in the same layout.
    """
    problem = _problem(work, context)
    best, *others = _by_kind(problem)
    counts = OTHER_TASK_COUNTS if problem.has_threads and work.axes else ()
    return list(dict.fromkeys([best, *(replace(best, tasks=n) for n in counts), *others]))


def _by_kind(work: Problem) -> Iterator[Schedule]:
    if not is_tuned(work.context):
        return iter([plain(work)])
    if work.columns and work.way not in (Way.RUNS, Way.LANES):
        return tile_candidates(work)
    return elementwise_candidates(work) if work.nest.term is None else fold_candidates(work)


def _problem(work: Work, context: Context) -> Problem:
    if not isinstance(work, Problem):
        raise TypeError(f"expected the Work that a scheduler is given, found {work!r:.80}")
    return Problem(work.nest, context, work.layouts, work.in_task, work.limited)
