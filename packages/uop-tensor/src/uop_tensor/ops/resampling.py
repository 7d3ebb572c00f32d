"""Changing the size of an image: `interpolate`, and adaptive pooling.

Every mode works on one axis at a time, and makes each result a weighted sum of a few neighbouring
elements, its taps. A mode only says where the taps are and what they weigh.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape
from uop_tensor.ops.movement import Size
from uop_tensor.ops.rules import (
    as_method,
    choose,
    equal,
    fold,
    move_axis,
    positions,
    real,
    real_type,
    replaced,
    whole,
)
from uop_tensor.ops.windows import per_axis

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

# How many axes each mode takes, after the batch and the channels.
_COUNTS = {
    **dict.fromkeys(("nearest", "nearest-exact", "area"), (1, 2, 3)),
    **{"linear": (1,), "bilinear": (2,), "bicubic": (2,), "trilinear": (3,)},
}


class _Axis(NamedTuple):
    """Axis `k` goes from `old` elements to `new`. Results lie `step` elements apart."""

    k: int
    old: int
    new: int
    step: float


def interpolate(
    x: Tensor,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels), to `size` or by `scale_factor`."""
    count = x.ndim - 2
    if mode not in _COUNTS:
        raise ValueError(f"interpolate: mode is one of {tuple(_COUNTS)}, not {mode!r}")
    if count not in _COUNTS[mode] or 0 in x.shape[2:]:
        axes = " or ".join(map(str, _COUNTS[mode]))
        raise ValueError(f"interpolate: {mode} takes a batch, channels and {axes} more: {x.shape}")
    if (align_corners is not None or antialias) and len(_COUNTS[mode]) > 1:
        raise ValueError(f"interpolate: {mode} takes neither align_corners nor antialias")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    if scale_factor is not None:
        factors = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * count
        if len(factors) != count:
            raise ValueError(f"interpolate: scale_factor must be 1 or {count} numbers: {factors}")
        size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    sizes = per_axis("interpolate", "the size", whole(size), count)
    resized = _axes(x.shape, sizes)
    if align_corners:
        resized = [a._replace(step=(a.old - 1) / (a.new - 1) if a.new > 1 else 0) for a in resized]
    elif scale_factor is not None and not recompute_scale_factor:
        resized = [a._replace(step=1 / float(f)) for a, f in zip(resized, factors, strict=True)]
    return apply(_resample, (x,), tuple(resized), mode, bool(align_corners), bool(antialias))


def _adaptive_pool(count: int) -> Callable[[Tensor, Size], Tensor]:
    name = f"adaptive_avg_pool{count}d"

    def method(x: Tensor, output_size: Size) -> Tensor:
        if x.ndim < count or 0 in x.shape[-count:]:
            raise ValueError(f"{name}: {x.shape} does not end in {count} axes with elements")
        if isinstance(output_size, Sequence) and len(output_size) == count:  # None keeps a size
            pairs = zip(output_size, x.shape[-count:], strict=True)
            output_size = [old if new is None else new for new, old in pairs]
        sizes = per_axis(name, "output_size", whole(output_size), count)
        return apply(_resample, (x,), tuple(_axes(x.shape, sizes)), "area", False, False)

    doc = "The means of `output_size` windows that cover the last axes as evenly as they can."
    return as_method(method, name, doc)


adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_pool, (1, 2, 3))


def _axes(shape: Shape, sizes: Shape) -> list[_Axis]:
    first = len(shape) - len(sizes)
    return [_Axis(k, shape[k], new, shape[k] / new) for k, new in enumerate(sizes, first)]


def _resample(x: UOp, axes: Sequence[_Axis], mode: str, corners: bool, antialias: bool) -> UOp:
    if mode.startswith("nearest"):
        for axis in axes:
            x = _nearest(x, axis, 0.5 if mode == "nearest-exact" else 0)
        return x
    y = real(x)
    for axis in axes:
        if mode == "area":
            y = _area(y, axis)
        elif axis.new != axis.old or (mode == "bicubic" and not antialias and axis.step != 1):
            y = _filtered(y, axis, mode == "bicubic", corners, antialias)
    return y.cast(real_type(x.dtype))


