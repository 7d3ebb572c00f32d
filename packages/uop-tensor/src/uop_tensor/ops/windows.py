"""Convolution and pooling: a view of sliding windows, and a reduction over their taps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, Window
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape
from uop_tensor.ops.movement import Pairs, padded
from uop_tensor.ops.products import contract, widened
from uop_tensor.ops.rules import either, fold, real, real_type, replaced, stretch, whole, working

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Size = int | Sequence[int]


def _each(name: str, what: str, given: Any, count: int, least: int = 1) -> Shape:
    """One number for each windowed axis."""
    sizes = (given,) if isinstance(given, int) else given
    sizes = sizes * count if len(sizes) == 1 else sizes
    if len(sizes) != count or min(sizes) < least:
        raise ValueError(f"{name}: {what} must be 1 or {count} numbers from {least} up: {given}")
    return tuple(sizes)


def _windows(name: str, x: UOp, window: Window, pads: Pairs, fill: UOp | None = None) -> UOp:
    """(..., height, width) becomes (..., positions down, across, taps down, across)."""
    count = len(window.size)
    x = padded(x, fill, ((0, 0),) * (len(x.shape) - count) + pads)
    reach = tuple((k - 1) * d + 1 for k, d in zip(window.size, window.dilation, strict=True))
    if any(r > n for r, n in zip(reach, x.shape[-count:], strict=True)):
        raise ValueError(f"{name}: a window of {reach} does not fit in {x.shape[-count:]}")
    return UOp(Op.WINDOW, (x,), window)


def conv1d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    padding: Size | str = 0,
    stride: Size = 1,
    *,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, c_in, length) with (c_out, c_in / groups, k)."""
    return _convolve(1, x, w, b, padding, stride, dilation, groups)


def conv2d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    padding: Size | str = 0,
    stride: Size = 1,
    *,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, c_in, height, width) with (c_out, c_in / groups, kh, kw)."""
    return _convolve(2, x, w, b, padding, stride, dilation, groups)


def _convolve(count: int, x: Tensor, w: Tensor, b: Tensor | None, *settings: Any) -> Tensor:
    tidy = [s if isinstance(s, str) else whole(s) for s in settings]
    return apply(_convolution, (x, w) if b is None else (x, w, b), count, *tidy)


def _convolution(*rest: Any) -> UOp:
    *operands, count, padding, stride, dilation, groups = rest
    (x, w, *bias), dtype = widened(*operands)
    name = f"conv{count}d"
    if len(w.shape) != count + 2 or len(x.shape) not in (count + 1, count + 2):
        raise ValueError(f"{name}: input {x.shape} and weight {w.shape} need {count + 2} axes")
    (c_out, c_group, *taps), (*batch, c_in) = w.shape, x.shape[:-count]
    if groups < 1 or c_out % groups or c_in != c_group * groups:
        raise ValueError(
            f"{name}: input {x.shape} has {c_in} channels, which does not fit weight {w.shape} "
            f"in {groups} group{'s' * (groups != 1)}"
        )
    window = Window(
        _each(name, "the kernel", tuple(taps), count),
        _each(name, "stride", stride, count),
        _each(name, "dilation", dilation, count),
    )
    patches = _windows(name, x, window, _conv_padding(name, padding, window))
    places, ones = patches.shape[-2 * count : -count], (1,) * count
    # Both operands get the axes (batch, group, output channel, input channel, places, taps).
    lead = (*batch, groups) if groups > 1 else tuple(batch)
    patches = patches.reshape((*lead, 1, c_group, *places, *taps))
    kernels = w.reshape((*lead[len(batch) :], c_out // groups, c_group, *ones, *taps))
    rank = len(patches.shape)
    y = contract(name, patches, kernels, [len(lead) + 1, *range(rank - count, rank)])
    return _biased(name, y.reshape((*batch, c_out, *places)), bias, count).cast(dtype)


def conv_transpose2d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    padding: Size = 0,
    stride: Size = 1,
    output_padding: Size = 0,
    dilation: Size = 1,
) -> Tensor:
    """The transpose of `conv2d`, on (batch, c_in, height, width) and (c_in, c_out, kh, kw)."""
    settings = map(whole, (padding, stride, output_padding, dilation))
    return apply(_transposed, (x, w) if b is None else (x, w, b), *settings)


def _transposed(*rest: Any) -> UOp:
    *operands, padding, stride, output_padding, dilation = rest
    (x, w, *bias), dtype = widened(*operands)
    name = "conv_transpose2d"
    if len(x.shape) != 4 or len(w.shape) != 4 or x.shape[1] != w.shape[0] or 0 in x.shape[2:]:
        raise ValueError(f"{name}: input {x.shape} does not fit weight {w.shape}")
    named = (("the kernel", w.shape[2:]), ("stride", stride), ("dilation", dilation))
    window = Window(*(_each(name, what, given, 2) for what, given in named))
    (batch, c_in, *places), (_, c_out, *taps) = x.shape, w.shape
    left, right = x.reshape((batch, c_in, 1, *places, 1, 1)), (c_in, c_out, 1, 1, *taps)
    full = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(places, *window, strict=True)]
    windows = contract(name, left, w.reshape(right), [1])
    y = UOp(Op.FOLD, (windows,), window, shape=(batch, c_out, *full))
    cuts = _each(name, "padding", padding, 2, 0)
    extras = _each(name, "output_padding", output_padding, 2, 0)
    y = padded(y, None, ((0, 0), (0, 0), *((-p, e - p) for p, e in zip(cuts, extras, strict=True))))
    return _biased(name, y, bias, 2).cast(dtype)


def _biased(name: str, y: UOp, bias: list[UOp], count: int) -> UOp:
    channels = y.shape[-count - 1]
    for b in bias:
        if b.shape != (channels,):
            raise ValueError(f"{name}: the bias must have shape {(channels,)}, not {b.shape}")
        y = y + stretch(b.reshape((channels,) + (1,) * count), y.shape)
    return y


def _conv_padding(name: str, padding: Any, window: Window) -> Pairs:
    if padding == "same" and max(window.step) == 1:
        totals = [(k - 1) * d for k, d in zip(window.size, window.dilation, strict=True)]
        return tuple((total // 2, total - total // 2) for total in totals)
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"{name}: padding is numbers, 'valid', or 'same' at stride 1: {padding!r}")
    amounts = _each(name, "padding", 0 if padding == "valid" else padding, len(window.size), 0)
    return tuple((n, n) for n in amounts)


def max_pool1d(
    x: Tensor,
    k: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    *,
    kernel_size: Size | None = None,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window along the last axis. Ties share the gradient."""
    layout = _tidy(either(k, kernel_size), stride, padding, dilation)
    return apply(_max_pool, (x,), 1, *layout, ceil_mode)


