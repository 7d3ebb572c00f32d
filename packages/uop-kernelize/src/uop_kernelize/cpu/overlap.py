"""A fold that updates memory in place must finish each element exactly once.

Where a tile or a vector does not divide an axis, a schedule lets the last one overlap. That stores
some elements twice, and `p[i] = p[i] - total` would subtract twice. Such a fold reads a copy.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from uop_ir import Op, UOp
from uop_kernelize.fusion.rows import Group
from uop_kernelize.nests.blocks import Blocks, Step
from uop_kernelize.nests.nest import Nest, copying, extent


def updated_by_folds(group: Group) -> list[UOp]:
    """The blocks that one of the group's folds both reads and writes."""
    folds = (nest for nest in group.nests if nest.term is not None)
    return [view.memory for nest in folds for view in nest.writes if view in nest.reads]


def stores_into(block: UOp, body: Iterable[UOp]) -> int:
    """The most elements that the statements can store into `block`, counting repeats."""
    return sum(
        extent(u.src[-1]) * stores_into(block, u.src[:-1])
        if u.op is Op.END
        else u.op is Op.STORE and u.memory is block
        for u in body
    )


def on_copies(group: Group, overwritten: list[UOp], blocks: Blocks) -> list[Group]:
    """Groups that copy the `overwritten` blocks, and then `group`, whose folds read the copies."""
    copies = {block: blocks.add(block.dtype, block.size) for block in overwritten}

    def reading_copies(step: Step) -> Step:
        nest = step.work
        assert isinstance(nest, Nest)
        views = (view for view in nest.writes if view.memory in copies)
        loads = {view.load(): copies[view.memory].at(view.src[1]).load() for view in views}
        return replace(step, work=nest.renamed(loads))

    saving = [Group((Step(copying(*pair), ()),)) for pair in copies.items()]
    return [*saving, replace(group, steps=tuple(map(reading_copies, group.steps)))]
