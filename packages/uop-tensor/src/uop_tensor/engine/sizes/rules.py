"""Each op on padded values.

An op needs a rule only if the padding could reach a true element or make a fault, or if the place
of an element depends on a true size:

    sum         folds only the true terms
    flip        moves the true elements back to the front
    div         divides by 1 in the padding
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from uop_ir import ELEMENTWISE_OPS, Hazard, Loop, Op, UOp, dtypes
from uop_tensor.engine.sizes.form import Step, Variable
from uop_tensor.engine.sizes.padded import Padded, Room, Sizes, clamped, resized
from uop_tensor.engine.sizes.pattern import Size, Symbol
from uop_tensor.engine.sizes.reshaping import reshaped
from uop_tensor.engine.value import Shape

# The params of a loop's body are numbered from here, apart from those of the plan around it.
_FIRST_VARIABLE = 1 << 30


class NoRuleError(Exception):
    """An op cannot run on padded values, so each of its shapes needs a plan of its own."""


class Use(NamedTuple):
    """A step, on these operands, with this true shape. A pad also has its `amounts`."""

    step: Step
    src: Sequence[Padded]
    sizes: Sizes
    amounts: Sizes = ()

    def on(self, *src: UOp, shape: Shape | None = None) -> UOp:
        return UOp(self.step.op, src, self.step.arg, self.step.dtype, shape)


def padded(room: Room, use: Use) -> Padded:
    if use.step.op is Op.REPEAT:
        return Padded(_repeat(room, use), use.sizes)
    if isinstance(use.step.arg, Variable):
        number = _FIRST_VARIABLE + use.step.arg.position
        return Padded(UOp.param(number, use.step.dtype, room.shape(use.sizes)), use.sizes)
    if 0 in use.sizes:
        return Padded(UOp.const(0, use.step.dtype, room.shape(use.sizes)), use.sizes)
    if rule := _RULES.get(use.step.op):
        return room.fitted(rule(room, use), use.sizes)
    shapes = (use.sizes, *(x.sizes for x in use.src))
    if use.step.op is Op.PARAM or any(isinstance(n, Symbol) for sizes in shapes for n in sizes):
        raise NoRuleError(f"`{use.step.op}` cannot take a size that changes")
    return Padded(_of_stated_shape(room, use), use.sizes)


def _as_it_is(room: Room, use: Use) -> UOp:
    return use.on(*[x.node for x in use.src])


def _of_stated_shape(room: Room, use: Use) -> UOp:
    return use.on(*[x.node for x in use.src], shape=room.shape(use.sizes))


def _changing(sizes: Sizes) -> list[int]:
    return [k for k, size in enumerate(sizes) if isinstance(size, Symbol)]


# ---- Faults. The padding must cause none, and an index must lie inside the true size.

_OUT_OF_RANGE = Hazard("index", "an index or an offset is out of range")


def _elementwise(room: Room, use: Use) -> UOp:
    """The last operand is a divisor, a shift's amount, or what is cast: 1 is safe for all."""
    if use.step.op not in (Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.CAST) or not use.step.may_fault:
        return _as_it_is(room, use)
    return use.on(*[x.node for x in use.src[:-1]], room.masked(use.src[-1], 1))


def _guard(room: Room, use: Use) -> UOp:
    x, condition = use.src
    return UOp(
        Op.GUARD, (x.node, room.masked(condition, True)), Hazard(use.step.arg, "a check failed")
    )


def _checked(room: Room, use: Use, start: Padded, whole: Size, width: Size = 1) -> UOp:
    """An index, or the start of a window, that faults just where the true one would.

    A fixed one is checked before the plan is chosen. So it stays a constant, and the steps of a
    Python loop are rolled up as they are at the true size.
    """
    if not use.step.may_fault:
        return start.node
    if isinstance(start.literal, int) and start.literal >= 0:
        room.assume_inside(start.literal, width, whole)
        return start.node
    last = (room.length(whole) - room.length(width)).expand(start.node.shape)
    wide = start.node.cast(dtypes.i64)
    fits = Padded(wide.lt(0).apply(Op.OR, last.lt(wide)) ^ True, start.sizes)
    return UOp(Op.GUARD, (start.node, room.masked(fits, True)), _OUT_OF_RANGE)


def _index_into(room: Room, use: Use, index: Padded, size: Size) -> UOp:
    return clamped(_checked(room, use, index, size), 0, max(room.capacity(size) - 1, 0))


# ---- Windows


