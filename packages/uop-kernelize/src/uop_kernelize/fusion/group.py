"""Decide which steps share a kernel, and the order in which the kernels run."""

from __future__ import annotations

from collections import Counter

from uop_ir import Context, UOp
from uop_kernelize.fusion.budget import Budget
from uop_kernelize.fusion.dag import dependencies, in_order
from uop_kernelize.fusion.frames import write_into_frames
from uop_kernelize.fusion.in_place import write_in_place
from uop_kernelize.fusion.recompute import group_with_copies
from uop_kernelize.fusion.rows import Group
from uop_kernelize.fusion.siblings import merge_siblings
from uop_kernelize.nests.blocks import Blocks, Step, size_in_bytes
from uop_kernelize.nests.nest import Nest

# The most nodes that small steps may bring into one kernel. The C compiler slows on longer ones.
MAX_BATCH_NODES = 600
# In portable C, loops that occur this often are one function, alone or in equal batches.
# With fewer, the calls take as much text as they save.
MANY_REPEATS = 3


def group(steps: list[Step], blocks: Blocks, context: Context, budget: Budget) -> list[Group]:
    if context.opt == 0:
        return write_in_place(_each_alone(steps), blocks)
    steps = merge_siblings(steps, blocks, budget)
    groups = group_with_copies(steps, blocks, budget) if budget.tiles else _each_alone(steps)
    if budget.tiles:
        groups = write_into_frames(groups, blocks)
    groups = _free_memory_early(write_in_place(groups, blocks), blocks)
    batches = _batch_small(groups, budget, apart=set())
    if context.portable:
        shared = {step for batch in _repeated(batches) for step in batch.steps}
        unshared = [group for group in groups if group.steps[0] not in shared]
        if apart := _repeated(unshared):
            return _batch_small(groups, budget, apart)
    return batches


def _each_alone(steps: list[Step]) -> list[Group]:
    return [Group((step,)) for step in steps]


def _repeated(groups: list[Group]) -> set[Group]:
    """The groups with loops that many others equal, but for the blocks that they work on."""

    def form(group: Group) -> tuple[Nest, ...]:
        blocks = dict.fromkeys(group.writes + group.reads)
        names = {b: UOp.buffer(k, b.dtype, b.size) for k, b in enumerate(blocks)}
        return tuple(nest.renamed(names) for nest in group.nests)

    forms = {g: form(g) for g in groups if any(nest.axes or nest.fold_axes for nest in g.nests)}
    counts = Counter(forms.values())
    return {group for group, nests in forms.items() if counts[nests] >= MANY_REPEATS}


def _free_memory_early(groups: list[Group], blocks: Blocks) -> list[Group]:
    """Run a kernel that shrinks temporaries as soon as it can run, while they are still in cache.

    A weight's gradient, for one, then follows the activations' gradient that it is made from.
    """

    def shrinks(group: Group) -> bool:
        read, written = (
            sum(size_in_bytes(block) for block in touched if blocks.is_temporary(block))
            for touched in (set(group.reads) - set(group.writes), group.writes)
        )
        return 2 * written < read

    urgent = set(filter(shrinks, groups))
    return [vertex.item for vertex in in_order(dependencies(groups), urgent.__contains__)]


def _batch_small(groups: list[Group], budget: Budget, apart: set[Group]) -> list[Group]:
    """Let neighbours that are too small for threads share a kernel, which saves calls and code."""
    batches: list[list[Group]] = []
    room = 0
    for group in groups:
        small = group.tiling is None and not any(step.alone for step in group.steps)
        small = small and group not in apart
        small = small and sum(nest.cycles for nest in group.nests) < budget.small_cycles
        size = sum(len(nest.nodes) for nest in group.nests)
        if small and size <= room:
            batches[-1].append(group)
            room -= size
        else:
            batches.append([group])
            room = MAX_BATCH_NODES - size if small else 0
    return [
        batch[0] if len(batch) == 1 else Group(tuple(s for g in batch for s in g.steps))
        for batch in batches
    ]
