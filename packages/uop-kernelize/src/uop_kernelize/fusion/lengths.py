"""Sizes that come at run time: find how much of each value is needed.

    y = prefix(relu(x @ w), rows=n)        y, and so the product and x, are needed in n rows only

A graph states lengths only at its folds and its outputs. They are carried backwards from there, so
that every nest can stop where its readers do. What lies past a need is never written.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence

from uop_ir import ELEMENTWISE_OPS, Graph, Linear, Op, UOp, toposort, transform
from uop_kernelize.nests.order import Folding, Lengths

# A value that has readers of more lengths than this along one axis is needed whole.
MOST_LENGTHS = 4

Need = frozenset[UOp] | None  # an axis is needed up to the greatest of these lengths, or whole
Needs = Sequence[Need]


def take_lengths(graph: Graph) -> Graph:
    """Move lengths from operands to arguments, so that other passes meet the static graph's ops.

    Each reduction gets a `Folding`. A PREFIX becomes a DETACH, which changes no value either.
    """

    def move(node: UOp) -> UOp | None:
        if node.op not in (Op.REDUCE, Op.REDUCE_PREFIX, Op.PREFIX):
            return None
        x, *given = node.src
        pairs = zip(given, x.shape, strict=False)
        lengths = tuple(length if length.bounds[0] < size else None for length, size in pairs)
        if node.op is Op.PREFIX:
            return UOp(Op.DETACH, (x,), lengths)
        return UOp(Op.REDUCE, (x,), Folding(node.arg.op, node.arg.pop, lengths))

    has_lengths = any(u.op in (Op.PREFIX, Op.REDUCE_PREFIX) for u in toposort(graph.roots))
    return graph.with_roots(transform(graph.roots, move)) if has_lengths else graph


def needed_lengths(order: list[UOp]) -> dict[UOp, Lengths]:
    """For each float value that is not needed whole, how far along each axis it is needed.

    Other values are always computed whole, for an index must be in range wherever it is read.
    """
    if not any(map(_stated, order)):
        return {}
    found: dict[UOp, Needs] = {}
    for node in reversed(order):
        needs = found.get(node, [None] * len(node.shape))
        if any(stated := _stated(node)):
            own = stated[len(stated) - len(needs) :]
            needs = found[node] = [a or b for a, b in zip(own, needs, strict=True)]
        rule = _RULES.get(node.op) if any(needs) or any(stated) else None
        wanted = list(rule(node, needs)) if rule else []
        for k, x in enumerate(node.src):
            new = wanted[k] if k < len(wanted) else [None] * len(x.shape)
            found[x] = list(map(_either, found[x], new)) if x in found else new
    return {
        node: tuple(need and functools.reduce(UOp.maximum, _in_order(need)) for need in needs)  # type: ignore[misc]
        for node, needs in found.items()
        if node.dtype.is_float and any(needs)
    }


def _stated(node: UOp) -> list[Need]:
    """The lengths that a node itself gives for the axes of its operand."""
    lengths = node.arg if node.op is Op.DETACH else getattr(node.arg, "lengths", ())
    return [length and frozenset([length]) for length in lengths or ()]


def _either(a: Need, b: Need) -> Need:
    return a | b if a and b and len(a | b) <= MOST_LENGTHS else None


def _in_order(need: frozenset[UOp]) -> list[UOp]:
    """The lengths in an order that is the same in every process."""
    return sorted(need, key=lambda length: list(map(repr, toposort([length]))))


def _scaled(need: Need, times: int = 1, plus: int = 0, over: int = 1) -> Need:
    """`(length * times + plus) / over`, rounded up."""
    if need is None or (times, plus) == (over, 0):
        return need
    forms = (Linear.of(length) * times + (plus + over - 1) for length in need)
    return frozenset((form // over).node() for form in forms)


# ---- Each rule gives the needs of a node's first operands. The others are needed whole.


def _same(node: UOp, needs: Needs) -> Iterator[Needs]:
    return (needs for _ in node.src)


def _reduce(node: UOp, needs: Needs) -> Iterator[Needs]:
    pop = node.arg.pop
    yield [*(_stated(node)[:pop] or [None] * pop), *needs]


def _permute(node: UOp, needs: Needs) -> Iterator[Needs]:
    yield [needs[node.arg.index(k)] for k in range(len(needs))]


def _expand(node: UOp, needs: Needs) -> Iterator[Needs]:
    yield [need if size > 1 else None for need, size in zip(needs, node.src[0].shape, strict=False)]


def _reshape(node: UOp, needs: Needs) -> Iterator[Needs]:
    """In each run of axes that holds the same elements in both shapes, the first limits them."""
    old = node.src[0].shape
    found: list[Need] = [None] * len(old)
    for ours, theirs in matching_axes(node.shape, old):
        inner = math.prod(node.shape[k] for k in ours[1:]), math.prod(old[k] for k in theirs[1:])
        found[theirs[0]] = _scaled(needs[ours[0]], times=inner[0], over=inner[1])
    yield found


def matching_axes(a: Sequence[int], b: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that have equal sizes, less the axes of size 1."""
    rest_a, rest_b = (iter([k for k, n in enumerate(shape) if n > 1]) for shape in (a, b))
    for first_a, first_b in zip(rest_a, rest_b, strict=True):
        ours, theirs = [first_a], [first_b]
        while gap := math.prod(a[k] for k in ours) - math.prod(b[k] for k in theirs):
            (ours if gap < 0 else theirs).append(next(rest_a if gap < 0 else rest_b))
        yield ours, theirs


