"""Give each reduction the order that suits the way its terms lie in memory.

    x.sum(1)   LANES          x.sum(0)   RUNS          x @ w   CHAIN

Only the graph's form decides, and whether an axis is short. No other size may, and nor may the
loops or layouts that are chosen later, since they differ once a size comes at run time.
"""

from __future__ import annotations

import itertools
from collections import Counter
from typing import NamedTuple

from uop_ir import ELEMENTWISE_OPS, MATH_OPS, Context, Graph, Op, UOp, toposort
from uop_kernelize.fusion.lengths import matching_axes
from uop_kernelize.nests.cost import op_cost
from uop_kernelize.nests.order import Folding, Order, Way, is_short
from uop_kernelize.nests.product import MOST_COMBINING

# How many vectors of partial results hide the latency of an addition. Outputs that share an
# operand are made a few at a time, which hides most of it already.
VECTORS, SHARING_VECTORS = 4, 2
# An expression is searched for reuse through this many nodes and no further.
MOST_NODES = 64

_SAME_AXES = (Op.DETACH, Op.EXPAND, Op.SHRINK, Op.PAD, Op.FLIP)


class Lie(NamedTuple):
    """The `axes` along which a value varies, from the outermost in memory to the innermost.

    Memory has the last `dense` of them as one.
    """

    axes: tuple[int, ...]
    dense: int


Lies = dict[UOp, Lie]


def choose_orders(graph: Graph, context: Context) -> Graph:
    nodes = toposort(graph.roots)
    reductions = [node for node in nodes if node.op is Op.REDUCE]
    if not reductions:
        return graph
    users = Counter(x for node in nodes for x in set(node.src))
    lies: Lies = {}
    for node in toposort(reductions):
        lies[node] = _lie(node, lies, users[node])
    new: dict[UOp, UOp] = {}
    for node in nodes:
        new[node] = node.with_src(tuple([new[x] for x in node.src]))
        if node.op is Op.REDUCE and (order := _order(node, lies, context)):
            if order.way in (Way.RUNS, Way.LANES):
                order = order._replace(fused=_is_own_product(node.src[0], users))
            new[node] = new[node].with_arg(Folding(*node.arg)._replace(order=order))
    return graph.with_roots([new[root] for root in graph.roots])


