"""Regroup reductions, where the numerics allow it.

A long reduction becomes a tree of short ones, whose shape depends on sizes alone:

    sum(x[1000000])   ->   sum(sum(x.reshape(1000, 1000), axis=1))

That keeps a float sum about as accurate as a pairwise one, and gives threads something to share
when there are few outputs. And a sum of products is taken apart, so that each term of it takes one
multiply-add:

    sum(a * b + c * d)   ->   sum(a * b) + sum(c * d)
    sum(a * b * 0.5)     ->   sum(a * b) * 0.5
"""

from __future__ import annotations

import itertools
import math

from uop_ir import ELEMENTWISE_OPS, Context, Graph, Op, UOp, transform
from uop_kernelize.nests.cost import op_cost
from uop_kernelize.nests.product import MOST_COMBINING

# The longest reduction that is left whole, and the length of the pieces of a longer one. An f32
# sum of this many terms keeps within the error that docs/numerics.md allows.
LONGEST, PIECE = 2048, 1024
# A row is summed in many lanes, each of which takes few of its terms, so it may be longer.
LONGEST_ROW = 8192
# A contraction sums in blocks by itself, so it is cut only if that yields few partial results.
LONGEST_CONTRACTION, FEW_OUTPUTS = 1 << 16, 4096
# Order does not affect the accuracy of a maximum or of integers: they are cut only for threads.
LONGEST_EXACT = 1 << 15
# An expression is searched for products, or for reuse, through this many nodes and no further.
MOST_ADDENDS = MOST_NODES = 64


def reassociate(graph: Graph, context: Context) -> Graph:
    def regroup(node: UOp) -> UOp | None:
        if node.op is not Op.REDUCE or not (context.numerics == "fast" or _any_order(node)):
            return None
        parts = [_summed(x, node) for x in _addends(node)]
        return sum(parts[1:], parts[0])

    return graph.with_roots(transform(graph.roots, regroup))


def _any_order(node: UOp) -> bool:
    return node.arg.op is Op.MAX or not node.dtype.is_float


def _unpermuted(x: UOp) -> UOp:
    return x.src[0] if x.op is Op.PERMUTE else x


def _is_product(x: UOp) -> bool:
    """Whether x multiplies two broadcast operands."""
    x = _unpermuted(x)
    return x.op is Op.MUL and all(_unpermuted(a).op is Op.EXPAND and _varies(a) for a in x.src)


def _varies(operand: UOp) -> bool:
    return _unpermuted(operand).src[0].size > 1


def _is_contraction(reduction: UOp) -> bool:
    """Whether its nest will be a `Product`: cheap arithmetic on operands that can be reused."""
    x, pop = reduction.src[0], reduction.arg.pop
    # Each node is met with the places, among its own axes, of the reduction's output axes.
    pending = [(x, tuple(range(pop, len(x.shape))))]
    seen: set[tuple[UOp, tuple[int, ...]]] = set()
    used: list[set[int]] = []  # for each operand, the output axes along which it varies
    while pending and len(seen) <= MOST_NODES:
        node, places = entry = pending.pop()
        if entry in seen:
            continue
        seen.add(entry)
        if node.op is Op.PERMUTE:
            pending.append((node.src[0], tuple(node.arg[k] for k in places)))
        elif node.op in ELEMENTWISE_OPS:
            pending += [(operand, places) for operand in node.src]
        else:
            shape = node.src[0].shape if node.op is Op.EXPAND else node.shape
            used.append({n for n, k in enumerate(places) if shape[k:] and shape[k] > 1})
    if pending or sum(op_cost(node) for node, _ in seen) > MOST_COMBINING:
        return False
    sides = ((a - b, b - a) for a, b in itertools.combinations(used, 2))
    return any(a and b and not any(u & a and u & b for u in used) for a, b in sides)


