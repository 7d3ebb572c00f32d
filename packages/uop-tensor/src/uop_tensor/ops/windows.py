"""Sliding windows, and pooling: a reduction over each window's taps."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, Window
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape
from uop_tensor.ops.movement import Size
from uop_tensor.ops.padding import Pairs, padded
from uop_tensor.ops.rules import as_method, either, fold, real, real_type, whole, working

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def per_axis(name: str, what: str, given: Any, count: int, least: int = 1) -> Shape:
    """One number for each windowed axis."""
    sizes = (given,) if isinstance(given, int) else given
    sizes = sizes * count if len(sizes) == 1 else sizes
    if len(sizes) != count or min(sizes) < least:
        raise ValueError(f"{name}: {what} must be 1 or {count} numbers from {least} up: {given}")
    return tuple(sizes)


def windows_of(name: str, x: UOp, window: Window, pads: Pairs, fill: UOp | None = None) -> UOp:
    """(..., height, width) becomes (..., positions down, across, taps down, across)."""
    count = len(window.size)
    x = padded(x, fill, ((0, 0),) * (len(x.shape) - count) + pads)
    reach = tuple((k - 1) * d + 1 for k, d in zip(window.size, window.dilation, strict=True))
    if any(r > n for r, n in zip(reach, x.shape[-count:], strict=True)):
        raise ValueError(f"{name}: a window of {reach} does not fit in {x.shape[-count:]}")
    return UOp(Op.WINDOW, (x,), window)


def _max_pool_method(count: int) -> Callable[..., Tensor]:
    def method(
        x: Tensor,
        k: Size = 2,
        stride: Size | None = None,
        padding: Size = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        *,
        kernel_size: Size | None = None,
    ) -> Tensor:
        layout = _tidy(either(k, kernel_size), stride, padding, dilation)
        return apply(_max_pool, (x,), count, *layout, ceil_mode)

    doc = f"The maximum of each {count}-D window on the last axes. Ties share the gradient."
    return as_method(method, f"max_pool{count}d", doc)


def _avg_pool_method(count: int) -> Callable[..., Tensor]:
    def method(
        x: Tensor,
        k: Size = 2,
        stride: Size | None = None,
        padding: Size = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        *,
        kernel_size: Size | None = None,
    ) -> Tensor:
        layout = _tidy(either(k, kernel_size), stride, padding, 1)
        return apply(_avg_pool, (x,), count_include_pad, count, *layout, ceil_mode)

    doc = f"The mean of each {count}-D window on the last axes."
    return as_method(method, f"avg_pool{count}d", doc)


max_pool1d, max_pool2d, max_pool3d = map(_max_pool_method, (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool_method, (1, 2, 3))


def _tidy(k: Size, stride: Size | None, padding: Size, dilation: Size) -> list[Any]:
    return [whole(size) for size in (k, k if stride is None else stride, padding, dilation)]


def _layout(name: str, shape: Shape, count: int, *settings: Any) -> tuple[Window, Pairs]:
    """A pool's window, and its padding, with that which `ceil_mode` adds at the end."""
    k, stride, padding, dilation, ceil_mode = settings
    if len(shape) < count:
        raise ValueError(f"{name}: {shape} has fewer than {count} axes")
    named = (("the window", k), ("stride", stride), ("dilation", dilation))
    window = Window(*(per_axis(name, what, given, count) for what, given in named))
    amounts, pads = per_axis(name, "padding", padding, count, 0), []
    for n, p, size, step, gap in zip(shape[-count:], amounts, *window, strict=True):
        if 2 * p > size:
            raise ValueError(f"{name}: padding {padding} is over half of the window {k}")
        slack = n + 2 * p - (size - 1) * gap - 1
        extra = -slack % step if ceil_mode else 0
        pads.append((p, p + (extra if slack + extra < n + p else 0)))  # no window starts in the pad
    return window, tuple(pads)


def _pool(name: str, x: UOp, op: Op, window: Window, pads: Pairs, fill: UOp | None = None) -> UOp:
    count = len(window.size)
    lead, windows = x.shape[:-count], windows_of(name, x, window, pads, fill)
    if window.step != window.size or max(window.dilation) > 1:
        return fold(windows, op, range(len(lead) + count, len(windows.shape)))
    # Windows that tile the input are a mere reshape, and so is their gradient.
    x, pairs = windows.src[0], list(zip(windows.shape[len(lead) :], window.size, strict=False))
    covered = (*lead, *(places * k for places, k in pairs))
    x = x if x.shape == covered else x.shrink([0] * len(covered), covered)
    tiles = x.reshape((*lead, *(n for pair in pairs for n in pair)))
    return fold(tiles, op, range(len(lead) + 1, len(tiles.shape), 2))


def _max_pool(x: UOp, count: int, *settings: Any) -> UOp:
    name, wide = f"max_pool{count}d", working(x)
    lowest = UOp.const(-math.inf if wide.dtype.is_float else wide.dtype.limits[0], wide.dtype)
    window, pads = _layout(name, x.shape, count, *settings)
    return _pool(name, wide, Op.MAX, window, pads, lowest).cast(x.dtype)


def _avg_pool(x: UOp, count_pad: bool, count: int, *settings: Any) -> UOp:
    name = f"avg_pool{count}d"
    window, pads = _layout(name, x.shape, count, *settings)
    total = _pool(name, real(x), Op.ADD, window, pads)
    counted = x.shape[-count:]
    if count_pad:
        counted = tuple(n + 2 * before for n, (before, _) in zip(counted, pads, strict=True))
        pads = tuple((0, after - before) for before, after in pads)
    taps = total.like(math.prod(window.size))
    if any(map(any, pads)):
        taps = _pool(name, UOp.const(1, total.dtype, counted), Op.ADD, window, pads)
        taps = taps.reshape((1,) * (len(x.shape) - count) + taps.shape).expand(total.shape)
    return total.apply(Op.FDIV, taps).cast(real_type(x.dtype))
