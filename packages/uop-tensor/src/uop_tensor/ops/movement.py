"""Operations that rearrange elements and compute nothing."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply, number
from uop_tensor.engine.value import Shape
from uop_tensor.ops.rules import (
    Axes,
    axes_of,
    axis_of,
    either,
    move_axis,
    positions,
    promote,
    replaced,
    sizes_of,
    stretch,
    whole,
)
from uop_tensor.ops.views import view

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Size = int | Sequence[int]


def _moved(build: Callable[..., UOp], x: Tensor, *settings: Hashable) -> Tensor:
    """`apply`, for a result through which `x` can be written."""
    return view(x, lambda whole: apply(build, (whole,), *settings))


def reshape(x: Tensor, *shape: Size) -> Tensor:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    return _moved(_reshape, x, sizes_of(shape))


def _reshape(x: UOp, shape: Shape) -> UOp:
    known = math.prod(n for n in shape if n != -1)
    sizes = tuple(x.size // known if n == -1 and known else n for n in shape)
    if shape.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ValueError(f"reshape: the {x.size} elements of {x.shape} do not make {shape}")
    return x.reshape(sizes)


def flatten(
    x: Tensor, start: int = 0, end: int = -1, *, start_dim: int | None = None, end_dim: int = -1
) -> Tensor:
    """Merge the axes from `start` to `end`, both included."""
    return _moved(_flatten, x, either(start, start_dim), end if end_dim == -1 else end_dim)


def _flatten(x: UOp, start: int, end: int) -> UOp:
    first, last = axis_of(start, len(x.shape)), axis_of(end, len(x.shape)) + 1
    if first >= last:
        raise ValueError(f"flatten: axis {start} comes after axis {end}")
    return x.reshape((*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))


def unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split axis `dim` into several. One size may be -1."""
    return reshape(x, replaced(x.shape, axis_of(dim, x.ndim), *sizes))


def unsqueeze(x: Tensor, axis: int = 0, *, dim: int | None = None) -> Tensor:
    """Insert an axis of size 1."""
    k = axis_of(either(axis, dim), x.ndim + 1)
    return _moved(_reshape, x, (*x.shape[:k], 1, *x.shape[k:]))


def squeeze(x: Tensor, axis: Axes = None, *, dim: Axes = None) -> Tensor:
    """Drop those of the axes, by default all, that have size 1."""
    axes = axes_of(either(axis, dim), x.ndim)
    return reshape(x, [n for k, n in enumerate(x.shape) if n != 1 or k not in axes])


def permute(x: Tensor, *order: Size) -> Tensor:
    """Axis k of the result is axis `order[k]` of `x`."""
    return _moved(_permute, x, sizes_of(order))


def _permute(x: UOp, order: Shape) -> UOp:
    axes = [axis_of(k, len(x.shape)) for k in order]
    if sorted(axes) != list(range(len(x.shape))):
        raise ValueError(f"permute: {order} must name each axis of {x.shape} once")
    return x.permute(axes)


def transpose(
    x: Tensor, a: int = -1, b: int = -2, *, dim0: int | None = None, dim1: int | None = None
) -> Tensor:
    """Swap two axes. With the defaults, a vector or a scalar stays as it is."""
    return _moved(_transpose, x, either(a, dim0), either(b, dim1))


def _transpose(x: UOp, a: int, b: int) -> UOp:
    rank = len(x.shape)
    if rank < 2 and (a, b) == (-1, -2):
        return x
    a, b = axis_of(a, rank), axis_of(b, rank)
    return x.permute([b if k == a else a if k == b else k for k in range(rank)])


def movedim(x: Tensor, source: int, destination: int) -> Tensor:
    """Move one axis to another place."""
    return _moved(move_axis, x, axis_of(source, x.ndim), axis_of(destination, x.ndim))


def expand(x: Tensor, *shape: Size) -> Tensor:
    """Broadcast to `shape`, in which -1 keeps a size."""
    return apply(_expand, (x,), sizes_of(shape))


def _expand(x: UOp, shape: Shape) -> UOp:
    new = len(shape) - len(x.shape)
    pairs = list(zip(x.shape, shape[new:], strict=False))
    sizes = (*shape[:new], *(old if n == -1 else n for old, n in pairs))
    if new < 0 or min(sizes, default=0) < 0 or any(n not in (-1, m) and m != 1 for m, n in pairs):
        raise ValueError(f"expand: {x.shape} does not broadcast to {shape}")
    return stretch(x, sizes)


def repeat(x: Tensor, *repeats: Size) -> Tensor:
    """Tile the whole tensor, `repeats[k]` times along axis k."""
    return apply(_repeat, (x,), sizes_of(repeats))