def _unscaled(x: UOp) -> tuple[UOp, list[UOp]]:
    """x without the factors that are one number throughout, and those numbers."""
    inner, scales = _unpermuted(x), []
    while inner.op is Op.MUL:
        rest, scale = sorted(inner.src, key=_is_one_number)
        if not _is_one_number(scale):
            break
        scales.append(_unpermuted(scale).src[0].reshape(()))
        inner = rest
    return inner.permute(x.arg) if x.op is Op.PERMUTE else inner, scales


def _is_one_number(x: UOp) -> bool:
    return _unpermuted(x).op is Op.EXPAND and not _varies(x)


def _summed(x: UOp, reduction: UOp) -> UOp:
    """`reduction` of x. If that is a sum of scaled products, the sum is scaled instead."""
    product, scales = _unscaled(x)
    if reduction.arg.op is not Op.ADD or not _is_product(product):
        product, scales = x, []
    total = _shorten(product.reduce(*reduction.arg))
    for scale in reversed(scales):
        total *= scale.expand(total.shape)
    return total


def _addends(node: UOp) -> list[UOp]:
    """The products that a sum's operand adds up, or else just that operand."""
    x = node.src[0]
    pending = [_unpermuted(x)]
    found: list[UOp] = []
    while pending and len(found) + len(pending) <= MOST_ADDENDS:
        part = pending.pop()
        if part.op is Op.ADD:
            pending += reversed(part.src)
        else:
            found.append(part)
    if node.arg.op is not Op.ADD or pending or not all(_is_product(_unscaled(p)[0]) for p in found):
        return [x]
    return [part.permute(x.arg) if x.op is Op.PERMUTE else part for part in found]


def _is_long(node: UOp) -> bool:
    length = node.src[0].size // node.size
    if _is_contraction(node):
        return length > (LONGEST if node.size <= FEW_OUTPUTS else LONGEST_CONTRACTION)
    if _any_order(node):
        return length > LONGEST_EXACT and node.size <= FEW_OUTPUTS
    return length > (LONGEST_ROW if _folds_rows(node) else LONGEST)


def _folds_rows(node: UOp) -> bool:
    """Whether a reduction has several outputs, and takes away its operand's last axes."""
    x = node.src[0]
    return node.size > 1 and x.op is Op.PERMUTE and min(x.arg[: node.arg.pop]) == len(node.shape)


def _shorten(node: UOp) -> UOp:
    """The same reduction, as levels of at most PIECE elements."""
    leftovers = []
    while _is_long(node):
        x, (op, pop) = node.src[0], node.arg
        # The axes after `cut` fit in a piece whole; `cut` itself gives each piece `take` slices.
        cut = max(k for k in range(pop) if math.prod(x.shape[k:pop]) > PIECE)
        room, extent = PIECE // math.prod(x.shape[cut + 1 : pop]), x.shape[cut]
        take = next((n for n in range(room, room // 4, -1) if extent % n == 0), room)
        if extent % take:
            leftovers.append(
                _shorten(_slice(x, cut, extent // take * take, extent).reduce(op, pop))
            )
            x = _slice(x, cut, 0, extent // take * take)
        x = x.reshape((*x.shape[:cut], extent // take, take, *x.shape[cut + 1 :]))
        outer, inner = range(cut + 1), range(cut + 1, pop + 1)
        kept = range(pop + 1, len(x.shape))
        if _folds_rows(node) and not _is_contraction(node):  # a row's parts stay together
            parts = x.permute([*inner, *kept, *outer]).reduce(op, len(inner))
            parts = parts.permute([*range(len(kept), len(parts.shape)), *range(len(kept))])
        else:
            parts = x.permute([*inner, *outer, *kept]).reduce(op, len(inner))
        node = parts.reduce(op, len(outer))
    for leftover in leftovers:
        node = node.apply(leftover.arg.op, leftover)
    return node


def _slice(x: UOp, axis: int, start: int, stop: int) -> UOp:
    offsets = [start * (k == axis) for k in range(len(x.shape))]
    return x.shrink(offsets, (*x.shape[:axis], stop - start, *x.shape[axis + 1 :]))
