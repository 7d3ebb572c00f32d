"""Operations along axes: sums and extremes, statistics, softmax and scans."""

from __future__ import annotations

import builtins
import math
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape, detached
from uop_tensor.ops.habits import check_no_pair_is_expected
from uop_tensor.ops.rules import (
    Axes,
    axes_of,
    axis_of,
    choose,
    either,
    equal,
    fold,
    is_nan,
    move_axis,
    positions,
    real,
    real_type,
    working,
)

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


class Ranked(NamedTuple):
    """What `sort` and `topk` give: elements, and the i64 positions that they came from."""

    values: Tensor
    indices: Tensor


def _reduce(x: UOp, rule: Callable[..., UOp], axes: Axes, keep: bool, *more: object) -> UOp:
    """Every rule keeps its axes, and here they are dropped. So `x.mean(-1)` shares its nodes with
    the mean inside `x.var(-1)`."""
    if keep not in (False, True):
        raise TypeError(f"keepdim is True or False, not {keep!r}; put several axes in a tuple")
    chosen = axes_of(axes, len(x.shape))
    y = rule(x, chosen, *more)
    return y if keep else y.reshape(tuple(n for k, n in enumerate(x.shape) if k not in chosen))


def _accumulator(x: UOp) -> tuple[UOp, DType]:
    """`x` in the type that it is added up in, and the type of the result."""
    return (working(x), x.dtype) if x.dtype.is_float else (x.cast(dtypes.i64), dtypes.i64)


def _total(x: UOp, axes: Shape, op: Op) -> UOp:
    wide, dtype = _accumulator(x)
    return fold(wide, op, axes, True).cast(dtype)


def _wrapping_total(x: UOp, axes: Shape, op: Op) -> UOp:
    """A total that is wanted as an i32 wraps all the same, so it need not be made any wider."""
    return fold(x.cast(dtypes.i32), op, axes, True)


def sum(
    x: Tensor,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dim: Axes = None,
    dtype: DType | None = None,
) -> Tensor:
    """The sum. Integers and bools give i64."""
    if dtype is dtypes.i32 and x.dtype.is_int:
        return apply(_reduce, (x,), _wrapping_total, either(axis, dim), keepdim, Op.ADD)
    y = apply(_reduce, (x.cast(dtype) if dtype else x,), _total, either(axis, dim), keepdim, Op.ADD)
    return y.cast(dtype) if dtype else y


