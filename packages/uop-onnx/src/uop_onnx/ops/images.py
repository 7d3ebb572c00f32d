"""Resizing an image, and sampling one at positions that are data."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from uop_onnx.ops.windows import window_on
from uop_onnx.table import op
from uop_onnx.values import Array, Ints, along, axis_of, known, on_axis, widened
from uop_tensor import Tensor

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_half_pixel_for_nn",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Taps = list[tuple[Tensor, Any]]  # for one axis: positions, and their weights

_TIE = 1e-6  # a position so near to a half is a tie, which an inexact scale has moved
_ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda x: np.ceil(x - 0.5 - _TIE),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5 + _TIE),
}


def _cubic(distance: Any, a: float, is_near: bool) -> Any:
    """Keys's kernel, at a distance below 1 or else from 1 to 2."""
    if is_near:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((distance - 5) * distance + 8) * distance * a - 4 * a


@op("Resize", since=11)
def resize(
    x: Tensor,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Ints | None = None,
    *,
    mode: Literal["nearest", "linear", "cubic"],
    coordinate_transformation_mode: Coordinates = "asymmetric",
    nearest_mode: Rounding = "floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Tensor:
    """One axis after another. Where each result lies, and its weights, follow from shapes alone."""
    chosen = [axis_of(k, x.ndim) for k in axes or range(x.ndim)]
    extents = _extents([x.shape[k] for k in chosen], scales, sizes, keep_aspect_ratio_policy)
    y = x if mode == "nearest" else widened(x) if x.dtype.is_float else x.float()
    crops, outside = coordinate_transformation_mode == "tf_crop_and_resize", []
    for j, (k, (extent, count)) in enumerate(zip(chosen, extents, strict=True)):
        n = x.shape[k]
        span = roi[j :: len(chosen)].tolist() if crops and roi is not None and roi.size else [0, 1]
        if extent == n and span == [0, 1]:
            continue
        at = _sources(coordinate_transformation_mode, n, extent, count, *span)
        if mode == "nearest":
            rounded = _in_f32(at, coordinate_transformation_mode)
            y = _taken(y, k, _ROUNDINGS[nearest_mode](rounded))
        else:
            shrink = min(extent / n, 1) if antialias else 1
            places, weights = _filter(at, shrink, cubic_coeff_a if mode == "cubic" else None)
            weights = weights * ((places >= 0) & (places < n)) if exclude_outside else weights
            rows = zip(places, weights / weights.sum(0), strict=True)
            terms = [_taken(y, k, p) * on_axis(Tensor(w, y.dtype), k, y.ndim) for p, w in rows]
            y = functools.reduce(operator.add, terms)
        outside += [on_axis(Tensor((at < 0) | (at > n - 1)), k, y.ndim)] * crops
    for mask in outside:
        y = y.masked_fill(mask, extrapolation_value)
    return (y if x.dtype.is_float else y.round()).cast(x.dtype)


def _extents(
    old: Ints, scales: Array | None, sizes: Ints | None, policy: str
) -> list[tuple[float, int]]:
    """For each axis, its old size times its scale, and the whole number that it becomes."""
    if bool(sizes) == (scales is not None and scales.size > 0):
        raise ValueError("it takes either scales or sizes")
    if sizes and policy == "stretch":
        return [(n, n) for n in sizes]
    if sizes:
        ratios = [new / n for new, n in zip(sizes, old, strict=True)]
        scale = min(ratios) if policy == "not_larger" else max(ratios)
        return [(n * scale, int(n * scale + 0.5)) for n in old]
    assert scales is not None
    # The count is found in the scales' own precision, in which 10 * 0.7 is 7.
    return [(n * float(s), int(s * s.dtype.type(n))) for n, s in zip(old, scales, strict=True)]


def _sources(mode: str, n: int, extent: float, count: int, start: float, end: float) -> Any:
    """Where each of `count` results lies among the `n` elements of an axis."""
    k = np.arange(count, dtype=float)
    if mode in ("align_corners", "tf_crop_and_resize"):
        if count == 1:
            return k + (start + end) / 2 * (n - 1) * (mode != "align_corners")
        return start * (n - 1) + k * (end - start) * (n - 1) / (count - 1)
    if mode in ("asymmetric", "tf_half_pixel_for_nn"):
        return (k + 0.5 * (mode != "asymmetric")) * n / extent
    if mode == "pytorch_half_pixel" and count == 1:
        return k
    shift = n / 2 * (1 - count / extent) if mode == "half_pixel_symmetric" else 0
    return shift + (k + 0.5) * n / extent - 0.5


def _in_f32(at: Array, mode: str) -> Any:
    """A scale is an f32, so 3 / 0.6 is a little under 5 until that quotient is rounded to f32."""
    half = 0.5 * mode.startswith(("half_pixel", "pytorch_half_pixel"))
    return (at + half).astype(np.float32).astype(float) - half


def _filter(at: Array, shrink: float, cubic: float | None) -> tuple[Array, Array]:
    """The elements around each of the positions `at`, and their weights: a row for each tap."""
    radius = math.ceil((1 if cubic is None else 2) / shrink)
    places = np.floor(at) + np.arange(1 - radius, radius + 1)[:, None]
    d = np.abs(places - at) * shrink
    if cubic is None:
        return places, np.maximum(1 - d, 0)
    return places, np.where(d < 1, _cubic(d, cubic, True), _cubic(d, cubic, False) * (d < 2))


def _taken(x: Tensor, axis: int, places: Array) -> Any:
    """The elements at `places`, or at the nearest edge. A mere repeat needs no look-up."""
    n = x.shape[axis]
    places, times = places.clip(0, n - 1).astype(np.int32), len(places) // n
    if np.array_equal(places, np.arange(n).repeat(times)):
        return x.repeat_interleave(times, axis)
    return along(x, axis, Tensor(places))


@op("Resize", since=10)
@op("Upsample", since=7)
def upsample(x: Tensor, scales: Array, *, mode: Literal["nearest", "linear"]) -> Tensor:
    """A position is rounded up along an axis that shrinks, and down along one that grows."""
    factors = np.asarray(scales, np.float32)
    if mode == "nearest":
        x = resize(x, None, np.minimum(factors, 1), mode=mode, nearest_mode="ceil")
        factors = np.maximum(factors, 1)
    return resize(x, None, factors, mode=mode)


def _taps(at: Tensor, mode: str = "linear") -> Taps:
    at = at.clip(-(2**30), 2**30)
    if mode == "nearest":
        return [(at.round().int(), 1)]
    below = at.floor()
    t, first = at - below, below.int()
    if mode.endswith("linear"):
        return [(first, 1 - t), (first + 1, t)]
    distances = {-1: t + 1, 0: t, 1: 1 - t, 2: 2 - t}
    return [(first + k, _cubic(d, -0.75, k in (0, 1))) for k, d in distances.items()]


def _sample(x: Tensor, leading: Sequence[Tensor], taps: Sequence[Taps]) -> Tensor:
    """The weighted sum over the taps, of `x[*leading, *positions]`. Outside `x` it is 0."""
    sizes, terms = x.shape[len(leading) :], []
    for corner in itertools.product(*taps):
        places = [place.clip(0, n - 1) for (place, _), n in zip(corner, sizes, strict=True)]
        term = x[(*leading, *places)]
        for inside, (place, weight) in zip(places, corner, strict=True):
            term = inside.eq(place).where(term * weight, 0)
        terms.append(term)
    return functools.reduce(operator.add, terms)


def _positions(sizes: Sequence[int], rank: int) -> list[Tensor]:
    return [on_axis(Tensor.arange(n), k, rank) for k, n in enumerate(sizes)]


@op("GridSample", widens=True)
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"],
    padding_mode: Literal["zeros", "border", "reflection"],
    align_corners: int,
) -> Tensor:
    def inside(at: Tensor, n: int) -> Tensor:
        if padding_mode == "reflection":
            low, span = (0, max(n - 1, 1)) if align_corners else (-0.5, n)
            at = low + span - (span - (at - low) % (2 * span)).abs()
        return at if padding_mode == "zeros" else at.clip(0, n - 1)

    taps = []
    for n, unit in zip(x.shape[2:], grid[:, None].unbind(-1)[::-1], strict=True):
        at = (unit + 1) / 2 * (n - 1) if align_corners else ((unit + 1) * n - 1) / 2
        if mode.endswith("cubic"):  # each tap is brought inside, and not the position itself
            taps.append([(inside(k.float(), n).round().int(), w) for k, w in _taps(at, mode)])
        else:
            taps.append(_taps(inside(at, n), mode))
    return _sample(x, _positions(x.shape[:2], x.ndim), taps)