def _repeat(x: UOp, repeats: Shape) -> UOp:
    if len(repeats) < len(x.shape) or min(repeats, default=0) < 0:
        raise ValueError(f"repeat: {x.shape} needs a count of 0 or more an axis, not {repeats}")
    pairs = list(zip(repeats, (1,) * (len(repeats) - len(x.shape)) + x.shape, strict=True))
    spread = x.reshape(tuple(m for _, n in pairs for m in (1, n)))
    return spread.expand(tuple(itertools.chain(*pairs))).reshape(tuple(r * n for r, n in pairs))


def repeat_interleave(
    x: Tensor, repeats: int, axis: int | None = None, *, dim: int | None = None
) -> Tensor:
    """Repeat each element along `axis`, or of the flattened tensor."""
    if (axis := either(axis, dim)) is None or not x.ndim:
        x, axis = flatten(x), 0
    k = axis_of(axis, x.ndim)
    if isinstance(repeats, list | tuple) or len(getattr(repeats, "shape", ())) > 0:
        raise TypeError("repeat_interleave takes one count; for several, index with np.repeat")
    if repeats < 0:
        raise ValueError(f"repeat_interleave: cannot repeat {repeats} times")
    spread = expand(unsqueeze(x, k + 1), replaced(x.shape, k, -1, repeats))
    return flatten(spread, k, k + 1)


def flip(x: Tensor, axis: Axes = None, *more: int, dim: Axes = None, dims: Axes = None) -> Tensor:
    """Reverse the given axes, by default all."""
    return apply(_flip, (x,), sizes_of((axis, *more)) if more else either(either(axis, dim), dims))


def _flip(x: UOp, axes: Axes) -> UOp:
    chosen = () if axes == () else axes_of(axes, len(x.shape))
    return UOp(Op.FLIP, (x,), chosen) if chosen else x


def roll(x: Tensor, shifts: Size, axis: Axes = None, *, dims: Axes = None) -> Tensor:
    """Shift elements along axes; those that fall off the end come back at the start."""
    if (axes := either(axis, dims)) is None:
        return reshape(roll(flatten(x), shifts, 0), x.shape)
    if len(sizes_of((shifts,))) != len(sizes_of((axes,))):
        raise ValueError(f"roll: shifts {shifts} and axes {axes} must pair up")
    for shift, k in zip(sizes_of((shifts,)), sizes_of((axes,)), strict=True):
        n = x.shape[axis_of(k, x.ndim)]
        x = cat(split(x, [n - shift % (n or 1), shift % (n or 1)], k)[::-1], k)
    return x


def window(x: Tensor, starts: dict[int, int], shape: Shape) -> Tensor:
    """The part of `x` with `shape` that begins at `starts[axis]`, and at 0 on other axes.

    The starts are operands, so a window that moves with each step needs no new plan.
    """
    return apply(_window, (x, *offset_operands(starts)), tuple(starts), shape)


def _window_view(x: Tensor, starts: dict[int, int], shape: Shape) -> Tensor:
    return view(x, lambda whole: window(whole, starts, shape))


def offset_operands(starts: dict[int, int]) -> list[Tensor]:
    return [number(n, dtypes.i32 if n < 2**31 else dtypes.i64) for n in starts.values()]


def _window(x: UOp, *rest: Any) -> UOp:
    *offsets, axes, shape = rest
    starts = dict(zip(axes, offsets, strict=True))
    return x.shrink([starts.get(k, 0) for k in range(len(shape))], shape) if axes else x


def shrink(x: Tensor, bounds: Sequence[tuple[int, int] | None]) -> Tensor:
    """Keep [lo, hi) of each axis; None keeps all of it."""
    spans = [(0, n) if b is None else whole(b) for b, n in zip(bounds, x.shape, strict=False)]
    fits = all(0 <= lo <= hi <= n for (lo, hi), n in zip(spans, x.shape, strict=False))
    if len(bounds) != x.ndim or not fits:
        raise ValueError(f"shrink: {tuple(bounds)} is not a window inside {x.shape}")
    starts = {k: lo for k, (lo, hi) in enumerate(spans) if hi - lo != x.shape[k]}
    return _window_view(x, starts, tuple(hi - lo for lo, hi in spans))


