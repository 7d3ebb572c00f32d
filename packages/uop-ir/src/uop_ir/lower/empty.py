"""Removing values of no elements, so that no later stage meets an axis of size 0.

    reduce add (0, 3)  ->  zeros (3,)        cat (0, 3) (2, 3)  ->  the second

Only a few ops make something out of nothing. Once those are replaced, nothing reaches the rest.
"""

from __future__ import annotations

import math

from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import transform


def remove_empty_values(graph: Graph) -> Graph:
    """`graph`, whose faults are already explicit, with no value of size 0."""
    roots = [root for root in graph.roots if root.op is not Op.CHECK or root.src[0].size]
    return graph.with_roots(transform(roots, _without_empty_operands))


def _without_empty_operands(node: UOp) -> UOp | None:
    if node.op is Op.AFTER:
        version, effect = node.src
        return version if effect.op is Op.STORE and not effect.src[1].size else None
    if not node.size or all(x.size for x in node.src):
        return None
    match node.op:
        case Op.REDUCE | Op.REDUCE_PREFIX:
            lowest = -math.inf if node.dtype.is_float else node.dtype.limits[0]
            return node.like({Op.ADD: 0, Op.MUL: 1, Op.MAX: lowest}[node.arg.op])
        case Op.PAD | Op.INDEX | Op.GATHER:
            return node.like(0)
        case Op.CAT:
            return node.with_src(tuple(x for x in node.src if x.size))
        case Op.SCATTER_ADD | Op.UPDATE:
            return node.src[0]
        case Op.KERNEL:
            unread = [UOp.alloc(-1 - k, x.dtype, 0) for k, x in enumerate(node.src)]
            pairs = zip(node.src, unread, strict=True)
            return node.with_src(tuple(x if x.size or x.is_memory else a for x, a in pairs))
    return None
