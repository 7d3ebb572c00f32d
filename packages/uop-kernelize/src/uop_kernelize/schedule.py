"""Turn each group into a kernel. Equal groups are scheduled once, and at opt level 2 by trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from uop_ir import Context, Kernel, UOp, substitute
from uop_kernelize.blocks import Blocks
from uop_kernelize.body import Job, Scheduled, write_body
from uop_kernelize.cost import MIN_PARALLEL_CYCLES
from uop_kernelize.describe import name_of, note_on
from uop_kernelize.layout import wanted_layouts
from uop_kernelize.product import Product
from uop_kernelize.rows import LANES, Group

# How many ways to block a kernel's contractions are timed at opt level 2.
SEARCH_WIDTH = 12


def schedule(
    groups: list[Group], blocks: Blocks, stored: Mapping[UOp, str], context: Context
) -> list[Kernel]:
    """A kernel for each group. Its args number blocks."""
    users = Counter(block for group in groups for block in {*group.reads, *group.writes})
    wanted = (wanted_layouts(nest) for group in groups for nest in group.nests)
    layouts = {b: layout for some in wanted for b, layout in some.items() if b in blocks.free}
    done: dict[Job, Scheduled] = {}
    kernels = []
    for group in groups:
        can_hide = group.tiling or not any(nest.axes for nest in group.nests)
        local = [b for b in group.writes if can_hide and b in blocks.free and users[b] == 1]
        shared = [
            block for block in dict.fromkeys(group.writes + group.reads) if block not in local
        ]
        names = {b: UOp.buffer(k, b.dtype, b.size) for k, b in enumerate(shared + local)}
        params, args = tuple(names[b] for b in shared), tuple(block.arg for block in shared)
        note = note_on(group, stored)
        if isinstance(ready := group.steps[0].work, Kernel):
            name, body = ready.name, tuple(substitute(ready.body, names))
        else:
            name = name_of(group)
            job = Job(
                tuple(nest.renamed(names) for nest in group.nests),
                group.tiling,
                tuple(names[block] for block in local),
                frozenset(
                    names[block]
                    for block in group.writes
                    if block in blocks.free and block not in layouts
                ),
                tuple((names[block], layouts[block]) for block in names if block in layouts),
            )
            if job not in done:
                done[job] = write_body(job, context, _best_variant(job, name, params, context))
            body, chosen = done[job]
            note = replace(note, unscheduled=partial(_unscheduled, job, name, params))
            layouts |= {block: chosen[names[block]] for block in shared if names[block] in chosen}
        kernels.append(Kernel(name, params, body, args, note))
    return kernels


def _unscheduled(job: Job, name: str, params: tuple[UOp, ...]) -> Kernel:
    return Kernel(name, params, write_body(job._replace(tiling=None), Context(opt=0)).body)


def _best_variant(job: Job, name: str, params: tuple[UOp, ...], context: Context) -> int:
    if context.opt < 2 or not context.target.vector_bytes:
        return 0
    if sum(nest.cycles for nest in job.nests if Product.of(nest)) < LANES * MIN_PARALLEL_CYCLES:
        return 0
    from uop_ir.driver.stopwatch import fastest

    def version(variant: int) -> Kernel:
        return Kernel(name, params, write_body(job, context, variant).body)

    return fastest(version, SEARCH_WIDTH, context)
