"""Regroup reductions, where the numerics allow it.

A sum of products is taken apart, so that each term of it takes one multiply-add:

    sum(a * b + c * d)   ->   sum(a * b) + sum(c * d)
    sum(a * b * 0.5)     ->   sum(a * b) * 0.5
"""

from __future__ import annotations

from uop_ir import Context, Graph, Op, UOp, transform

# An expression is searched for products through this many nodes and no further.
MOST_ADDENDS = 64


def reassociate(graph: Graph, context: Context) -> Graph:
    def regroup(node: UOp) -> UOp | None:
        if node.op is not Op.REDUCE or (context.numerics != "fast" and node.dtype.is_float):
            return None
        parts = [_summed(x, node) for x in _addends(node)]
        return sum(parts[1:], parts[0])

    return graph.with_roots(transform(graph.roots, regroup))


def _unpermuted(x: UOp) -> UOp:
    return x.src[0] if x.op is Op.PERMUTE else x


def _is_product(x: UOp) -> bool:
    """Whether x multiplies two broadcast operands."""
    x = _unpermuted(x)
    return x.op is Op.MUL and all(_unpermuted(a).op is Op.EXPAND and _varies(a) for a in x.src)


def _varies(operand: UOp) -> bool:
    return _unpermuted(operand).src[0].size > 1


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
    total = reduction.with_src((product,))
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