@op("RoiAlign", since=10, widens=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    batches: Tensor,
    *,
    mode: Literal["avg"],
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
) -> Tensor:
    """The axes are (region, channel, row, column, sample down, sample across)."""
    is_centred = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 * is_centred
    taps = []
    for k, bins in enumerate((output_height, output_width)):
        start, end, n = (
            on_axis(corners[:, 1 - k], 0, 6),
            on_axis(corners[:, 3 - k], 0, 6),
            x.shape[2 + k],
        )
        size = (end - start if is_centred else (end - start).maximum(1)) / bins
        count = size.full_like(sampling_ratio) if sampling_ratio else size.ceil()
        most = sampling_ratio or int(known(count).max(initial=1))
        sample, each = on_axis(Tensor.arange(most), 4 + k, 6), count.maximum(1).reciprocal()
        at = start + (on_axis(Tensor.arange(bins), 2 + k, 6) + (sample + 0.5) * each) * size
        share = (sample.lt(count) & at.ge(-1) & at.le(n)).where(each, 0)
        taps.append([(place, weight * share) for place, weight in _taps(at.clip(0, n - 1))])
    leading = [on_axis(batches, 0, 6), on_axis(Tensor.arange(x.shape[1]), 1, 6)]
    return _sample(x, leading, taps).sum((4, 5))


@op("DeformConv", widens=True)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    """The samples have the axes (batch, group of offsets, channel, *taps, *positions)."""
    window = window_on(x.shape[2:], kernel_shape or w.shape[2:], strides, dilations, pads)
    count, places = x.ndim - 2, offset.shape[2:]
    outer, rank, taps = (len(x), offset_group, 1, *window.kernel), 3 + 2 * count, []
    for k, shift in enumerate(offset.reshape(*outer, count, *places).unbind(3 + count)):
        tap = on_axis(Tensor.arange(window.kernel[k]), 3 + k, rank) * window.dilations[k]
        start = on_axis(Tensor.arange(places[k]), 3 + count + k, rank) * window.strides[k]
        taps.append(_taps(start + tap - window.pads[k][0] + shift))
    grouped = x.unflatten(1, (offset_group, -1))
    samples = _sample(grouped, _positions(grouped.shape[:3], rank), taps)
    samples = samples if mask is None else samples * mask.reshape(*outer, *places)
    kernels = w.reshape(group, len(w) // group, -1)
    y = (kernels @ samples.reshape(len(x), group, -1, math.prod(places))).reshape(
        len(x), -1, *places
    )
    return y if b is None else y + on_axis(b, 1, y.ndim)
