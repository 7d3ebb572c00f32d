"""The textbook schedule: one loop for each axis, with the fold innermost."""

from __future__ import annotations

from uop_ir import Op, UOp
from uop_kernelize.cpu.machine import tasks_for
from uop_kernelize.cpu.schedules import Loops
from uop_kernelize.cpu.work import Problem
from uop_kernelize.nests.nest import volume

# The `.uir` language asks that portable C have no loop for a copy of up to this many elements.
SHORT_COPY = 32


def plain(work: Problem) -> Loops:
    nest, context = work.nest, work.context
    copies = nest.term is None and all(map(_is_copy, nest.effects))
    if context.portable and copies and volume(nest.axes) <= SHORT_COPY:
        return Loops(work.axes, unroll=work.axes)
    shared = work.has_threads and context.opt > 0 and work.axes
    return Loops(work.axes + work.fold_axes, tasks=tasks_for(nest.cycles) if shared else 1)


def _is_copy(effect: UOp) -> bool:
    return effect.op is Op.STORE and effect.src[1].op in (Op.LOAD, Op.CONST)