def _order(reduction: UOp, lies: Lies, context: Context) -> Order | None:
    x, pop = reduction.src[0], reduction.arg.pop
    if reduction.arg.op is Op.MAX or not x.dtype.is_float:
        return Order(Way.ANY)
    if context.numerics != "fast":
        return None
    if _is_contraction(x, pop, lies):
        return Order(Way.CHAIN)
    inmost, dense = lies[x]
    axes = [k for k in range(pop) if k not in inmost and x.shape[k] > 1]
    axes += [k for k in inmost if k < pop]
    trailing = list(itertools.takewhile(lambda k: k < pop, reversed(inmost)))
    if len(trailing) == 1 and all(is_short(x.shape[k]) for k in axes):
        trailing = []  # so few terms do not repay the joining of lanes
    if not trailing:
        return Order(Way.RUNS, tuple(axes))
    # A short line would fill vectors badly, so it is joined with the axis outside it.
    short = len(list(itertools.takewhile(lambda k: is_short(x.shape[k]), trailing)))
    joined = max(min(short + 1, len(trailing), dense), 1)
    vectors = SHARING_VECTORS if _shares_an_operand(x, pop, lies) else VECTORS
    return Order(Way.LANES, tuple(axes), joined, vectors, max(context.target.vector_bytes // 4, 1))


def _is_own_product(x: UOp, users: Counter[UOp]) -> bool:
    """Whether the terms are products that are sure to be made in the fold, and with no mask."""
    while x.op is Op.PERMUTE and users[x] == 1:
        x = x.src[0]
    return x.op is Op.MUL and users[x] == 1


# ---- How values lie


def _lie(node: UOp, lies: Lies, users: int) -> Lie:
    if node.op in ELEMENTWISE_OPS:
        is_stored = node.op in MATH_OPS or (users > 1 and node.op is not Op.CAST)  # most likely
        return _of_elementwise(node, lies, is_stored)
    if node.is_memory or not node.src:
        return _row_major(node)
    axes, dense = inner = lies[node.src[0]]
    if node.op is Op.PERMUTE:
        return Lie(tuple(map(node.arg.index, axes)), dense)
    if node.op is Op.RESHAPE:
        return _of_reshape(node, inner)
    if node.op is Op.WINDOW:  # its taps count as outermost: neighbouring places fill the lanes
        taps = range(len(node.src[0].shape), len(node.shape))
        return Lie((*(k for k in taps if node.shape[k] > 1), *_long(node, axes)), 1)
    if node.op is Op.GATHER:  # the indices' axes lie where the one that they look up does
        rank, looked_up = len(node.src[1].shape), sorted(lies[node.src[1]].axes)
        axes = tuple(j for k in axes for j in ([k + rank - 1] if k else looked_up))
        return Lie(axes, len(axes) if dense == len(inner.axes) else min(dense, len(axes)))
    if node.op in _SAME_AXES:
        grown = [k for k, pair in enumerate(node.arg) if any(pair)] if node.op is Op.PAD else []
        axes = _long(node, (*(k for k in grown if k not in axes), *axes))
        return Lie(axes, min(dense, len(axes)))
    return _row_major(node)


def _long(node: UOp, axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(k for k in axes if node.shape[k] > 1)


def _row_major(node: UOp) -> Lie:
    axes = _long(node, tuple(range(len(node.shape))))
    return Lie(axes, len(axes))


def _of_elementwise(node: UOp, lies: Lies, is_stored: bool) -> Lie:
    """It lies as its fullest operand does. Masks and indices have no say."""
    parts = [lies[x] for x in node.src]
    varying = sorted({k for part in parts for k in part.axes})
    parts = [lies[x] for x in node.src if x.dtype is node.src[-1].dtype and lies[x].axes]
    if is_stored or not parts:
        return Lie(tuple(varying), len(varying))
    lead = max(parts, key=lambda part: (len(part.axes), list(part.axes) == sorted(part.axes)))
    axes = (*(k for k in varying if k not in lead.axes), *lead.axes)

    def is_one_axis(count: int) -> bool:
        last = axes[-count:]
        moving = (part for part in parts if not set(last).isdisjoint(part.axes))
        return all(part.axes[-count:] == last and part.dense >= count for part in moving)

    return Lie(axes, next((n for n in range(len(axes), 1, -1) if is_one_axis(n)), 1))


def _of_reshape(node: UOp, inner: Lie) -> Lie:
    """Axes that are made of others lie where the innermost of those does."""
    place = {axis: k for k, axis in enumerate(inner.axes)}
    runs = matching_axes(node.shape, node.src[0].shape)
    placed = sorted((max(place.get(k, -1) for k in theirs), ours) for ours, theirs in runs)
    axes = tuple(k for at, ours in placed if at >= 0 for k in ours)
    last = len(placed[-1][1]) if axes else 0
    return Lie(axes, len(axes) if inner.dense == len(inner.axes) else last)


# ---- Reuse


def _operands(x: UOp, pop: int, lies: Lies) -> list[set[int]] | None:
    """For each operand of a term of cheap arithmetic, the axes of `x` along which it varies."""
    kept = {k for k in lies[x].axes if k >= pop}
    # Each node is met with the axis of `x` that each of its own axes stands for.
    pending = [(x, tuple(range(len(x.shape))))]
    seen: set[tuple[UOp, tuple[int, ...]]] = set()
    used, cycles = [], 0
    while pending and len(seen) <= MOST_NODES and cycles <= MOST_COMBINING:
        node, names = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        varying = {names[k] for k in lies[node].axes}
        inner = _names_below(node, names) if kept <= varying else None
        if inner is None:
            used.append(varying)
        else:
            pending += [(operand, inner) for operand in node.src]
            cycles += op_cost(node)
    return None if pending or cycles > MOST_COMBINING else used


def _names_below(node: UOp, names: tuple[int, ...]) -> tuple[int, ...] | None:
    """The names of the axes of a node's operands, if they are its own axes."""
    if node.op in ELEMENTWISE_OPS or node.op is Op.DETACH:
        return names
    if node.op is Op.PERMUTE:
        return tuple(names[node.arg.index(k)] for k in range(len(names)))
    if node.op is not Op.RESHAPE:
        return None
    runs = list(matching_axes(node.shape, node.src[0].shape))
    found = {theirs[0]: names[ours[0]] for ours, theirs in runs if len(ours) == len(theirs) == 1}
    below = tuple(found.get(k, -1) for k in range(len(node.src[0].shape)))
    return below if len(found) == len(runs) else None


def _is_contraction(x: UOp, pop: int, lies: Lies) -> bool:
    """Whether its nest will be a `Product`: cheap arithmetic on operands that can be reused."""
    used = [{k for k in axes if k >= pop} for axes in _operands(x, pop, lies) or ()]
    sides = ((a - b, b - a) for a, b in itertools.combinations(used, 2))
    return any(a and b and not any(u & a and u & b for u in used) for a, b in sides)


def _shares_an_operand(x: UOp, pop: int, lies: Lies) -> bool:
    """Whether several outputs read the same line of a factor, as in a matrix-vector product."""
    x, axes = (x.src[0], x.arg) if x.op is Op.PERMUTE else (x, range(len(x.shape)))
    kept, factors = set(axes[pop:]) & set(lies[x].axes), x.src if x.op is Op.MUL else ()
    return any(lies[x].axes[-1] in lies[a].axes and kept - set(lies[a].axes) for a in factors)