def cat(ts: Iterable[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Join tensors along an axis that they have."""
    return apply(_cat, _several("cat", ts), either(dim, axis))


def _several(name: str, ts: Iterable[Tensor]) -> list[Tensor]:
    if hasattr(ts, "_value"):
        raise TypeError(f"Tensor.{name} takes a sequence of tensors, not one tensor")
    if not (tensors := list(ts)):
        raise ValueError(f"{name}: there are no tensors")
    return tensors


def _cat(*rest: Any) -> UOp:
    *xs, axis = rest
    dtype = functools.reduce(promote, (x.dtype for x in xs))
    xs = [x for x in xs if x.shape != (0,)] or xs[:1]  # as in PyTorch, Tensor([]) fits anything
    k = axis_of(axis, len(xs[0].shape))
    if len({(len(x.shape), replaced(x.shape, k)) for x in xs}) > 1 or not xs[0].shape:
        shapes = ", ".join(str(x.shape) for x in xs)
        raise ValueError(f"cat: {shapes} must have axis {axis}, and agree on all others")
    parts = tuple(x.cast(dtype) for x in xs)
    return parts[0] if len(parts) == 1 else UOp(Op.CAT, parts, k)


def stack(ts: Iterable[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Join tensors of one shape along a new axis."""
    return apply(_stack, _several("stack", ts), either(dim, axis))


def _stack(*rest: Any) -> UOp:
    *xs, axis = rest
    if len({x.shape for x in xs}) > 1:
        raise ValueError(f"stack: the shapes {', '.join(str(x.shape) for x in xs)} differ")
    dtype = functools.reduce(promote, (x.dtype for x in xs))
    stacked = UOp(Op.STACK, tuple(x.cast(dtype) for x in xs))
    return move_axis(stacked, 0, axis_of(axis, len(stacked.shape)))


def stack_with(x: Tensor, *others: Tensor) -> Tensor:
    """Join `x` and the others along a new first axis."""
    return stack([x, *others])


def split(x: Tensor, sizes: Size, axis: int = 0, *, dim: int | None = None) -> tuple[Tensor, ...]:
    """Cut an axis into parts of the listed sizes, or of one size with perhaps a shorter last."""
    k, n = _axis_and_length("split", x, either(axis, dim))
    lengths = whole(sizes)
    if isinstance(lengths, int):
        if lengths < (1 if n else 0):
            raise ValueError(f"split: the size must be positive, not {sizes}")
        lengths = [min(lengths, n - start) for start in range(0, n, lengths or 1)] or [0]
    if sum(lengths) != n or min(lengths, default=0) < 0:
        raise ValueError(f"split: the sizes {sizes} do not add up to {n}")
    parts = zip(itertools.accumulate(lengths, initial=0), lengths, strict=False)
    return tuple(_window_view(x, {k: at}, replaced(x.shape, k, size)) for at, size in parts)


def chunk(x: Tensor, chunks: int, axis: int = 0, *, dim: int | None = None) -> tuple[Tensor, ...]:
    """Cut an axis into at most `chunks` equal parts; the last may be shorter."""
    k, n = _axis_and_length("chunk", x, either(axis, dim))
    if operator.index(chunks) < 1:
        raise ValueError(f"chunk: the number of chunks must be positive, not {chunks}")
    return split(x, -(-n // chunks) if n else [0] * chunks, k)


def unbind(x: Tensor, axis: int = 0, *, dim: int | None = None) -> tuple[Tensor, ...]:
    """Each slice along an axis, without that axis."""
    k, n = _axis_and_length("unbind", x, either(axis, dim))
    return tuple(squeeze(part, k) for part in split(x, [1] * n, k))


def _axis_and_length(name: str, x: Tensor, axis: int) -> tuple[int, int]:
    if not x.ndim:
        raise ValueError(f"{name}: a scalar has no axis to cut")
    return (k := axis_of(axis, x.ndim)), x.shape[k]


def tril(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what is above a diagonal of the last two axes."""
    return apply(_triangle, (x, number(whole(diagonal), dtypes.i64)), False)


def triu(x: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what is below a diagonal of the last two axes."""
    return apply(_triangle, (x, number(whole(diagonal), dtypes.i64)), True)


def _triangle(x: UOp, diagonal: UOp, upper: bool) -> UOp:
    if (rank := len(x.shape)) < 2:
        raise ValueError(f"{'triu' if upper else 'tril'}: {x.shape} is not a matrix")
    offset = (positions(x.shape, rank - 1) - positions(x.shape, rank - 2)).cast(dtypes.i64)
    edge = diagonal.expand(x.shape)
    return (offset.lt(edge) if upper else edge.lt(offset)).where(x.like(0), x)


def contiguous(x: Tensor) -> Tensor:
    """The same value, which compiled code stores: a cut between kernels."""
    return apply(_stage, (x,))


def _stage(x: UOp) -> UOp:
    return UOp(Op.STAGE, (x,))