def _nearest(x: UOp, axis: _Axis, offset: float) -> UOp:
    k, old, new, step = axis
    if new % old == 0 and step == old / new:  # each element is repeated, which needs no lookup
        spread = x.reshape(replaced(x.shape, k, old, 1))
        return spread.expand(replaced(x.shape, k, old, new // old)).reshape(
            replaced(x.shape, k, new)
        )
    # The product is rounded to f32, as PyTorch's is, so that both choose the same element.
    places = (positions((new,), 0).cast(dtypes.f32) + offset) * step
    return move_axis(_look_up(x, axis, places.apply(Op.FLOOR)), 0, k)


def _area(x: UOp, axis: _Axis) -> UOp:
    """The mean of the elements that each result covers, wholly or in part."""
    k, old, new, _ = axis
    if old % new == 0:
        tiles = x.reshape(replaced(x.shape, k, new, old // new))
        return fold(tiles, Op.ADD, [k + 1]).apply(Op.FDIV, old // new)
    result, tap = _grid(old // new + 2, new, dtypes.i64)
    places = result * old // new + tap
    covered = (places * new).lt((result + 1) * old)
    return _weighted(x, axis, places, covered.cast(x.dtype))


def _filtered(x: UOp, axis: _Axis, cubic: bool, corners: bool, antialias: bool) -> UOp:
    """A tap's weight falls with its distance. To shrink without aliasing, it falls more slowly."""
    width = max(axis.step, 1) if antialias else 1
    reach = math.ceil((2 if cubic else 1) * width)
    result, tap = _grid(2 * reach, axis.new, dtypes.f64)
    centre = result * axis.step if corners and not antialias else (result + 0.5) * axis.step - 0.5
    places = centre.apply(Op.FLOOR) + tap + (1 - reach)
    distance = (places - centre).apply(Op.ABS).apply(Op.FDIV, width)
    weights = (
        _cubic(distance, -0.5 if antialias else -0.75) if cubic else (-distance + 1).maximum(0)
    )
    if antialias:  # taps beyond the edge are dropped; otherwise they repeat the edge
        weights = choose(places.lt(0), 0, places.lt(axis.old).where(weights, 0))
    return _weighted(x, axis, places, weights.cast(x.dtype))


def _cubic(d: UOp, a: float) -> UOp:
    """Keys's cubic convolution kernel, whose slope at a distance of 1 is `a`."""
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return d.lt(1).where(near, d.lt(2).where(far, 0))


def _grid(taps: int, results: int, dtype: DType) -> tuple[UOp, UOp]:
    """The number of the result, and of the tap, at each place in a table of (taps, results)."""
    return positions((taps, results), 1).cast(dtype), positions((taps, results), 0).cast(dtype)


def _look_up(x: UOp, axis: _Axis, places: UOp) -> UOp:
    """The slices at `places`, whose axes come first. A place beyond the edge means the edge."""
    index = UOp(Op.STAGE, (places.cast(dtypes.i32),)).maximum(0).apply(Op.MIN, axis.old - 1)
    return UOp(Op.GATHER, (move_axis(x, axis.k, 0), index))


def _weighted(x: UOp, axis: _Axis, places: UOp, weights: UOp) -> UOp:
    """For each result, the weighted mean of its taps."""

    def spread(table: UOp, shape: Shape) -> UOp:
        return (
            UOp(Op.STAGE, (table,)).reshape(table.shape + (1,) * (len(x.shape) - 1)).expand(shape)
        )

    taps = _look_up(x, axis, places)
    shares = spread(weights, taps.shape)
    total = choose(equal(shares, 0), 0, taps * shares).reduce(Op.ADD)  # 0 * inf would be NaN
    mean = total.apply(Op.FDIV, spread(weights.reduce(Op.ADD), total.shape))
    return move_axis(mean, 0, axis.k)
