"""Compute a bulky value again for each of its readers, so that it is never stored whole.

    p[i, j] = exp(q[i] . k[j] - m[i])           for each tile of i:  p[i, :], then y[i]
    y[i]    = sum over j of p[i, j] * v[j]  ->  ...
    ...                                         for each tile of j:  p[:, j], then dv[j]
    dv[j]   = sum over i of p[i, j] * dy[i]

A block is bulky if it dwarfs what it is made from, as the scores of long attention do. A tile of
rows hides such a block only from the readers that share its kernel. So every other reader gets a
copy of the nests that make it, in the order in which it reads, and shares a kernel with those.
"""

from __future__ import annotations

import itertools
from dataclasses import replace

from uop_ir import Linear, Op, UOp
from uop_kernelize.fusion.budget import Budget
from uop_kernelize.fusion.rows import Group, footprint, group_by_rows
from uop_kernelize.fusion.siblings import on_axes_of, without_dead_stores
from uop_kernelize.nests.blocks import Blocks, Step, size_in_bytes
from uop_kernelize.nests.nest import Nest, extent, flatten, new_axis, volume
from uop_kernelize.nests.reshaping import refine

# A bulky block has this many times the elements of its operands, and more than this many.
# For a smaller one, the memory saved is not worth the products that are done again.
BULK, FEWEST = 32, 1 << 22


def group_with_copies(steps: list[Step], blocks: Blocks, budget: Budget) -> list[Group]:
    """The steps in groups of rows, with copies of some if that stores fewer bulky blocks."""
    makers = _makers(steps, blocks)
    groups = group_by_rows(steps, blocks, budget, set(makers))
    if not (stored := _bytes_between(groups, set(makers))):
        return groups
    copier = _Copier(makers, blocks)
    for group in groups:
        copier.add_group(group)
    bulky = {*makers, *copier.copies.values()}
    others = group_by_rows(without_dead_stores(copier.steps, blocks), blocks, budget, bulky)
    return others if _bytes_between(others, bulky) < stored else groups


def _makers(steps: list[Step], blocks: Blocks) -> dict[UOp, Step]:
    """For each bulky block, a step that makes it alone, and could do so at any later time."""
    last_write = {block: k for k, step in enumerate(steps) for block in step.writes}
    makers: dict[UOp, Step] = {}
    for k, step in enumerate(steps):
        for block in step.writes:
            if block not in blocks.free or block.size <= FEWEST:
                continue
            assert isinstance(step.work, Nest), "only nests see a free block"
            stores = (u for u in step.work.effects if u.op is Op.STORE and u.memory is block)
            nest = replace(step.work, effects=tuple(stores))
            # Beside a bulky block there may be a mask or a bias, which is as large as it likes.
            beside = any(view.memory in makers for view in nest.finishing_views)
            operands = nest.term_reads if beside or nest.term else nest.reads
            small = all(BULK * footprint(view) <= block.size for view in operands)
            if small and all(last_write.get(view.memory, -1) < k for view in nest.reads):
                makers[block] = replace(step, work=nest)
    return makers


def _bytes_between(groups: list[Group], bulky: set[UOp]) -> int:
    """The size of the bulky blocks that pass from one kernel to another."""
    passed = {b for group in groups for b in group.reads if b in bulky and b not in group.writes}
    return sum(map(size_in_bytes, passed))


class _Copier:
    """Lists the steps anew, each after the copies that it reads."""

    def __init__(self, makers: dict[UOp, Step], blocks: Blocks) -> None:
        self.makers, self.blocks = makers, blocks
        self.steps: list[Step] = []
        self.copies: dict[tuple[object, ...], UOp] = {}

    def add_group(self, group: Group) -> None:
        foreign = [b for b in group.reads if b in self.makers and b not in group.writes]
        if not foreign:
            self.steps += group.steps
        elif group.tiling:
            names = {block: self._copy(block, group) for block in foreign}
            pairs = zip(group.steps, group.nests, strict=True)
            self.steps += [replace(step, work=nest.renamed(names)) for step, nest in pairs]
        else:
            self._add_alone(group.steps[0], group.nests[0], group)

    def _add_alone(self, step: Step, nest: Nest, group: Group) -> None:
        """A fold's rows become the outputs along which its bulky operand varies."""
        view = next((view for view in nest.term_reads if view.memory in self.makers), None)
        if view is None or BULK * volume(nest.axes) > view.memory.size:
            self.steps.append(step)
            return
        strides = Linear.of(view.src[1]).terms
        axes = tuple(sorted(nest.axes, key=lambda axis: -strides.get(axis, 0)))
        totals = self._block(nest.total, volume(axes)).at(flatten(axes).node())
        fold = replace(nest, axes=axes, effects=(totals.store(nest.total),))
        met = [strides[axis] for axis in axes + nest.fold_axes if axis in strides]
        if met == sorted(met, reverse=True):
            fold = fold.renamed({view.memory: self._copy(view.memory, group)})
        else:
            fold = self._on_turned_copies(fold)
        finish = Nest(nest.axes, nest.effects).rewritten({nest.total: totals.load()})
        self.steps += [replace(step, work=fold), replace(step, work=finish)]

    def _copy(self, block: UOp, owner: Group) -> UOp:
        """A block equal to `block`, for `owner` alone."""
        if (block, owner) not in self.copies:
            step = self.makers[block]
            assert isinstance(step.work, Nest)
            names = {b: self._copy(b, owner) for b in step.reads if b in self.makers}
            names[block] = self.copies[block, owner] = self._block(block, block.size)
            self.steps.append(replace(step, work=step.work.renamed(names)))
        return self.copies[block, owner]

    def _on_turned_copies(self, nest: Nest) -> Nest:
        """The nest, on copies that lie in the order of its own axes. Equal readers share them."""
        views = {}
        for view in (view for view in nest.reads if view.memory in self.makers):
            terms = Linear.of(view.src[1]).terms
            axes = [axis for axis in nest.axes + nest.fold_axes if axis in terms]
            if len(axes) == len(terms):  # else some index is data
                views[view] = self._turned_copy(view, axes).at(flatten(axes).node())
        return nest.rewritten(views)

    def _turned_copy(self, view: UOp, axes: list[UOp]) -> UOp:
        """A block that holds `view` for each point of `axes`."""
        ids = itertools.count()
        own = {axis: new_axis(extent(axis), ids) for axis in axes}
        reader = Nest(tuple(own.values()), (view.load(),)).rewritten(own)
        key = (reader.axes, reader.reads[0])
        if key not in self.copies:
            step = self.makers[view.memory]
            assert isinstance(step.work, Nest)
            maker = on_axes_of(reader, step.work, reader.reads[0])
            copy = self.copies[key] = self._block(view, volume(axes))
            store = copy.at(flatten(reader.axes).node()).store(maker.effects[0].src[1])
            nest = self._on_turned_copies(replace(maker, axes=reader.axes, effects=(store,)))
            self.steps.append(replace(step, work=refine(nest, nest.ids())))
        return self.copies[key]

    def _block(self, like: UOp, size: int) -> UOp:
        block = self.blocks.add(like.dtype, size)
        self.blocks.single.add(block)
        self.blocks.free.add(block)
        return block