def _shrink(node: UOp, needs: Needs) -> Iterator[Needs]:
    starts = zip(needs, node.src[1:], strict=True)
    yield [_scaled(need, plus=at.arg) if at.op is Op.CONST else None for need, at in starts]


def _pad(node: UOp, needs: Needs) -> Iterator[Needs]:
    yield [_scaled(need, plus=-before) for need, (before, _) in zip(needs, node.arg, strict=True)]


def _window(node: UOp, needs: Needs) -> Iterator[Needs]:
    n = len(node.arg.size)
    axes = zip(needs[-2 * n : -n], *node.arg, strict=True)
    yield [*needs[: -2 * n], *(_scaled(need, s, (k - 1) * d + 1 - s) for need, k, s, d in axes)]


def _fold(node: UOp, needs: Needs) -> Iterator[Needs]:
    n = len(node.arg.size)
    places = (_scaled(need, over=s) for need, s in zip(needs[-n:], node.arg.step, strict=True))
    yield [*needs[:-n], *places, *[None] * n]


def _gather(node: UOp, needs: Needs) -> Iterator[Needs]:
    rank = len(node.src[1].shape)
    yield [None, *needs[rank:]]
    yield needs[:rank]


def _whole_along(axes: Sequence[int], needs: Needs) -> Needs:
    return [None if k in axes else need for k, need in enumerate(needs)]


_RULES: dict[Op, Callable[[UOp, Needs], Iterator[Needs]]] = {
    **dict.fromkeys((*ELEMENTWISE_OPS, Op.DETACH, Op.STAGE), _same),
    Op.REDUCE: _reduce,
    Op.PERMUTE: _permute,
    Op.EXPAND: _expand,
    Op.RESHAPE: _reshape,
    Op.SHRINK: _shrink,
    Op.PAD: _pad,
    Op.WINDOW: _window,
    Op.FOLD: _fold,
    Op.GATHER: _gather,
    Op.FLIP: lambda node, needs: _same(node, _whole_along(node.arg, needs)),
    Op.CAT: _same,
    Op.STACK: lambda node, needs: _same(node, needs[1:]),
    Op.INDEX: lambda node, needs: iter([[*[None] * len(node.src[1:]), *needs]]),
}