def _corner(
    room: Room, use: Use, x: Padded, offsets: Sequence[Padded], sizes: Sizes
) -> tuple[UOp, list[UOp]]:
    """`x`, with room for a window's own padding too, and the offsets of that window."""
    starts, needed = [], []
    for offset, whole, width in zip(offsets, x.sizes, sizes, strict=True):
        held, first = room.capacity(whole), offset.literal
        room.capacity(width, at_most=held - first if isinstance(first, int) else held)
        last = 0 if width is whole else max(held - (width if isinstance(width, int) else 2), 0)
        starts.append(clamped(_checked(room, use, offset, whole, width), 0, last))
        needed.append(max(held, starts[-1].bounds[1] + room.capacity(width)))
    return resized(x.node, tuple(needed)), starts


def _shrink(room: Room, use: Use) -> UOp:
    whole, *offsets = use.src
    if not all(isinstance(offset.literal, int) for offset in offsets):
        whole = whole._replace(node=room.true_part(whole))
    x, starts = _corner(room, use, whole, offsets, use.sizes)
    return x.shrink(starts, room.shape(use.sizes))


def _update(room: Room, use: Use) -> UOp:
    """The patch's padding must leave what it covers as it was."""
    whole, patch, *offsets = use.src
    x, starts = _corner(room, use, whole, offsets, patch.sizes)
    partial = [k for k in _changing(patch.sizes) if patch.sizes[k] is not whole.sizes[k]]
    new = patch.node
    if (inside := room.inside(patch, partial)) is not None:
        new = inside.where(new, x.shrink(starts, new.shape))
    return use.on(x, new, *starts)


def _index(room: Room, use: Use) -> UOp:
    x, *indices = use.src
    return room.true_part(x).index(
        *map(functools.partial(_index_into, room, use), indices, x.sizes)
    )


def _pad(room: Room, use: Use) -> UOp:
    (x,), befores, afters = use.src, use.amounts[::2], use.amounts[1::2]
    inner = room.masked(x, 0, [k for k in _changing(x.sizes) if afters[k] != 0])
    for size, held, before, after in zip(use.sizes, inner.shape, befores, afters, strict=True):
        if isinstance(before, int) and isinstance(after, int):
            room.offer(size, before + held + after)
    shape = room.shape(use.sizes)
    if all(isinstance(before, int) for before in befores):
        axes = zip(room.shape(befores), inner.shape, shape, strict=True)
        return inner.pad([(before, max(n - before - held, 0)) for before, held, n in axes])
    starts = [
        clamped(room.constant(b, dtypes.i64), 0, n) for b, n in zip(befores, shape, strict=True)
    ]
    return _pasted([(inner, starts)], shape)


def _pasted(parts: Sequence[tuple[UOp, Sequence[UOp]]], shape: Shape) -> UOp:
    """Zeros of at least `shape`, with each part written in turn at its offsets."""
    for part, starts in parts:
        ends = (start.bounds[1] + n for start, n in zip(starts, part.shape, strict=True))
        shape = tuple(map(max, shape, ends))
    result = UOp.const(0, parts[0][0].dtype, shape)
    for part, starts in parts:
        result = UOp(Op.UPDATE, (result, part, *starts))
    return result


def _cat(room: Room, use: Use) -> UOp:
    """Each part is written over the padding of the one before."""
    axis, zero = use.step.arg, room.length(0)
    if not any(isinstance(x.sizes[axis], Symbol) for x in use.src[:-1]):
        return _as_it_is(room, use)
    parts, start = [], zero
    for x in use.src:
        parts.append(
            (room.true_part(x), [start if k == axis else zero for k in range(len(x.sizes))])
        )
        start += room.length(x.sizes[axis])
    return _pasted(parts, use.src[0].node.shape)


def _flip(room: Room, use: Use) -> UOp:
    (x,) = use.src
    shape, starts = x.node.shape, [room.length(0)] * len(x.sizes)
    for k in set(use.step.arg) & set(_changing(x.sizes)):
        starts[k] = -room.length(x.sizes[k]) + shape[k]
    roomy = tuple(start.bounds[1] + n for start, n in zip(starts, shape, strict=True))
    return resized(use.on(room.true_part(x)), roomy).shrink(starts, shape)


