"""Run-time lengths, for a kernelizer that knows only static shapes.

    reduce_prefix add x n   ->   reduce add (where (iota < n) x -0.0)        prefix x n   ->   x

The work is then that of the whole shape, whatever the lengths. A kernelizer that lists these ops
meets them only with *given* lengths, which any kernel can work out for itself at any time: they
are made by scalar arithmetic from buffers that the program never writes.
"""

from __future__ import annotations

import functools
import math

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, MOVEMENT_OPS, PREFIX_OPS, Op
from uop_ir.walk import toposort, transform

_PLAIN = ELEMENTWISE_OPS | MOVEMENT_OPS | {Op.CONST, Op.BUFFER, Op.LOAD}


def lower_prefixes(graph: Graph, keep_given: bool = False) -> Graph:
    written = {u.src[0] for u in toposort(graph.roots) if u.op is Op.AFTER}

    @functools.cache
    def is_given(length: UOp) -> bool:
        return all(u.op in _PLAIN and u not in written for u in toposort([length]))

    def lower(node: UOp) -> UOp | None:
        if node.op not in PREFIX_OPS or (keep_given and all(map(is_given, node.src[1:]))):
            return None
        return node.src[0] if node.op is Op.PREFIX else _masked(node)

    return graph.with_roots(transform(graph.roots, lower))


def _masked(node: UOp) -> UOp:
    x, *lengths = node.src
    lowest = -math.inf if x.dtype.is_float else x.dtype.limits[0]
    neutral = {Op.ADD: -0.0, Op.MUL: 1, Op.MAX: lowest}[node.arg.op]
    for axis, (size, length) in enumerate(zip(x.shape[: node.arg.pop], lengths, strict=False)):
        if length.bounds[0] < size:
            inside = UOp(Op.IOTA, dtype=dtypes.i64, shape=(size,)).lt(length.expand((size,)))
            along = tuple(size if k == axis else 1 for k in range(len(x.shape)))
            x = inside.reshape(along).expand(x.shape).where(x, neutral)
    return x.reduce(*node.arg)
