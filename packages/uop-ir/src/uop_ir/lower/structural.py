"""The structural extensions, each as a KERNEL of plain loops.

    gather x i   ->   for r: for c: out[r, c] = x[i[r], c]

Inner loops run over neighbouring elements, and outer ones are spread over threads when the target
has them and the work is large. Indices and offsets were made safe by the fault pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.lower.kernel_writer import KernelWriter, offset
from uop_ir.lower.sorting import argsort
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.rewrite import splat
from uop_ir.stages import Context
from uop_ir.walk import toposort, transform

# Threads split a row into pieces of no fewer elements than this: a few cache lines each.
MIN_PIECE = 64


def lower_structural(graph: Graph, ops: Collection[Op], context: Context) -> Graph:
    """`graph`, with no empty value in it, and now with none of `ops` either."""
    nodes = toposort(graph.roots)
    taken = [u.arg for u in nodes if u.op is Op.ALLOC]
    unchanging = set(graph.buffers) - {u.src[0] for u in nodes if u.op is Op.AFTER}
    numbers = itertools.count(max(taken, default=-1) + 1)

    def lower(node: UOp) -> UOp | None:
        if node.op not in ops:
            return None
        return _RULES[node.op](KernelWriter(node, context, numbers, unchanging), node)

    return graph.with_roots(transform(graph.roots, lower))


def _copy(
    k: KernelWriter,
    shape: Sequence[int],
    value: Callable[[list[UOp]], UOp],
    place: Callable[[list[UOp]], UOp] | None = None,
) -> list[UOp]:
    """`out[place(index)] = value(index)`, for each index of `shape`."""

    def store(at: list[UOp]) -> UOp:
        return k.out.at(place(at) if place else offset(at, shape)).store(value(at))

    if not shape:
        return [store([])]
    return k.nest(
        shape[:-1], lambda at: k.row(shape[-1], lambda j: store([*at, j])), math.prod(shape)
    )


def _element(k: KernelWriter, x: UOp, at: UOp) -> UOp:
    value = splat(x)
    return k.read(x).at(at).load() if value is None else UOp.const(value, x.dtype)


def _start_from(k: KernelWriter, x: UOp) -> list[UOp]:
    """`out = x`. The alloc is zeros already, which is what a gradient is scattered into."""
    if splat(x) == 0 and math.copysign(1, splat(x)) > 0:
        return []
    pieces = _pieces(k, x.size, x.size)
    shape = (pieces, x.size // pieces)
    return _copy(k, shape, lambda at: _element(k, x, offset(at, shape)))


def _pieces(k: KernelWriter, width: int, work: int) -> int:
    """Into how many equal pieces to cut a row, to give each thread some."""
    fitting = (n for n in (16, 8, 4, 2) if width % n == 0 and width // n >= MIN_PIECE)
    return next(fitting, 1) if k.threads(work) else 1


def _iota(k: KernelWriter, node: UOp) -> UOp:
    return k.finish(*_copy(k, node.shape, lambda at: at[0].cast(node.dtype)))


def _flip(k: KernelWriter, node: UOp) -> UOp:
    def value(at: list[UOp]) -> UOp:
        mirror = [-i + (node.shape[a] - 1) if a in node.arg else i for a, i in enumerate(at)]
        return _element(k, node.src[0], offset(mirror, node.shape))

    return k.finish(*_copy(k, node.shape, value))


def _paste(k: KernelWriter, patch: UOp, corner: Sequence[UOp | int]) -> list[UOp]:
    """Write `patch` into the result, with its first element at `corner`."""
    return _copy(
        k,
        patch.shape,
        lambda at: _element(k, patch, offset(at, patch.shape)),
        lambda at: offset([i + c for i, c in zip(at, corner, strict=True)], k.node.shape),
    )


def _cat(k: KernelWriter, node: UOp) -> UOp:
    body, corner = [], [0] * len(node.shape)
    for x in node.src:
        body += _paste(k, x, corner)
        corner[node.arg] += x.shape[node.arg]
    return k.finish(*body)


def _update(k: KernelWriter, node: UOp) -> UOp:
    x, patch, *offsets = node.src
    corner = [_element(k, o, offset([], [])).cast(dtypes.i64) for o in offsets]
    return k.finish(*_start_from(k, x), *_paste(k, patch, corner))


def _tap(node: UOp, at: Sequence[UOp], whole: Sequence[int]) -> UOp:
    """The place in `whole` of the element at (..., positions, taps) of its windows."""
    count = len(node.arg.size)
    axes = zip(at[-2 * count : -count], node.arg.step, at[-count:], node.arg.dilation, strict=True)
    return offset([*at[: -2 * count], *(p * s + t * d for p, s, t, d in axes)], whole)


def _window(k: KernelWriter, node: UOp) -> UOp:
    (x,) = node.src
    return k.finish(*_copy(k, node.shape, lambda at: _element(k, x, _tap(node, at, x.shape))))


def _fold(k: KernelWriter, node: UOp) -> UOp:
    (windows,), count = node.src, len(node.arg.size)
    batch, positions = windows.shape[: -2 * count], windows.shape[-2 * count : -count]

    def add(at: list[UOp]) -> list[UOp]:
        total = k.out.at(_tap(node, at, node.shape))
        return [total.store(total.load() + _element(k, windows, offset(at, windows.shape)))]

    def image(lead: list[UOp]) -> list[UOp]:
        # The taps go outside the positions, so that each element gets its terms in tap order.
        shape = (*node.arg.size, *positions)
        return k.nest(shape, lambda at: add([*lead, *at[count:], *at[:count]]))

    return k.finish(*k.nest(batch, image, windows.size))


def _gather(k: KernelWriter, node: UOp) -> UOp:
    x, indices = node.src
    width = math.prod(x.shape[1:])

    def value(at: list[UOp]) -> UOp:
        row = _element(k, indices, at[0]).cast(dtypes.i64)
        return _element(k, x, offset([row, at[1]], (x.shape[0], width)))

    return k.finish(*_copy(k, (indices.size, width), value))


def _scatter_add(k: KernelWriter, node: UOp) -> UOp:
    """Rows may collide, so each thread takes some of the columns, and every row in order."""
    x, indices, rows = node.src
    width = math.prod(x.shape[1:])
    pieces = _pieces(k, width, rows.size)
    columns = (pieces, width // pieces)

    def add(piece: UOp, r: UOp, j: UOp) -> UOp:
        row = _element(k, indices, r).cast(dtypes.i64)
        total = k.out.at(offset([row, piece, j], (x.shape[0], *columns)))
        term = _element(k, rows, offset([r, piece, j], (indices.size, *columns)))
        return total.store(total.load() + term)

    def each_row(piece: UOp) -> list[UOp]:
        return k.nest([indices.size], lambda r: k.row(columns[1], lambda j: add(piece, r[0], j)))

    return k.finish(*_start_from(k, x), *k.nest([pieces], lambda at: each_row(at[0]), rows.size))


def _scan(k: KernelWriter, node: UOp) -> UOp:
    """A scan of a permuted value runs where that value lies, and is permuted afterwards."""
    x, order = node.src[0], tuple(range(len(node.shape)))
    if x.op is Op.PERMUTE:
        x, order = x.src[0], x.arg
    axis = order[0]
    outer, length, width = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    pieces = _pieces(k, width, x.size) if outer == 1 else 1
    shape = (outer, length, pieces, width // pieces)

    def lines(at: list[UOp]) -> list[UOp]:
        def step(i: UOp | int, j: UOp) -> UOp:
            here = offset([at[0], i, at[1], j], shape)
            value = _element(k, x, here)
            if isinstance(i, UOp):
                before = k.out.at(offset([at[0], i - 1, at[1], j], shape)).load()
                value = before.apply(node.arg, value)
            return k.out.at(here).store(value)

        first = k.row(shape[3], lambda j: step(0, j))
        if length == 1:
            return first
        return first + k.nest([length - 1], lambda i: k.row(shape[3], lambda j: step(i[0] + 1, j)))

    return k.finish(*k.nest((outer, pieces), lines, x.size), shape=x.shape).permute(order)


_RULES: dict[Op, Callable[[KernelWriter, UOp], UOp]] = {
    Op.IOTA: _iota,
    Op.FLIP: _flip,
    Op.CAT: _cat,
    Op.WINDOW: _window,
    Op.FOLD: _fold,
    Op.GATHER: _gather,
    Op.SCATTER_ADD: _scatter_add,
    Op.UPDATE: _update,
    Op.SCAN: _scan,
    Op.ARGSORT: argsort,
}
