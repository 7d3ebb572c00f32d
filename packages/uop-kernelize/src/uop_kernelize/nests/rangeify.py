"""Give each stored value, store and check its nest, in an order in which they can run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from uop_ir import Graph, Kernel, Linear, Op, UOp, substitute, toposort, version_of
from uop_kernelize.nests.blocks import Blocks, Step
from uop_kernelize.nests.indexing import Indexer
from uop_kernelize.nests.nest import ZERO, Nest, copied_by, copying, flatten
from uop_kernelize.nests.order import Lengths
from uop_kernelize.nests.pieces import in_pieces
from uop_kernelize.nests.reshaping import refine
from uop_kernelize.nests.values import is_value, outputs_of, overwrites_of, unreshaped


def rangeify(
    graph: Graph,
    order: list[UOp],
    stored: Collection[UOp],
    alone: Collection[UOp],
    needs: Mapping[UOp, Lengths],
) -> tuple[list[Step], Blocks]:
    """The steps of the program, and the blocks of memory that they work on.

    Each `stored` value gets a block. The steps of those that stay `alone` share no kernel. A
    value that has `needs` is computed only that far.
    """
    nester = _Nester(graph, order, needs)
    for node in order:
        if node in stored:
            nester.value(node, alone=node in alone)
        elif node.op in _EFFECTS:
            _EFFECTS[node.op](nester, node)
    return nester.steps, nester.blocks


class _Nester:
    def __init__(self, graph: Graph, order: list[UOp], needs: Mapping[UOp, Lengths]) -> None:
        self.blocks, self.needs = Blocks(), needs
        self.steps: list[Step] = []
        self.homes = {b: self.blocks.add(b.dtype, b.size, b.arg) for b in graph.buffers}
        self.outputs, self.overwrites = outputs_of(order), overwrites_of(order)
        self.users = Counter(x for node in order for x in node.src)
        self.filled = {node.src[0] for node in order if node.op is Op.STORE}

    def value(self, node: UOp, alone: bool) -> None:
        """Compute a value into a block of its own."""
        store = self.outputs.get(node)
        block = self.homes[store.src[0]] if store else self.blocks.add(node.dtype, node.size)
        if node.op in (Op.STACK, Op.CAT, Op.UPDATE):
            self._assemble(node, block)
        else:
            indexer = Indexer(self.homes)
            axes = indexer.axes(node.shape)
            effect = block.at(flatten(axes).node()).store(indexer.element(node, axes))
            self._add(indexer.nest(axes, effect, self.needs.get(node, ())), node, alone)
            self.blocks.single.add(block)
            if store is None:
                self.blocks.free.add(block)
            if node.op is Op.STAGE:
                self.blocks.staged[block] = node.shape[-1] if node.shape else 1
        self.homes[node] = block

    def _assemble(self, node: UOp, block: UOp) -> None:
        """Write each part of a stack, cat or update to its place."""
        start, source = 0, None
        for k, part in enumerate(node.src[:2] if node.op is Op.UPDATE else node.src):
            indexer = Indexer(self.homes)
            axes = indexer.axes(part.shape)
            place = list(axes)
            if node.op is Op.STACK:
                place.insert(0, ZERO.like(k))
            elif node.op is Op.CAT:
                place[node.arg] += start
                start += part.shape[node.arg]
            elif k:
                offsets = [indexer.element(x, ()) for x in node.src[2:]]
                place = [i + x.cast(i.dtype) for i, x in zip(axes, offsets, strict=True)]
            target = block.at(flatten(place, node.shape).node())
            needs = () if node.op is Op.UPDATE and not k else self.needs.get(part, ())
            nest = indexer.nest(axes, target.store(indexer.element(part, axes)), needs)
            nest = nest.rewritten({})
            if source is not None:
                nest = self._apart_from(source, nest, node)
            elif node.op is Op.UPDATE and not k:
                source = copied_by(nest)
                if source and unreshaped(part) in self.homes and self.blocks.is_temporary(source):
                    self.blocks.updated[block] = source
            self._add(nest, node, part=part)

    def _apart_from(self, source: UOp, patching: Nest, node: UOp) -> Nest:
        """A patch's nest that does not read the updated block, which may thus be overwritten."""
        (target,) = patching.writes
        if all(view.memory is not source for view in patching.reads):
            return patching
        if not _reads_what_it_overwrites(on_copy := patching.renamed({source: target.memory})):
            return on_copy
        patch = node.src[1]
        spare = self.blocks.add(patch.dtype, patch.size).at(flatten(patching.axes).node())
        saving = replace(patching, effects=(spare.store(patching.effects[0].src[1]),))
        self._add(saving, node, part=patch)
        return Nest(patching.axes, (target.store(spare.load()),))

    def store(self, node: UOp) -> None:
        value = unreshaped(node.src[1])
        if self.outputs.get(value) is node:
            return
        if node in self.overwrites:
            self.blocks.free.discard(self.homes[value])
            copy = copying(self.homes[value], self.homes[node.src[0]])
            self.blocks.deliveries.append(Step(copy, (node,)))
            return
        if any(x in self.homes for x in toposort([node.src[1]], _reshaped) if x is not value):
            value = node.src[1]
        indexer = Indexer(self.homes)
        axes = indexer.axes(value.shape)
        target = indexer.run(indexer.address(node.src[0], flatten(axes)))
        nest = indexer.nest(axes, target.store(indexer.element(value, axes)))
        if _reads_what_it_overwrites(nest):
            spare = self.blocks.add(value.dtype, value.size).at(flatten(axes).node())
            self._add(replace(nest, effects=(spare.store(nest.effects[0].src[1]),)), node)
            nest = self._copy(spare, target, nest.axes, node)
        self._add(nest, node)

    def _copy(self, source: UOp, target: UOp, axes: tuple[UOp, ...], node: UOp) -> Nest:
        """A copy to `target`. If its offset is read from the target's block, that is done first."""
        block, offset = target.src
        form = Linear.of(offset)
        start = Linear({t: c for t, c in form.terms.items() if t not in axes})
        if block in toposort(start.terms):
            cell = self.blocks.add(offset.dtype, 1).at(ZERO)
            self._add(Nest((), (cell.store(start.node()),)), node)
            target = block.at((form - start + Linear.of(cell.load())).node())
        return Nest(axes, (target.store(source.load()),))

    def check(self, node: UOp) -> None:
        indexer = Indexer(self.homes)
        axes = indexer.axes(node.src[0].shape)
        self._add(indexer.nest(axes, node.with_src((indexer.element(node.src[0], axes),))), node)

    def kernel(self, node: UOp) -> None:
        blocks = [self.homes[unreshaped(x) if is_value(x) else version_of(x)] for x in node.src]
        self.blocks.free.difference_update(blocks)
        body = substitute(node.arg.body, dict(zip(node.arg.params, blocks, strict=True)))
        kernel = Kernel(node.arg.name, tuple(dict.fromkeys(blocks)), tuple(body))
        self.steps.append(Step(kernel, (node,), alone=True))

    def alloc(self, node: UOp) -> None:
        never_read = node in self.filled and self.users[node] == 2  # its store and its after
        self.homes[node] = self.blocks.add(node.dtype, node.size, zeroed=not never_read)

    def after(self, node: UOp) -> None:
        self.homes[node] = self.homes[node.src[0]]

    def _add(self, nest: Nest, node: UOp, alone: bool = False, part: UOp | None = None) -> None:
        def fused(u: UOp) -> list[UOp]:
            operands = [part] if part is not None and u is node else u.src
            return [x for x in operands if x not in self.homes]

        nodes = tuple(toposort([node], fused))
        for each in in_pieces(nest, self.blocks):
            self.steps.append(Step(refine(each, each.ids()), nodes, alone))


def _reshaped(node: UOp) -> tuple[UOp, ...]:
    return node.src if node.op in (Op.RESHAPE, Op.DETACH) else ()


def _reads_what_it_overwrites(nest: Nest) -> bool:
    """Whether writing one element could change what is read for another.

    An element may be read to make that same element, if the nest is elementwise.
    """
    (target,) = nest.writes
    aliases = [view for view in nest.reads if view.memory is target.memory]
    harmless = nest.term is None and all(view is target for view in aliases)
    return bool(aliases and (nest.axes or nest.term)) and not harmless


_EFFECTS = {
    Op.STORE: _Nester.store,
    Op.CHECK: _Nester.check,
    Op.KERNEL: _Nester.kernel,
    Op.ALLOC: _Nester.alloc,
    Op.AFTER: _Nester.after,
}