def prod(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """The product. Integers and bools give i64."""
    return apply(_reduce, (x,), _total, either(axis, dim), keepdim, Op.MUL)


def _mirrored(x: UOp) -> UOp:
    """`x` in the opposite order. For integers that is ~x, since -x overflows at the least one."""
    return -x if x.dtype.is_float else x ^ -1


def _extreme(x: UOp, axes: Shape, least: bool) -> UOp:
    if 0 in [x.shape[k] for k in axes]:
        raise ValueError(f"an empty axis of {x.shape} has no {'minimum' if least else 'maximum'}")
    y = fold(_mirrored(working(x)) if least else working(x), Op.MAX, axes, True)
    return (_mirrored(y) if least else y).cast(x.dtype)


def amax(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """The greatest value; NaN if there is one. Ties share the gradient."""
    return apply(_reduce, (x,), _extreme, either(axis, dim), keepdim, False)


def amin(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """The least value; NaN if there is one. Ties share the gradient."""
    return apply(_reduce, (x,), _extreme, either(axis, dim), keepdim, True)


def max(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """As `amax`. Unlike PyTorch's, it gives no indices."""
    y = amax(x, axis, keepdim, dim=dim)
    if isinstance(either(axis, dim), int):
        check_no_pair_is_expected("max", y, sys._getframe(1), keepdim or dim is not None)
    return y


def min(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """As `amin`. Unlike PyTorch's, it gives no indices."""
    y = amin(x, axis, keepdim, dim=dim)
    if isinstance(either(axis, dim), int):
        check_no_pair_is_expected("min", y, sys._getframe(1), keepdim or dim is not None)
    return y


def _exists(x: UOp, axes: Shape, zero: bool) -> UOp:
    """Whether some element is nonzero; or, with `zero`, whether none is zero."""
    found = (equal(working(x), 0) ^ (not zero)).cast(dtypes.i32)
    return equal(fold(found, Op.MAX if x.size else Op.ADD, axes, True), 0) ^ (not zero)


def any(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """Whether some element is nonzero."""
    return apply(_reduce, (x,), _exists, either(axis, dim), keepdim, False)


def all(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """Whether every element is nonzero."""
    return apply(_reduce, (x,), _exists, either(axis, dim), keepdim, True)


def average(x: UOp, axes: Shape, correction: float = 0) -> UOp:
    count = builtins.max(math.prod(x.shape[k] for k in axes) - correction, 0)
    return fold(x, Op.ADD, axes, True).apply(Op.FDIV, count)


def _pivot(x: UOp, axes: Shape) -> UOp:
    """The first element along `axes`. It cancels in the result, so it needs no gradient."""
    shape = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    if not (x.size and x.shape):
        return UOp.const(0, x.dtype, shape)
    return detached(x.shrink([0] * len(shape), shape))


def centred(x: UOp, axes: Shape) -> UOp:
    """x - mean(x), measured from one of the elements.

    The mean of equal numbers may round to a neighbour of theirs, and a norm would scale that error
    up. Their distances from one of them are exactly 0.
    """
    shifted = x - _pivot(x, axes).expand(x.shape)
    return shifted - average(shifted, axes).expand(x.shape)


def _centre(x: UOp, axes: Shape) -> UOp:
    """The mean that `centred` takes off."""
    pivot = _pivot(real(x), axes)
    return (average(real(x) - pivot.expand(x.shape), axes) + pivot).cast(real_type(x.dtype))


def _mean(x: UOp, axes: Shape) -> UOp:
    return average(real(x), axes).cast(real_type(x.dtype))


def mean(x: Tensor, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None) -> Tensor:
    """The average. Integers give f32."""
    return apply(_reduce, (x,), _mean, either(axis, dim), keepdim)


def _root(x: UOp) -> UOp:
    """A square root whose gradient at 0 is 0, as a length's is taken to be."""
    return choose(equal(x, 0), 0, choose(equal(x, 0), 1, x).apply(Op.SQRT))


def _spread(x: UOp, axes: Shape, correction: float, root: bool, pivoted: bool = False) -> UOp:
    wide = real(x)
    deviation = centred(wide, axes) if pivoted else wide - average(wide, axes).expand(x.shape)
    variance = average(deviation * deviation, axes, correction)
    return (_root(variance) if root else variance).cast(real_type(x.dtype))


def var(
    x: Tensor,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dim: Axes = None,
    correction: float = 0,
    unbiased: bool = False,
) -> Tensor:
    """The sum of squared deviations, over n - correction: biased by default."""
    return apply(_reduce, (x,), _spread, either(axis, dim), keepdim, correction or unbiased, False)


def std(
    x: Tensor,
    axis: Axes = None,
    keepdim: bool = False,
    *,
    dim: Axes = None,
    correction: float = 0,
    unbiased: bool = False,
) -> Tensor:
    """The square root of `var`."""
    return apply(_reduce, (x,), _spread, either(axis, dim), keepdim, correction or unbiased, True)


def var_mean(
    x: Tensor,
    axis: Axes = None,
    *,
    keepdim: bool = False,
    dim: Axes = None,
    correction: float = 0,
    unbiased: bool = False,
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, as a norm wants them: both are exact for equal elements."""
    axes = either(axis, dim)
    spread = apply(_reduce, (x,), _spread, axes, keepdim, correction or unbiased, False, True)
    return spread, apply(_reduce, (x,), _centre, axes, keepdim)


def norm(
    x: Tensor, p: float = 2, axis: Axes = None, keepdim: bool = False, *, dim: Axes = None
) -> Tensor:
    """The vector p-norm, for p of 1, 2 or infinity."""
    return apply(_reduce, (x,), _norm, either(axis, dim), keepdim, p)


def _norm(x: UOp, axes: Shape, p: float) -> UOp:
    if p not in (1, 2, math.inf):
        raise ValueError(f"norm: p must be 1, 2 or inf, not {p!r}")
    if p == 2:
        y = _root(fold(real(x) * real(x), Op.ADD, axes, True))
    else:
        size = real(x).apply(Op.ABS)
        y = fold(size, Op.ADD, axes, True) if p == 1 else _extreme(size, axes, False)
    return y.cast(real_type(x.dtype))


def _position(x: UOp, axes: Shape, least: bool) -> UOp:
    kept = tuple(1 if k in axes else n for k, n in enumerate(x.shape))
    if len(axes) != 1:
        if len(axes) != len(x.shape):
            raise ValueError("argmax and argmin take one axis, or None for the flattened tensor")
        x, axes = x.reshape((x.size,)), (0,)
    x = detached(working(x))
    hit = equal(x, _extreme(x, axes, least).expand(x.shape))
    hit = hit.apply(Op.OR, is_nan(x)) if x.dtype.is_float else hit
    found = hit.where(positions(x.shape, axes[0]), x.shape[axes[0]] - 1)
    return _extreme(found, axes, True).reshape(kept)


def _one_axis(axis: int | None, dim: int | None) -> Axes:
    """Under either name, None means the flattened tensor, and is not the default."""
    chosen: Axes = either(axis if dim == -1 else dim, None)
    return chosen


def argmax(
    x: Tensor, axis: int | None = -1, keepdim: bool = False, *, dim: int | None = -1
) -> Tensor:
    """The i32 position of the first greatest element, or of the first NaN."""
    return apply(_reduce, (x,), _position, _one_axis(axis, dim), keepdim, False)


def argmin(
    x: Tensor, axis: int | None = -1, keepdim: bool = False, *, dim: int | None = -1
) -> Tensor:
    """The i32 position of the first least element, or of the first NaN."""
    return apply(_reduce, (x,), _position, _one_axis(axis, dim), keepdim, True)


def peak(x: UOp, axes: Shape) -> UOp:
    """What to subtract before `exp`. It cancels in the result, so it needs no gradient."""
    return detached(fold(x, Op.MAX if x.size else Op.ADD, axes, True))


def finite_peak(x: UOp, axes: Shape) -> UOp:
    top = peak(x, axes)
    return choose(equal(top.apply(Op.ABS), math.inf), 0, top)


def softmaxed(x: UOp, axes: Shape) -> UOp:
    powers = (real(x) - peak(real(x), axes).expand(x.shape)).apply(Op.EXP)
    share = fold(powers, Op.ADD, axes, True).apply(Op.RECIP)  # of a sum in [1, n]: no overflow
    return (powers * share.expand(x.shape)).cast(real_type(x.dtype))


def log_softmaxed(x: UOp, axes: Shape) -> UOp:
    shifted = real(x) - peak(real(x), axes).expand(x.shape)
    total = fold(shifted.apply(Op.EXP), Op.ADD, axes, True)
    return (shifted - total.apply(Op.LOG).expand(x.shape)).cast(real_type(x.dtype))


def _logsumexp(x: UOp, axes: Shape) -> UOp:
    top = finite_peak(real(x), axes)
    total = fold((real(x) - top.expand(x.shape)).apply(Op.EXP), Op.ADD, axes, True)
    return (total.apply(Op.LOG) + top).cast(real_type(x.dtype))


def softmax(x: Tensor, axis: Axes = -1, *, dim: Axes = None, dtype: DType | None = None) -> Tensor:
    """exp(x) over its sum along `axis`."""
    return apply(_reduce, (x.cast(dtype) if dtype else x,), softmaxed, either(axis, dim), True)


def log_softmax(
    x: Tensor, axis: Axes = -1, *, dim: Axes = None, dtype: DType | None = None
) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return apply(_reduce, (x.cast(dtype) if dtype else x,), log_softmaxed, either(axis, dim), True)


def logsumexp(x: Tensor, axis: Axes = -1, keepdim: bool = True, *, dim: Axes = None) -> Tensor:
    """log(sum(exp(x))), without overflow. It keeps its axis by default."""
    return apply(_reduce, (x,), _logsumexp, either(axis, dim), keepdim)


def _scan(x: UOp, axis: int, op: Op) -> UOp:
    k, (wide, dtype) = axis_of(axis, len(x.shape)), _accumulator(x)
    if not x.shape:
        return x.cast(dtype)
    # A running total cannot be pairwise, so it keeps its accuracy in f64, as PyTorch's does.
    wide = wide.cast(dtypes.f64) if dtype.is_float else wide
    return move_axis(UOp(Op.SCAN, (move_axis(wide, k, 0),), op), 0, k).cast(dtype)


def cumsum(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """The running sum. Integers and bools give i64."""
    return apply(_scan, (x,), either(axis, dim), Op.ADD)


def cumprod(x: Tensor, axis: int = -1, *, dim: int | None = None) -> Tensor:
    """The running product. Integers and bools give i64."""
    return apply(_scan, (x,), either(axis, dim), Op.MUL)
