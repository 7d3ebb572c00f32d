"""Turn a shaped value into the scalar expression for one of its elements.

Movement ops vanish: each only changes the index at which its operand is read.

    permute(x, (1, 0)) at (i, j)   is   x at (j, i)
    pad(x, ((1, 1),))  at (i,)     is   where(0 < i < n + 1, x at (clamp(i - 1),), 0)

Each rule is a generator: it yields the elements that it needs and is sent their expressions, so
that a deep graph needs no deep Python stack.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence

from uop_ir import Linear, Op, UOp, dtypes, toposort
from uop_kernelize.nests.nest import (
    ZERO,
    Nest,
    extent,
    flatten,
    least,
    new_axis,
    tidied,
    tidy_node,
    unflatten,
)
from uop_kernelize.nests.order import Folding, Lengths, Order, Span, Way, rounded

Index = tuple[UOp, ...]
Rule = Generator[tuple[UOp, Index], UOp, UOp]


class Indexer:
    """Builds one nest. `homes` maps stored values, and versions of memory, to their blocks."""

    def __init__(self, homes: Mapping[UOp, UOp]) -> None:
        self.homes = homes
        self.ids = itertools.count()
        self.known: dict[tuple[UOp, Index], UOp] = {}
        self.term: UOp | None = None
        self.fold_axes: Index = ()
        self.fold_op = Op.ADD
        self.order: Order | None = None
        self.spans: list[Span] = []

    def axes(self, shape: Sequence[int]) -> Index:
        return tuple(new_axis(size, self.ids) for size in shape)

    def nest(self, axes: Index, effect: UOp, needs: Lengths = ()) -> Nest:
        limits = [(a, self.length(n, a)) for a, n in zip(axes, needs, strict=False) if n]
        axes, fold_axes = (tuple(a for a in x if a is not ZERO) for x in (axes, self.fold_axes))
        nest = Nest(axes, (effect,), self.term, fold_axes, self.fold_op, self.order)
        return nest.with_spans(self.spans).limited(limits) if self.spans or limits else nest

    def length(self, node: UOp, axis: UOp) -> UOp:
        """A run-time length of `axis`. It is worked out afresh, from the caller's buffers."""
        buffers = {u: self.homes[u] for u in toposort([node]) if u.op is Op.BUFFER}
        return least(tidied(Indexer(buffers).element(node, ())).maximum(1), extent(axis))

    def element(self, node: UOp, index: Index) -> UOp:
        """The element of `node` at `index`: read, if the node has a home, or else computed."""
        return self.run(_pass_on(node, index))

    def run(self, rule: Rule) -> UOp:
        stack: list[tuple[tuple[UOp, Index] | None, Rule]] = [(None, rule)]
        value: UOp | None = None
        while True:
            try:
                wanted = next(stack[-1][1]) if value is None else stack[-1][1].send(value)
            except StopIteration as finished:
                result: UOp = finished.value
                if (key := stack.pop()[0]) is None:
                    return result
                value = self.known[key] = result
                continue
            if (value := self.known.get(wanted)) is None:
                stack.append((wanted, self._rule(*wanted)))

    def _rule(self, node: UOp, index: Index) -> Rule:
        if node in self.homes:
            return self.homes[node].at(flatten(index, node.shape).node()).load()
        return (yield from _RULES.get(node.op, _elementwise)(self, node, index))

    def address(self, view: UOp, offset: Linear) -> Rule:
        """The element at `offset` in a view of memory, as a view of its block."""
        while view.op is Op.SHRINK:
            offset += Linear.of((yield from _scalar(view.src[1])))
            view = view.src[0]
        return self.homes[view].at(offset.node())

    def offsets(
        self, index: Index, offsets: Sequence[UOp]
    ) -> Generator[tuple[UOp, Index], UOp, Index]:
        moved = []
        for i, offset in zip(index, offsets, strict=True):
            moved.append((Linear.of(i) + Linear.of((yield from _scalar(offset)))).node())
        return tuple(moved)

    def fold(self, op: Op, axes: Index, term: UOp, order: Order | None) -> UOp:
        assert self.term is None, "fusion gives a nest at most one fold"
        if all(axis is ZERO for axis in axes):
            return term
        self.fold_op, self.fold_axes, self.term, self.order = op, axes, term, order
        return UOp.param(0, term.dtype)


def _pass_on(node: UOp, index: Index) -> Rule:
    return (yield node, index)


def _scalar(node: UOp, index: Index = ()) -> Rule:
    """An element that serves as an index."""
    return tidy_node((yield node, index).cast(dtypes.i64))


def _inside(index: Linear, size: int, masks: list[UOp]) -> UOp:
    """`index` clamped to [0, size), so that it is safe to read; `masks` gets when it was inside."""
    node = index.node()
    masks += [tidy_node(node.like(-1).lt(node)), tidy_node(node.lt(size))]
    return tidy_node(tidy_node(node.maximum(0)).apply(Op.MIN, size - 1))


def _masked(value: UOp, masks: list[UOp]) -> UOp:
    for mask in reversed(masks):
        value = tidy_node(mask.where(value, 0))
    return value


def _elementwise(_: Indexer, node: UOp, index: Index) -> Rule:
    operands = []
    for x in node.src:
        operands.append((yield x, index))
    return node.with_src(tuple(operands))


