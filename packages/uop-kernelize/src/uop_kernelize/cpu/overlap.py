"""A fold that updates memory in place must finish each element exactly once.

Where a tile or a vector does not divide an axis, a schedule lets the last one overlap. That stores
some elements twice, and `p[i] = p[i] - total` would subtract twice. Such a fold stores
its totals, and a nest of its own then makes the update.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from uop_ir import Op, UOp
from uop_kernelize.fusion.rows import Group
from uop_kernelize.nests.blocks import Blocks, Step
from uop_kernelize.nests.nest import Nest, extent, flatten, volume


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


def finishing_apart(group: Group, overwritten: list[UOp], blocks: Blocks) -> Group:
    """The group, with the folds that write the `overwritten` blocks cut from their last steps."""

    def parts(step: Step) -> list[Step]:
        nest = step.work
        if not isinstance(nest, Nest) or nest.term is None or not {*overwritten} & {*step.writes}:
            return [step]
        cell = blocks.add(nest.total.dtype, volume(nest.axes)).at(flatten(nest.axes).node())
        fold = replace(nest, effects=(cell.store(nest.total),))
        finish = replace(nest, term=None, fold_axes=()).renamed({nest.total: cell.load()})
        return [replace(step, work=fold), replace(step, work=finish)]

    return replace(group, steps=tuple(part for step in group.steps for part in parts(step)))
