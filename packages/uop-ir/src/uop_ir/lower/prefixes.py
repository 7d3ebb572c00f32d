"""Run-time lengths, for a kernelizer that knows only static shapes.

    reduce_prefix add x n   ->   reduce add (where (iota < n) x -0.0)        prefix x n   ->   x

The work is then that of the whole shape, whatever the lengths.
"""

from __future__ import annotations

import math

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import transform


def lower_prefixes(graph: Graph) -> Graph:
    return graph.with_roots(transform(graph.roots, _lower))


def _lower(node: UOp) -> UOp | None:
    if node.op is Op.PREFIX:
        return node.src[0]
    if node.op is not Op.REDUCE_PREFIX:
        return None
    x, *lengths = node.src
    lowest = -math.inf if x.dtype.is_float else x.dtype.limits[0]
    neutral = {Op.ADD: -0.0, Op.MUL: 1, Op.MAX: lowest}[node.arg.op]
    for axis, (size, length) in enumerate(zip(x.shape[: node.arg.pop], lengths, strict=False)):
        if length.bounds[0] < size:
            inside = UOp(Op.IOTA, dtype=dtypes.i64, shape=(size,)).lt(length.expand((size,)))
            along = tuple(size if k == axis else 1 for k in range(len(x.shape)))
            x = inside.reshape(along).expand(x.shape).where(x, neutral)
    return x.reduce(*node.arg)