def _iota(_: Indexer, node: UOp, index: Index) -> Rule:
    yield from ()
    return index[0].cast(node.dtype)


def _load(indexer: Indexer, node: UOp, index: Index) -> Rule:
    return (yield from indexer.address(node.src[0], flatten(index, node.shape))).load()


def _reshape(indexer: Indexer, node: UOp, index: Index) -> Rule:
    x, offset = node.src[0], flatten(index, node.shape)
    if x in indexer.homes:
        return indexer.homes[x].at(offset.node()).load()
    return (yield x, unflatten(offset, x.shape))


def _moved(where: Callable[[UOp, Index], Sequence[UOp]]) -> Callable[[Indexer, UOp, Index], Rule]:
    """The rule for an op that reads its operand at another index."""
    return lambda _, node, index: _pass_on(node.src[0], tuple(where(node, index)))


def _permute(node: UOp, index: Index) -> list[UOp]:
    return [index[node.arg.index(k)] for k in range(len(index))]


def _expand(node: UOp, index: Index) -> list[UOp]:
    return [i if size > 1 else ZERO for i, size in zip(index, node.src[0].shape, strict=False)]


def _flip(node: UOp, index: Index) -> list[UOp]:
    mirrored = {k: (Linear.of(index[k]) * -1 + (node.shape[k] - 1)).node() for k in node.arg}
    return [mirrored.get(k, i) for k, i in enumerate(index)]


def _window(node: UOp, index: Index) -> list[UOp]:
    n = len(node.arg.size)
    parts = zip(index[-2 * n : -n], node.arg.step, index[-n:], node.arg.dilation, strict=True)
    return [
        *index[: -2 * n],
        *((Linear.of(p) * s + Linear.of(k) * d).node() for p, s, k, d in parts),
    ]


def _pad(_: Indexer, node: UOp, index: Index) -> Rule:
    masks: list[UOp] = []
    inner = tuple(
        _inside(Linear.of(i) - before, size, masks) if before or after else i
        for i, size, (before, after) in zip(index, node.src[0].shape, node.arg, strict=True)
    )
    return _masked((yield node.src[0], inner), masks)


def _shrink(indexer: Indexer, node: UOp, index: Index) -> Rule:
    return (yield node.src[0], (yield from indexer.offsets(index, node.src[1:])))


def _index(indexer: Indexer, node: UOp, index: Index) -> Rule:
    leading = yield from indexer.offsets((ZERO,) * len(node.src[1:]), node.src[1:])
    return (yield node.src[0], leading + index)


def _gather(_: Indexer, node: UOp, index: Index) -> Rule:
    x, indices = node.src
    row = yield from _scalar(indices, index[: len(indices.shape)])
    return (yield x, (row, *index[len(indices.shape) :]))


def _reduce(indexer: Indexer, node: UOp, index: Index) -> Rule:
    op, pop, lengths, order = Folding(*node.arg)
    axes = indexer.axes(node.src[0].shape[:pop])
    term = yield node.src[0], axes + index
    for axis, length in zip(axes, lengths, strict=False):
        if length:
            whole = ZERO.like(extent(axis))
            indexer.spans.append(Span(axis, ZERO, indexer.length(length, axis), whole))
    if order and order.unmasked:
        order = order._replace(unmasked=indexer.length(order.unmasked, axes[0]))
    if order and not order.fused and any(u.op is Op.MUL for u in toposort([term], _choices)):
        term = rounded(term)
    in_order = tuple(axes[k] for k in order.axes) if order and order.axes else axes
    return indexer.fold(op, in_order, term, order)


def _choices(node: UOp) -> tuple[UOp, ...]:
    return node.src[1:] if node.op is Op.WHERE else ()


def _fold(indexer: Indexer, node: UOp, index: Index) -> Rule:
    """Each element gathers from the windows that hold it, one tap at a time."""
    taps, n = indexer.axes(node.arg.size), len(node.arg.size)
    counts = node.src[0].shape[-2 * n : -n]
    masks: list[UOp] = []
    positions = []
    for i, tap, count, _, step, dilation in zip(index[-n:], taps, counts, *node.arg, strict=True):
        start = _inside(Linear.of(i) - Linear.of(tap) * dilation, (count - 1) * step + 1, masks)
        masks.append(tidy_node((Linear.of(start) % step).node().lt(1)))
        positions.append((Linear.of(start) // step).node())
    term = _masked((yield node.src[0], (*index[:-n], *positions, *taps)), masks)
    return indexer.fold(Op.ADD, taps, term, Order(Way.CHAIN)) + 0  # the sum starts from +0.0


_RULES: dict[Op, Callable[[Indexer, UOp, Index], Rule]] = {
    Op.IOTA: _iota,
    Op.LOAD: _load,
    Op.DETACH: _moved(lambda _, index: index),
    Op.STAGE: _moved(lambda _, index: index),
    Op.RESHAPE: _reshape,
    Op.PERMUTE: _moved(_permute),
    Op.EXPAND: _moved(_expand),
    Op.FLIP: _moved(_flip),
    Op.WINDOW: _moved(_window),
    Op.PAD: _pad,
    Op.SHRINK: _shrink,
    Op.INDEX: _index,
    Op.GATHER: _gather,
    Op.REDUCE: _reduce,
    Op.FOLD: _fold,
}
