"""The typing rules: from an op and its operands to a dtype and a shape, or to an error.

Nothing converts or broadcasts by itself. Rules about whole programs, such as the order of memory
versions, are checked elsewhere; these need only one node.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.ops import DOT_OPS, MATH_OPS, Op, Repeat, Window

if TYPE_CHECKING:
    from uop_ir.node import UOp

Shape = tuple[int, ...]
Type = tuple[DType, Shape]

_INTS = (dtypes.i32, dtypes.i64, dtypes.u8, dtypes.i8, dtypes.i16, dtypes.u16)
_FLOATS = (dtypes.f32, dtypes.f64)
_NUMBERS = _INTS + _FLOATS
_BITS = (*_INTS, dtypes.bool)
_EFFECT: Type = (dtypes.void, ())

# For each elementwise op but WHERE and the casts: how many operands, and of which dtypes.
_SIGNATURES: dict[Op, tuple[int, tuple[DType, ...]]] = {
    **dict.fromkeys((*MATH_OPS, Op.RECIP, Op.ABS, Op.FLOOR, Op.ROUND), (1, _FLOATS)),
    **dict.fromkeys((Op.FDIV, Op.POW), (2, _FLOATS)),
    **dict.fromkeys((Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.CMPLT), (2, _NUMBERS)),
    **dict.fromkeys((Op.DIV, Op.MOD, Op.SHL, Op.SHR), (2, _INTS)),
    **dict.fromkeys((Op.XOR, Op.AND, Op.OR), (2, _BITS)),
    **dict.fromkeys(DOT_OPS, (2, (dtypes.i32,))),
    Op.CMPEQ: (2, (*_NUMBERS, dtypes.bool)),
}
_COMPARISONS = frozenset((Op.CMPLT, Op.CMPEQ))
_TAKE_MEMORY_FIRST = frozenset((Op.SHRINK, Op.LOAD, Op.STORE, Op.AFTER, Op.PREFETCH))
_TAKE_EFFECTS = frozenset((Op.AFTER, Op.END, Op.KERNEL, Op.LAST, Op.HISTORY))


class _MismatchError(Exception):
    """What a rule expected, and what it found."""


def infer(op: Op, src: tuple[UOp, ...], arg: Any, dtype: DType | None, shape: Shape | None) -> Type:
    """The dtype and shape of a node, given those that it states, if any."""
    try:
        if op not in _TAKE_EFFECTS:
            for x in src[1:] if op in _TAKE_MEMORY_FIRST else src:
                if x.dtype is dtypes.void or x.is_memory:
                    raise _MismatchError("a value", _describe(x))
        if op in _SIGNATURES:
            return _elementwise(op, src)
        least, most, rule = _RULES[op]
        if not least <= len(src) <= most:
            raise _MismatchError(_operands(least, most), len(src))
        if shape and min(shape) < 0:
            raise _MismatchError("sizes of 0 or more", shape)
        return rule(src, arg, dtype, shape)
    except _MismatchError as error:
        raise InvalidGraphError("{}: expected {}, found {}".format(op, *error.args)) from None


def window_positions(shape: Shape, window: Window) -> Shape:
    """How many windows fit along each of the last axes of `shape`."""
    sizes = shape[len(shape) - len(window.size) :]
    return tuple((n - (k - 1) * d - 1) // s + 1 for n, k, s, d in zip(sizes, *window, strict=True))


def _describe(x: UOp) -> str:
    if x.dtype is dtypes.void:
        return f"the effect of `{x.op}`"
    return f"{x.dtype} {'memory' if x.is_memory else 'value'} of shape {x.shape}"


def _operands(least: int, most: float) -> str:
    return f"{'at least ' * (most > least)}{least} operand{'s' * (least != 1)}"


def _expect(holds: object, expected: str, found: object) -> None:
    if not holds:
        raise _MismatchError(expected, _describe(found) if hasattr(found, "src") else found)  # type: ignore[arg-type]


def _one_of(allowed: tuple[DType, ...], dtype: DType) -> None:
    if dtype not in allowed:
        raise _MismatchError(" or ".join(map(str, allowed)), dtype)


def _alike(first: UOp, *others: UOp) -> Type:
    for x in others:
        if x.dtype is not first.dtype:
            raise _MismatchError("operands of one dtype", f"{first.dtype} and {x.dtype}")
        if x.shape != first.shape:
            raise _MismatchError("operands of one shape", f"{first.shape} and {x.shape}")
    return first.dtype, first.shape


def _indices(*indices: UOp) -> None:
    for i in indices:
        _expect(i.dtype in _INTS[:2] and not i.shape, "an i32 or i64 scalar", i)


def _elementwise(op: Op, src: tuple[UOp, ...]) -> Type:
    count, allowed = _SIGNATURES[op]
    if len(src) != count:
        raise _MismatchError(_operands(count, count), len(src))
    dtype, shape = _alike(*src)
    _one_of(allowed, dtype)
    return dtypes.bool if op in _COMPARISONS else dtype, shape


# Each rule below takes the operands, the arg, and the stated dtype and shape.


def _leaf(src: Any, arg: Any, dtype: DType, shape: Shape | None) -> Type:
    _one_of(dtypes.all, dtype)
    return dtype, shape or ()


def _storage(src: Any, arg: Any, dtype: DType, shape: Shape) -> Type:
    _expect(len(shape) == 1, "one axis", shape)
    return _leaf(src, arg, dtype, shape)


def _iota(src: Any, arg: Any, dtype: DType, shape: Shape) -> Type:
    _one_of(_INTS, dtype)
    return _storage(src, arg, dtype, shape)


def _first(src: tuple[UOp, ...], *_: Any) -> Type:
    return src[0].dtype, src[0].shape


def _where(src: tuple[UOp, ...], *_: Any) -> Type:
    dtype, shape = _alike(*src[1:])
    _expect(src[0].dtype is dtypes.bool, "a bool condition", src[0])
    if src[0].shape != shape:
        raise _MismatchError(f"a condition of shape {shape}", src[0].shape)
    return dtype, shape


def _cast(src: tuple[UOp, ...], arg: Any, dtype: DType, shape: Any) -> Type:
    _one_of(dtypes.all, dtype)
    return dtype, src[0].shape


def _bitcast(src: tuple[UOp, ...], arg: Any, dtype: DType, shape: Any) -> Type:
    _one_of(_NUMBERS, src[0].dtype)
    _one_of(tuple(d for d in _NUMBERS if d.itemsize == src[0].dtype.itemsize), dtype)
    return dtype, src[0].shape


def _reshape(src: tuple[UOp, ...], arg: Any, dtype: Any, shape: Shape) -> Type:
    if math.prod(shape) != src[0].size:
        raise _MismatchError(f"a shape of {src[0].size} elements, like {src[0].shape}", shape)
    return src[0].dtype, shape


def _permute(src: tuple[UOp, ...], order: Shape, *_: Any) -> Type:
    shape = src[0].shape
    if sorted(order) != list(range(len(shape))):
        raise _MismatchError(f"each of the {len(shape)} axes once", order)
    return src[0].dtype, tuple([shape[k] for k in order])


def _pad(src: tuple[UOp, ...], pads: tuple[tuple[int, int], ...], *_: Any) -> Type:
    shape = src[0].shape
    _expect(len(pads) == len(shape), f"a pair of amounts for each of {len(shape)} axes", pads)
    _expect(all(min(pair) >= 0 for pair in pads), "amounts of 0 or more", pads)
    return src[0].dtype, tuple(n + sum(pair) for n, pair in zip(shape, pads, strict=True))


def _shrink(src: tuple[UOp, ...], arg: Any, dtype: Any, shape: Shape) -> Type:
    x, *offsets = src
    _expect(x.dtype is not dtypes.void, "a value or memory", x)
    _indices(*offsets)
    if x.is_memory:
        _expect(len(offsets) == 1, "one offset into memory", len(offsets))
        _expect(len(shape) <= 1, "a view with at most one axis", shape)
        fits = math.prod(shape) <= x.size
    else:
        _expect(len(offsets) == len(x.shape), "an offset for each axis", len(offsets))
        fits = len(shape) == len(x.shape) and all(map(int.__le__, shape, x.shape))
    if not fits:
        raise _MismatchError(f"a window inside {x.shape}", shape)
    return x.dtype, shape


def _expand(src: tuple[UOp, ...], arg: Any, dtype: Any, shape: Shape) -> Type:
    old = src[0].shape
    if old and (
        len(old) != len(shape) or any(a != b and a != 1 for a, b in zip(old, shape, strict=True))
    ):
        raise _MismatchError(f"{old} with only its axes of size 1 grown", shape)
    return src[0].dtype, shape


def _stack(src: tuple[UOp, ...], *_: Any) -> Type:
    dtype, shape = _alike(*src)
    return dtype, (len(src), *shape)


def _index(src: tuple[UOp, ...], *_: Any) -> Type:
    x, *indices = src
    _indices(*indices)
    _expect(len(indices) <= len(x.shape), f"at most {len(x.shape)} indices", len(indices))
    return x.dtype, x.shape[len(indices) :]


def _reduce(src: tuple[UOp, ...], arg: Any, *_: Any) -> Type:
    dtype, shape = _scan(src, arg.op)
    _expect(1 <= arg.pop <= len(shape), f"pop from 1 to {len(shape)}", arg.pop)
    return dtype, shape[arg.pop :]


def _prefix(src: tuple[UOp, ...], *_: Any) -> Type:
    x, *lengths = src
    _expect(len(lengths) == len(x.shape), f"a length for each axis of {x.shape}", len(lengths))
    for length in lengths:
        _expect(length.dtype is dtypes.i64 and not length.shape, "an i64 scalar", length)
    return _first(src)


def _reduce_prefix(src: tuple[UOp, ...], arg: Any, *_: Any) -> Type:
    _prefix(src)
    return _reduce(src, arg)


def _scan(src: tuple[UOp, ...], op: Op, *_: Any) -> Type:
    _one_of(_NUMBERS, src[0].dtype)
    _expect(op in (Op.ADD, Op.MUL, Op.MAX), "add, mul or max", op)
    _expect(src[0].shape, "at least one axis", src[0])
    return _first(src)


def _argsort(src: tuple[UOp, ...], *_: Any) -> Type:
    return dtypes.i64, _scan(src, Op.MAX)[1]


def _flip(src: tuple[UOp, ...], axes: Shape, *_: Any) -> Type:
    existing = tuple(k for k in range(len(src[0].shape)) if k in axes)
    _expect(axes == existing, f"axes of {src[0].shape}, in increasing order", axes)
    return _first(src)


def _cat(src: tuple[UOp, ...], axis: int, *_: Any) -> Type:
    dtype, shape = _first(src)
    _expect(0 <= axis < len(shape), f"an axis of {shape}", axis)
    before, after = shape[:axis], shape[axis + 1 :]
    for x in src:
        fits = len(x.shape) == len(shape) and (x.shape[:axis], x.shape[axis + 1 :]) == (
            before,
            after,
        )
        _expect(fits and x.dtype is dtype, f"{dtype} and {shape}, but for axis {axis}", x)
    return dtype, (*before, sum(x.shape[axis] for x in src), *after)


def _windowed(shape: Shape, window: Window) -> Shape:
    count = len(window.size)
    sound = count <= len(shape) and all(len(p) == count > 0 and min(p) >= 1 for p in window)
    _expect(sound, f"a positive size, step and dilation for some last axes of {shape}", window)
    positions = window_positions(shape, window)
    _expect(min(positions) >= 1, f"a window that fits in {shape}", window)
    return (*shape[:-count], *positions, *window.size)


def _window(src: tuple[UOp, ...], window: Window, *_: Any) -> Type:
    return src[0].dtype, _windowed(src[0].shape, window)


def _fold(src: tuple[UOp, ...], window: Window, dtype: Any, shape: Shape) -> Type:
    _one_of(_NUMBERS, src[0].dtype)
    _expect(src[0].shape == _windowed(shape, window), f"the windows of {shape}", src[0])
    return src[0].dtype, shape


def _gather(src: tuple[UOp, ...], *_: Any) -> Type:
    x, indices = src[:2]
    _one_of(_INTS[:2], indices.dtype)
    _expect(x.shape, "at least one axis", x)
    return x.dtype, indices.shape + x.shape[1:]


def _scatter_add(src: tuple[UOp, ...], *_: Any) -> Type:
    _one_of(_NUMBERS, src[0].dtype)
    dtype, shape = _gather(src)
    _expect(_first(src[2:]) == (dtype, shape), f"{dtype} rows of shape {shape}", src[2])
    return _first(src)


def _update(src: tuple[UOp, ...], *_: Any) -> Type:
    x, patch, *offsets = src
    _expect(patch.dtype is x.dtype, f"a patch of {x.dtype}", patch)
    _shrink((x, *offsets), None, None, patch.shape)
    return _first(src)


def _load(src: tuple[UOp, ...], *_: Any) -> Type:
    _expect(src[0].is_memory, "memory", src[0])
    return _first(src)


def _store(src: tuple[UOp, ...], *_: Any) -> Type:
    _load(src)
    _alike(*src)
    return _EFFECT


def _prefetch(src: tuple[UOp, ...], *_: Any) -> Type:
    _load(src)
    return _EFFECT


def _after(src: tuple[UOp, ...], *_: Any) -> Type:
    _expect(src[0].op in (Op.BUFFER, Op.ALLOC, Op.AFTER), "a buffer, alloc or after", src[0])
    _expect(src[1].op in (Op.STORE, Op.END, Op.KERNEL), "a store or an end", src[1])
    return _first(src)


def _range(src: tuple[UOp, ...], *_: Any) -> Type:
    _indices(*src)
    return _first(src)


def _end(src: tuple[UOp, ...], *_: Any) -> Type:
    _expect(src[-1].op is Op.RANGE, "a range as the last operand", src[-1])
    for effect in src[:-1]:
        _expect(effect.op in (Op.STORE, Op.END, Op.CHECK, Op.PREFETCH), "a store or an end", effect)
    return _EFFECT


def _check(src: tuple[UOp, ...], *_: Any) -> Type:
    _one_of((dtypes.bool,), src[-1].dtype)
    return _EFFECT


def _guard(src: tuple[UOp, ...], *_: Any) -> Type:
    _check(src)
    return _first(src)


def _assert(src: tuple[UOp, ...], *_: Any) -> Type:
    _alike(*src)
    return _EFFECT


def _kernel(src: tuple[UOp, ...], kernel: Any, *_: Any) -> Type:
    _expect(len(src) == len(kernel.params), f"{len(kernel.params)} operands", len(src))
    for x, param in zip(src, kernel.params, strict=True):
        _expect((x.dtype, x.size) == (param.dtype, param.size), f"{param.size} of {param.dtype}", x)
    return _EFFECT


def _repeat(src: tuple[UOp, ...], loop: Repeat, *_: Any) -> Type:
    (count, *given), carries = src, len(loop.nexts)
    _expect(count.dtype is dtypes.i64 and not count.shape, "an i64 scalar", count)
    _expect(len(given) >= carries + loop.sequences, "an operand for each variable", len(given))
    for start, following in zip(given, loop.nexts, strict=False):
        _alike(start, following)
    for rows in given[carries : carries + loop.sequences]:
        _expect(rows.shape[:1] == (loop.steps,), f"{loop.steps} rows", rows)
    return _EFFECT


def _last(src: tuple[UOp, ...], carry: UOp, *_: Any) -> Type:
    _history(src, carry)
    _expect(carry.op is Op.PARAM and carry.arg < len(src[0].arg.nexts), "a carry's param", carry)
    return carry.dtype, carry.shape


def _history(src: tuple[UOp, ...], value: UOp, *_: Any) -> Type:
    _expect(src[0].op is Op.REPEAT, "a repeat", src[0])
    return value.dtype, (src[0].arg.steps, *value.shape)


_MANY = math.inf
# For each other op: the least and the most operands, and its rule.
_RULES: dict[Op, tuple[int, float, Callable[..., Type]]] = {
    **dict.fromkeys((Op.CONST, Op.PARAM, Op.ARRAY), (0, 0, _leaf)),
    **dict.fromkeys((Op.BUFFER, Op.ALLOC), (0, 0, _storage)),
    **dict.fromkeys((Op.DETACH, Op.STAGE), (1, 1, _first)),
    Op.IOTA: (0, 0, _iota),
    Op.WHERE: (3, 3, _where),
    Op.CAST: (1, 1, _cast),
    Op.BITCAST: (1, 1, _bitcast),
    Op.RESHAPE: (1, 1, _reshape),
    Op.PERMUTE: (1, 1, _permute),
    Op.PAD: (1, 1, _pad),
    Op.SHRINK: (1, _MANY, _shrink),
    Op.EXPAND: (1, 1, _expand),
    Op.STACK: (1, _MANY, _stack),
    Op.INDEX: (1, _MANY, _index),
    Op.REDUCE: (1, 1, _reduce),
    Op.PREFIX: (1, _MANY, _prefix),
    Op.REDUCE_PREFIX: (1, _MANY, _reduce_prefix),
    Op.SCAN: (1, 1, _scan),
    Op.ARGSORT: (1, 1, _argsort),
    Op.FLIP: (1, 1, _flip),
    Op.CAT: (1, _MANY, _cat),
    Op.WINDOW: (1, 1, _window),
    Op.FOLD: (1, 1, _fold),
    Op.GATHER: (2, 2, _gather),
    Op.SCATTER_ADD: (3, 3, _scatter_add),
    Op.UPDATE: (2, _MANY, _update),
    Op.LOAD: (1, 1, _load),
    Op.STORE: (2, 2, _store),
    Op.PREFETCH: (1, 1, _prefetch),
    Op.AFTER: (2, 2, _after),
    Op.RANGE: (1, 1, _range),
    Op.END: (2, _MANY, _end),
    Op.CHECK: (1, 1, _check),
    Op.GUARD: (2, 2, _guard),
    Op.ASSERT: (2, 2, _assert),
    Op.KERNEL: (0, _MANY, _kernel),
    Op.REPEAT: (1, _MANY, _repeat),
    Op.LAST: (1, 1, _last),
    Op.HISTORY: (1, 1, _history),
    Op.CALL: (1, _MANY, _first),
}
