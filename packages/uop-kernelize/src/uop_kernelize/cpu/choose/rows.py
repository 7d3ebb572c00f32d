"""Schedules for a kernel that runs a tile of rows at a time. Fusion has sized the tile."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from uop_ir import Context, Op, UOp
from uop_kernelize.cpu.choose.scheduler import OTHER_TASK_COUNTS
from uop_kernelize.cpu.machine import VECTOR_SPEEDUP, is_worth_prefetching, tasks_for
from uop_kernelize.cpu.schedules import Rows
from uop_kernelize.fusion.rows import Tiling
from uop_kernelize.nests.cost import expression_cost
from uop_kernelize.nests.nest import Nest
from uop_kernelize.nests.product import Product

# The cycles a vector that make a nest long enough for prefetches to finish behind it. Fitted.
BUSY = 12


def row_candidates(
    nests: Sequence[Nest], tiling: Tiling, local: Sequence[UOp], context: Context
) -> list[Rows]:
    """Our choice, and then its rivals."""
    cycles = sum(nest.cycles for nest in nests) / VECTOR_SPEEDUP
    shared = {view.memory for nest in nests for view in nest.reads + nest.writes} - set(local)
    fetches = any(is_worth_prefetching(block, context.target) for block in shared)
    best = Rows(*tiling, prefetch=_busiest(nests) if fetches else None)
    if not context.target.threads:
        return [best, replace(best, prefetch=None)]
    best = replace(best, tasks=tasks_for(cycles))
    rivals = [replace(best, prefetch=None), *(replace(best, tasks=n) for n in OTHER_TASK_COUNTS)]
    return list(dict.fromkeys([best, *rivals]))


def _busiest(nests: Sequence[Nest]) -> int | None:
    """Which nest computes for long enough to hide the group's memory traffic, if any does.

    Contractions fetch for themselves, and a mask may skip the very steps that would fetch.
    """
    if any(Product.of(nest) or any(u.op is Op.CMPLT for u in nest.nodes) for nest in nests):
        return None
    number, nest = max(enumerate(nests), key=lambda entry: entry[1].cycles)
    return number if nest.term is None and expression_cost(nest.effects) >= BUSY else None
