"""The gradient through many slices of one value, in work that follows their size.

Each slice hands back zeros of the whole shape, with its own part filled in. Adding n of those takes
n times the whole, so a long run of them is put together directly:

    pad(a, 0, 2) + pad(b, 1, 1) + pad(c, 2, 0)        becomes        cat(a, b, c)

Parts that overlap, or whose places are data, are scattered. Every element still gets the same
terms in the same order.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from uop_ir.dtype import dtypes
from uop_ir.hazards import may_fault
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import rebuilt, toposort

# Fewer parts, or parts that each cover more than this share, are as quick in one fused kernel.
FEWEST_PARTS, LARGEST_SHARE = 8, 1 / 4


class _Part(NamedTuple):
    value: UOp
    offsets: tuple[UOp, ...]


def join_slices(roots: Sequence[UOp]) -> list[UOp]:
    """`roots` with the same bits. Where the zeros turned -0.0 into 0.0, `+ 0.0` now does."""
    nodes = toposort(roots)
    uses = Counter(itertools.chain(roots, *(u.src for u in nodes)))
    sums = [u for u in nodes if u.op is Op.ADD and u.dtype.is_float]
    partial = {u.src[0] for u in sums if u.src[0].op is Op.ADD and uses[u.src[0]] == 1}
    new: dict[UOp, UOp] = {}
    for top in (u for u in sums if u not in partial):
        terms = list(reversed(top.src))
        while terms[-1] in partial:
            terms[-1:] = reversed(terms[-1].src)
        if sum(_part(x) is not None for x in terms) >= FEWEST_PARTS:
            new[top] = _sum([rebuilt(x, new) for x in reversed(terms)])
    return [rebuilt(root, new) for root in roots] if new else list(roots)


def _part(x: UOp) -> _Part | None:
    """What `x` holds among zeros, if that is all it is."""
    if x.op is Op.PAD and x.src[0].size:
        return _Part(x.src[0], tuple(UOp.const(before, dtypes.i64) for before, _ in x.arg))
    if x.op is Op.UPDATE and x.src[0] is x.like(0.0) and x.src[1].size:
        return _Part(x.src[1], tuple(map(_checked, [x] * len(x.shape), range(len(x.shape)))))
    return None


def _checked(update: UOp, axis: int) -> UOp:
    """An update's offset, which faults as the update would."""
    offset, whole, width = update.src[2 + axis], update.shape[axis], update.src[1].shape[axis]
    if not may_fault(update):
        return offset.cast(dtypes.i64)
    places = UOp(Op.IOTA, dtype=dtypes.i64, shape=(whole,))
    return places.shrink([offset], (width,)).index(0)


def _sum(terms: list[UOp]) -> UOp:
    total: UOp | None = None
    for _, group in itertools.groupby(terms, lambda x: _part(x) is None):
        run = list(group)
        parts = [part for x in run if (part := _part(x))]
        covered = sum(part.value.size for part in parts)
        if len(parts) >= FEWEST_PARTS and covered <= LARGEST_SHARE * len(parts) * run[0].size:
            if (tiled := _side_by_side(parts, run[0])) is None:
                total = _scattered(parts, run[0].like(0.0) if total is None else total + 0.0)
                continue
            run = [tiled]
        for x in run:
            total = x if total is None else total + x
    assert total is not None
    return total


def _cut_axes(parts: list[_Part], shape: tuple[int, ...]) -> list[int]:
    return [k for k, n in enumerate(shape) if any(part.value.shape[k] != n for part in parts)]


def _side_by_side(parts: list[_Part], whole: UOp) -> UOp | None:
    """The parts as one CAT, if they lie at fixed places along one axis and do not overlap."""
    axis, *others = _cut_axes(parts, whole.shape)
    if others or any(offset.op is not Op.CONST for part in parts for offset in part.offsets):
        return None

    def gap(size: int) -> list[UOp]:
        shape = (*whole.shape[:axis], size, *whole.shape[axis + 1 :])
        return [UOp.const(0.0, whole.dtype, shape)] if size else []

    pieces, end = [], 0
    for value, offsets in sorted(parts, key=lambda part: part.offsets[axis].arg):
        if (start := offsets[axis].arg) < end:
            return None
        pieces += [*gap(start - end), value + 0.0]
        end = start + value.shape[axis]
    return UOp(Op.CAT, (*pieces, *gap(whole.shape[axis] - end)), axis)


def _scattered(parts: list[_Part], total: UOp) -> UOp:
    """`total` plus the parts. The axes that they cut count as one, whose rows are scattered."""
    cut = _cut_axes(parts, total.shape)
    order = cut + [k for k in range(len(total.shape)) if k not in cut]
    width = math.prod(total.shape[k] for k in order[len(cut) :])

    def rows(x: UOp) -> UOp:
        return x.permute(order).reshape((x.size // width, width))

    def places(part: _Part) -> UOp:
        found = UOp.const(0, dtypes.i64, (1,))
        for k in cut:
            shape = (found.size, part.value.shape[k])
            along = UOp(Op.IOTA, dtype=dtypes.i64, shape=shape[1:]).reshape((1, shape[1]))
            start = found.reshape((shape[0], 1)).expand(shape) * total.shape[k]
            found = start + along.expand(shape) + part.offsets[k].expand(shape)
            found = found.reshape((found.size,))
        return found

    indices = UOp(Op.CAT, tuple(map(places, parts)), 0)
    added = UOp(Op.CAT, tuple(rows(part.value) for part in parts), 0)
    result = UOp(Op.SCATTER_ADD, (rows(total), indices, added))
    result = result.reshape(tuple(total.shape[k] for k in order))
    return result.permute([order.index(k) for k in range(len(order))])