def _window(room: Room, use: Use) -> UOp:
    """The image is fitted to the places, so that a convolution's nodes stay next to each other."""
    (x,), window = use.src, use.step.arg
    count, shape = len(window.size), list(x.node.shape)
    places = use.sizes[-2 * count : -count]
    for k, size, taps, step, dilation in zip(range(-count, 0), places, *window, strict=True):
        room.offer(size, held := (shape[k] - (taps - 1) * dilation - 1) // step + 1)
        shape[k] += (room.capacity(size) - held) * step
    return use.on(resized(x.node, tuple(shape)))


def _fold(room: Room, use: Use) -> UOp:
    (x,), window = use.src, use.step.arg
    count = len(window.size)
    axes = range(len(x.sizes) - 2 * count, len(x.sizes) - count)
    shape = list(x.node.shape[: axes.start])
    for k, size, taps, step, dilation in zip(axes, use.sizes[-count:], *window, strict=True):
        least = (x.node.shape[k] - 1) * step + (taps - 1) * dilation + 1
        room.offer(size, least + step - 1)
        shape.append(min(max(room.capacity(size), least), least + step - 1))
    return use.on(room.masked(x, 0, axes), shape=tuple(shape))


def check_convolutions(uses: Collection[Use]) -> None:
    """Refuse the sizes that decide how a convolution is summed, and so would decide its bits.

    They are its kernel's, which is reshaped to have one place, and where its result is cropped.
    """
    windows = {use.step.arg.size for use in uses if use.step.op in (Op.WINDOW, Op.FOLD)}
    for use in uses if windows else ():
        if use.step.op is Op.RESHAPE and _changing(use.sizes):
            channels, taps = use.src[0].sizes[1:2], use.src[0].sizes[2:]
            end = (*channels, *[1] * len(taps), *taps)
            if taps in windows and use.sizes[-len(end) :] == end:
                raise NoRuleError("a convolution's kernel cannot change its size")
        if use.step.op is Op.SHRINK and any(isinstance(x.literal, Symbol) for x in use.src[1:]):
            x = use.src[0].node
            while x.op in (Op.SHRINK, Op.PAD, Op.PREFIX):
                x = x.src[0]
            if x.op is Op.FOLD:
                raise NoRuleError("a transposed convolution cannot change its cropping")


# ---- Folds and lookups


def _reduce(room: Room, use: Use) -> UOp:
    (x,), (op, pop) = use.src, use.step.arg
    return x.node.reduce(op, pop, room.lengths(x.sizes))


def _argsort(room: Room, use: Use) -> UOp:
    """The sort is stable, so padding that holds the greatest value stays at the end."""
    (x,) = use.src
    greatest = math.nan if x.node.dtype.is_float else x.node.dtype.limits[1]
    return use.on(room.masked(x, greatest, [len(x.sizes) - 1]))


def _gather(room: Room, use: Use) -> UOp:
    x, indices = use.src
    return use.on(room.true_part(x), _index_into(room, use, indices, x.sizes[0]))


def _scatter_add(room: Room, use: Use) -> UOp:
    """Adding -0.0 changes no float, not even the sign of a zero."""
    x, indices, rows = use.src
    added = room.masked(rows, -0.0 if x.node.dtype.is_float else 0, range(len(indices.sizes)))
    return use.on(x.node, _index_into(room, use, indices, x.sizes[0]), added)


# ---- Loops. The body's steps follow the same rules, so the body needs the symbols' values too.


def _repeat(room: Room, use: Use) -> UOp:
    """The loop stops after the true number of rows."""
    (count, *rest), (reverse, carries, sequences), (rows,) = use.src, use.step.arg, use.sizes
    given = (len(rest) - carries) // 2
    pairs = [(v.node, x.node) for x, v in zip(rest[:given], rest[given:], strict=False)]
    length = room.length(rows)
    visited = length if count.literal == rows else count.node.apply(Op.MIN, length)
    loop = Loop(room.capacity(rows), reverse, visited)
    loop.starts, loop.sequences = dict(pairs[:carries]), dict(pairs[carries:][:sequences])
    loop.constants = dict(pairs[carries + sequences :]) | {room.table: room.table}
    loop.nexts = {
        v: _true_part(room, x) for v, x in zip(loop.starts, rest[2 * given :], strict=True)
    }
    results = loop.close()
    room.loops[results.repeat] = results.answer
    return results.repeat


def _result(room: Room, use: Use) -> UOp:
    loop, value = use.src
    return room.loops[loop.node]((use.step.op, _true_part(room, value)))


def _true_part(room: Room, x: Padded) -> UOp:
    return x.node if x.node.op is Op.PARAM else room.true_part(x)


_RULES: dict[Op, Callable[[Room, Use], UOp]] = {
    **dict.fromkeys(ELEMENTWISE_OPS, _elementwise),
    **dict.fromkeys((Op.STAGE, Op.PERMUTE, Op.STACK, Op.SCAN), _as_it_is),
    **dict.fromkeys((Op.EXPAND, Op.IOTA), _of_stated_shape),
    Op.DETACH: lambda room, use: use.src[0].node,
    Op.RESHAPE: lambda room, use: reshaped(room, use.src[0], use.sizes),
    Op.GUARD: _guard,
    Op.SHRINK: _shrink,
    Op.UPDATE: _update,
    Op.INDEX: _index,
    Op.PAD: _pad,
    Op.CAT: _cat,
    Op.FLIP: _flip,
    Op.WINDOW: _window,
    Op.FOLD: _fold,
    Op.REDUCE: _reduce,
    Op.ARGSORT: _argsort,
    Op.GATHER: _gather,
    Op.SCATTER_ADD: _scatter_add,
    Op.LAST: _result,
    Op.HISTORY: _result,
}
