"""Reshapes of padded values.

Row-major order counts true elements only, so a reshape may have to close or open the gaps:

    (2, n) to (2n,), with n = 3 of 4        a b c . d e f .    becomes    a b c d e f . .

The shapes are cut into the smallest parts that can be reshaped alone, and the factors at either end
that both have in common are left out. What remains is a gather, unless neither side has gaps.
"""

from __future__ import annotations

import math

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.sizes.padded import Padded, Room, Sizes, along, clamped, resized
from uop_tensor.engine.sizes.pattern import Size, Symbol


def reshaped(room: Room, x: Padded, sizes: Sizes) -> UOp:
    parts = _parts(room, x.sizes, sizes)
    node = x.node
    for k, (old, new) in enumerate(parts):
        before = tuple(size for _, done in parts[:k] for size in done)
        after = tuple(size for rest, _ in parts[k + 1 :] for size in rest)
        node = _regrouped(room, node, before, old, new, after)
    return node.reshape(room.shape(sizes))


def _parts(room: Room, old: Sizes, new: Sizes) -> list[tuple[Sizes, Sizes]]:
    """The two shapes, cut wherever the axes so far have always had equally many elements.

    (2h, 2w) to (h, 2, w, 2) is two reshapes of one axis each, and neither moves an element.
    """
    ends = {room.products(new[:j]): j for j in range(1, len(new))}
    parts, i, j = [], 0, 0
    for k in range(1, len(old)):
        if (end := ends.get(room.products(old[:k]), 0)) > j:
            room.assume_equal(old[:k], new[:end])
            parts.append((old[i:k], new[j:end]))
            i, j = k, end
    return [*parts, (old[i:], new[j:])]


def _regrouped(room: Room, x: UOp, before: Sizes, start: Sizes, end: Sizes, after: Sizes) -> UOp:
    """The elements of (*before, *start, *after) as (*before, *end, *after), in any shape."""
    old, new = _joined(start), _joined(end)
    outer = room.shape(before + _take_common(old, new, 0))
    inner = room.shape(_take_common(old, new, -1)[::-1] + after)
    if not old or not new:
        return x
    held = math.prod(room.shape(tuple(old)))
    unknown = [size for size in new if isinstance(size, Symbol) and size not in room.capacities]
    if len(unknown) == 1:
        room.offer(unknown[0], held // math.prod(room.capacity(n) for n in new if n not in unknown))
    count, has_gaps = math.prod(room.shape(tuple(new))), _has_gaps(old) or _has_gaps(new)
    if not has_gaps and count == held:
        return x
    if not has_gaps:
        return resized(x.reshape((*outer, held, *inner)), (*outer, count, *inner))
    places = _places(room, tuple(old), tuple(new))
    if x.op is Op.IOTA and x.size == held:
        return places.cast(x.dtype)
    sizes = before + start + after
    rows = room.true_part(Padded(x.reshape(room.shape(sizes)), sizes))
    rows, k = rows.reshape((*outer, held, *inner)), len(outer)
    order = [k, *range(k), *range(k + 1, len(rows.shape))]
    found = UOp(Op.GATHER, (rows.permute(order), places.reshape((count,))))
    return found.permute([order.index(axis) for axis in range(len(order))])


def _joined(sizes: Sizes) -> list[Size]:
    """The shape with neighbouring fixed axes made one, and with none of size 1."""
    joined: list[Size] = []
    for size in sizes:
        if joined and isinstance(size, int) and isinstance(last := joined[-1], int):
            joined[-1] = last * size
        else:
            joined.append(size)
    return [size for size in joined if size != 1]


def _take_common(old: list[Size], new: list[Size], end: int) -> Sizes:
    """Remove from one end of both shapes the factors that they share, and give those."""
    common: list[Size] = []
    while old and new:
        a, b = old[end], new[end]
        if a == b:
            common.append(a)
            del old[end], new[end]
        elif isinstance(a, int) and isinstance(b, int) and (factor := math.gcd(a, b)) > 1:
            common.append(factor)
            for shape, size in ((old, a), (new, b)):
                shape[end] = size // factor
                if size == factor:
                    del shape[end]
        else:
            break
    return tuple(common)


def _has_gaps(sizes: list[Size]) -> bool:
    return any(isinstance(size, Symbol) for size in sizes[1:])


def _places(room: Room, old: Sizes, new: Sizes) -> UOp:
    """For each element of the new shape, where it lies among the old one's capacities."""
    shape, held = room.shape(new), math.prod(room.shape(old))
    dtype = dtypes.i32 if max(held, math.prod(shape)) < 2**30 else dtypes.i64

    def length(size: Size) -> UOp:
        return room.length(size).cast(dtype).expand(shape)

    rank = along(shape, 0, dtype)
    for k in range(1, len(new)):
        rank = rank * length(new[k]) + along(shape, k, dtype)
    if not _has_gaps(list(old)):
        return clamped(rank, 0, held - 1)
    place, stride = rank.like(0), 1
    for size in old[:0:-1]:
        place, rank = place + rank % length(size) * stride, rank // length(size)
        stride *= room.capacity(size)
    # Dividing is dear, so the places are stored. Every reshape between these shapes shares them.
    return clamped(place + clamped(rank, 0, held // stride - 1) * stride, 0, held - 1).apply(
        Op.STAGE
    )