def max_pool2d(
    x: Tensor,
    k: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    *,
    kernel_size: Size | None = None,
    dilation: Size = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The maximum of each window on the last two axes. Ties share the gradient."""
    layout = _tidy(either(k, kernel_size), stride, padding, dilation)
    return apply(_max_pool, (x,), 2, *layout, ceil_mode)


def avg_pool1d(
    x: Tensor,
    k: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    *,
    kernel_size: Size | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window along the last axis."""
    layout = _tidy(either(k, kernel_size), stride, padding, 1)
    return apply(_avg_pool, (x,), count_include_pad, 1, *layout, ceil_mode)


def avg_pool2d(
    x: Tensor,
    k: Size = 2,
    stride: Size | None = None,
    padding: Size = 0,
    *,
    kernel_size: Size | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window on the last two axes."""
    layout = _tidy(either(k, kernel_size), stride, padding, 1)
    return apply(_avg_pool, (x,), count_include_pad, 2, *layout, ceil_mode)


def adaptive_avg_pool2d(x: Tensor, output_size: Size) -> Tensor:
    """The means of `output_size` windows that cover the last two axes as evenly as they can."""
    return apply(_adaptive_pool, (x,), whole(output_size))


def _adaptive_pool(x: UOp, output_size: Any) -> UOp:
    if len(x.shape) < 2 or 0 in x.shape[-2:]:
        raise ValueError(f"adaptive_avg_pool2d: {x.shape} has no height and width")
    y, sizes = real(x), _each("adaptive_avg_pool2d", "output_size", output_size, 2)
    for axis, count in enumerate(sizes, len(x.shape) - 2):
        n, means = x.shape[axis], []
        for start, stop in ((k * n // count, -(-(k + 1) * n // count)) for k in range(count)):
            offsets = replaced((0,) * len(x.shape), axis, start)
            part = y.shrink(offsets, replaced(y.shape, axis, stop - start))
            means.append(fold(part, Op.ADD, [axis], True).apply(Op.FDIV, stop - start))
        y = UOp(Op.CAT, tuple(means), axis) if count > 1 else means[0]
    return y.cast(real_type(x.dtype))


def _tidy(k: Size, stride: Size | None, padding: Size, dilation: Size) -> list[Any]:
    return [whole(size) for size in (k, k if stride is None else stride, padding, dilation)]


def _layout(name: str, shape: Shape, count: int, *settings: Any) -> tuple[Window, Pairs]:
    """A pool's window, and its padding, with that which `ceil_mode` adds at the end."""
    k, stride, padding, dilation, ceil_mode = settings
    if len(shape) < count:
        raise ValueError(f"{name}: {shape} has fewer than {count} axes")
    named = (("the window", k), ("stride", stride), ("dilation", dilation))
    window = Window(*(_each(name, what, given, count) for what, given in named))
    amounts, pads = _each(name, "padding", padding, count, 0), []
    for n, p, size, step, gap in zip(shape[-count:], amounts, *window, strict=True):
        if 2 * p > size:
            raise ValueError(f"{name}: padding {padding} is over half of the window {k}")
        slack = n + 2 * p - (size - 1) * gap - 1
        extra = -slack % step if ceil_mode else 0
        pads.append((p, p + (extra if slack + extra < n + p else 0)))  # no window starts in the pad
    return window, tuple(pads)


def _pool(name: str, x: UOp, op: Op, window: Window, pads: Pairs, fill: UOp | None = None) -> UOp:
    count = len(window.size)
    lead, windows = x.shape[:-count], _windows(name, x, window, pads, fill)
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
