"""Turn each group into a kernel. Equal groups are scheduled once, and at opt level 2 by trial."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import uop_ir
from uop_ir import Context, Kernel, UOp, substitute
from uop_kernelize.cpu.body import Job, Scheduled, write_body
from uop_kernelize.cpu.describe import name_of, note_on
from uop_kernelize.cpu.layout import Layout, wanted_layouts
from uop_kernelize.cpu.machine import MIN_PARALLEL_CYCLES, VECTOR_SPEEDUP, is_tuned
from uop_kernelize.cpu.overlap import finishing_apart, stores_into, updated_by_folds
from uop_kernelize.fusion.rows import Group
from uop_kernelize.nests.blocks import Blocks

# How many variants of a kernel are timed at opt level 2. Each costs a C function to compile.
SEARCH_WIDTH = 16
# A kernel with fewer scalar cycles ends within microseconds, and a timing of it is mostly noise.
SEARCHED_CYCLES = VECTOR_SPEEDUP * MIN_PARALLEL_CYCLES


def make_kernels(
    groups: list[Group], blocks: Blocks, stored: Mapping[UOp, str], context: Context
) -> Iterator[Kernel]:
    """A kernel for each group, as soon as it is scheduled. Its args number blocks."""
    users = Counter(block for group in groups for block in {*group.reads, *group.writes})
    movable = blocks.free - blocks.staged.keys() if is_tuned(context) else set()
    wanted = (wanted_layouts(nest, blocks.staged) for group in groups for nest in group.nests)
    layouts = {b: layout for some in wanted for b, layout in some.items() if b in movable}
    done: dict[Job, Scheduled] = {}
    todo = groups[::-1]
    while todo:
        group = todo.pop()
        # A temporary that no other kernel uses can be scratch, if it is a tile or a few scalars.
        can_hide = group.tiling or not any(nest.axes for nest in group.nests)
        local = [b for b in group.writes if can_hide and b in blocks.free and users[b] == 1]
        shared = [b for b in dict.fromkeys(group.writes + group.reads) if b not in local]
        names = {b: UOp.buffer(k, b.dtype, b.size) for k, b in enumerate(shared + local)}
        params, args = tuple(names[b] for b in shared), tuple(block.arg for block in shared)
        note = note_on(group, stored)
        if isinstance(ready := group.steps[0].work, Kernel):
            name, body = ready.name, tuple(substitute(ready.body, names))
        else:
            name, job = name_of(group), _job(group, names, local, movable, layouts)
            if job not in done:
                done[job] = write_body(job, context, _best_variant(job, name, params, context))
            body, chosen, schedules = done[job]
            if twice := [
                b for b in updated_by_folds(group) if stores_into(names[b], body) > b.size
            ]:
                todo.append(finishing_apart(group, twice, blocks))
                continue
            unscheduled = partial(_unscheduled, job, name, params)
            note = replace(note, schedules=schedules, unscheduled=unscheduled)
            layouts |= {block: chosen[names[block]] for block in shared if names[block] in chosen}
        yield Kernel(name, params, body, args, note)


def _job(
    group: Group,
    names: dict[UOp, UOp],
    local: list[UOp],
    movable: set[UOp],
    layouts: dict[UOp, Layout],
) -> Job:
    return Job(
        nests=tuple(nest.renamed(names) for nest in group.nests),
        tiling=group.tiling,
        local=tuple(names[block] for block in local),
        open=frozenset(names[b] for b in group.writes if b in movable and b not in layouts),
        layouts=tuple((names[block], layouts[block]) for block in names if block in layouts),
    )


def _unscheduled(job: Job, name: str, params: tuple[UOp, ...]) -> Kernel:
    plain = job._replace(tiling=None, open=frozenset(), layouts=())
    with uop_ir.options(scheduler="default"):
        return Kernel(name, params, write_body(plain, Context(opt=0)).body)


def _best_variant(job: Job, name: str, params: tuple[UOp, ...], context: Context) -> int:
    cycles = sum(nest.cycles for nest in job.nests)
    if context.opt < 2 or not is_tuned(context) or cycles < SEARCHED_CYCLES:
        return 0

    def version(variant: int) -> Kernel:
        return Kernel(name, params, write_body(job, context, variant).body)

    return uop_ir.fastest(version, SEARCH_WIDTH, context)
