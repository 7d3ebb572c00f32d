"""The narrow integers i8, i16 and u16, for stages that do not list them.

Inside the program each becomes an i32, which is wrapped wherever it could leave its range. The
caller's buffers keep their bytes, and are declared as u8:

    b: i8[4]                     b: u8[4]
    load(b) + 1        ->        wrap(wrap(i32(load(b))) + 1)       wrap(x) = (x + 128 & 255) - 128

Faults must be explicit already, as an i32 would not fault where a narrow integer does.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.dtype import NARROW_INTEGERS, DType, dtypes
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.stages import Program
from uop_ir.walk import toposort

# These ops can give a number outside their operands' range. Any other only picks or moves one.
_MAY_WRAP = {Op.ADD, Op.MUL, Op.SHL, Op.DIV, Op.CAST, Op.IOTA}
_MAY_WRAP |= {Op.REDUCE, Op.SCAN, Op.FOLD, Op.SCATTER_ADD}


def widen_integers(graph: Graph) -> Graph:
    """`graph` with no narrow integer. A buffer that it writes is worked on in an i32 copy."""
    nodes = toposort(graph.roots)
    numbers = itertools.count(max((u.arg for u in nodes if u.op is Op.ALLOC), default=-1) + 1)
    in_bytes = {
        b: UOp.buffer(b.arg, dtypes.u8, b.size * b.dtype.itemsize)
        for b in graph.buffers
        if b.dtype in NARROW_INTEGERS
    }
    new: dict[UOp, UOp] = {}
    for buffer, raw in in_bytes.items():
        value, copy = _from_bytes(raw.load(), buffer.dtype), _like(buffer, next(numbers))
        new[buffer], new[buffer.load()] = copy.after(copy.store(value)), value
    new |= {u: _like(u, next(numbers)) for u in nodes if u.op is Op.ALLOC and _is_narrow(u)}
    roots = _widened(graph.roots, new)
    successor = {u.src[0]: u for u in nodes if u.op is Op.AFTER}
    for buffer, raw in in_bytes.items():
        last = buffer
        while last in successor:
            last = successor[last]
        if last is not buffer:
            roots.append(raw.after(raw.store(_to_bytes(new[last].load(), buffer.dtype))))
    buffers = tuple(in_bytes.get(b, b) for b in graph.buffers)
    return replace(graph, buffers=buffers, roots=tuple(roots))


@dataclass(frozen=True)
class OnBytes:
    """The program of a widened graph, taking the arrays that the original graph took."""

    program: Program
    buffers: tuple[UOp, ...]

    def run(self, buffers: Sequence[NDArray[Any]], start: int = 0, stop: int | None = None) -> int:
        arrays = list(buffers)
        for k, (array, buffer) in enumerate(zip(buffers, self.buffers, strict=True)):
            if _is_narrow(buffer):
                if getattr(array, "dtype", None) != buffer.dtype.numpy:
                    raise ValueError(f"buffer {k} must be an array of {buffer.dtype}")
                arrays[k] = np.atleast_1d(array).view(np.uint8)
        return self.program.run(arrays, start, stop)


def _is_narrow(node: UOp) -> bool:
    return node.dtype in NARROW_INTEGERS


def _like(memory: UOp, number: int) -> UOp:
    return UOp.alloc(number, dtypes.i32, memory.size)


def _widened(roots: Sequence[UOp], new: dict[UOp, UOp]) -> list[UOp]:
    """The roots in i32. `new` has the nodes that are replaced already, and gets all the others."""
    for node in toposort(roots):
        if node in new:
            continue
        src = tuple(new[x] for x in node.src)
        if node.op is Op.KERNEL:
            params, body = (tuple(_widened(x, {})) for x in (node.arg.params, node.arg.body))
            new[node] = UOp(Op.KERNEL, src, replace(node.arg, params=params, body=body))
            continue
        dtype = dtypes.i32 if _is_narrow(node) else node.dtype
        # Between integers of one size, a bitcast is a cast that wraps.
        op = Op.CAST if node.op is Op.BITCAST and node.dtype.itemsize < 4 else node.op
        wide = UOp(op, src, node.arg, dtype, node.shape)
        new[node] = _wrapped(wide, node.dtype) if _is_narrow(node) and op in _MAY_WRAP else wide
    return [new[root] for root in roots]


def _wrapped(x: UOp, dtype: DType) -> UOp:
    low, high = dtype.limits
    if low <= x.bounds[0] and x.bounds[1] <= high:
        return x
    return (x - low).apply(Op.AND, high - low) + low


def _from_bytes(raw: UOp, dtype: DType) -> UOp:
    """The numbers that these bytes spell, the lowest byte of each first."""
    x = raw.cast(dtypes.i32)
    if dtype.itemsize == 2:
        pairs, n = x.reshape((x.size // 2, 2)), x.size // 2
        x = (pairs.shrink([0, 0], (n, 1)) + pairs.shrink([0, 1], (n, 1)) * 256).reshape((n,))
    return _wrapped(x, dtype)


def _to_bytes(x: UOp, dtype: DType) -> UOp:
    if dtype.itemsize == 2:
        x = UOp(Op.STACK, (x, x.apply(Op.SHR, 8))).permute((1, 0)).reshape((2 * x.size,))
    return x.cast(dtypes.u8)
