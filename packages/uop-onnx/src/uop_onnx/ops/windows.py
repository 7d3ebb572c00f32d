"""Convolution and pooling: windows that slide along the axes after the batch and the channels."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from uop_onnx.errors import UnsupportedError
from uop_onnx.ops.indexing import places_in
from uop_onnx.ops.shapes import pairs_of
from uop_onnx.table import op
from uop_onnx.values import Ints, along, on_axis, tensor
from uop_tensor import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""]
Pairs = list[tuple[int, int]]


class Window(NamedTuple):
    """For each axis. `overhang` is the further padding that lets a last, partial window in."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    pads: Pairs
    overhang: Ints

    @property
    def reach(self) -> Ints:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded(self, x: Tensor, value: float = 0, beyond: float | None = None) -> Tensor:
        """`x` with `value` in the pads, and in the overhang too unless `beyond` is given."""
        x = x.pad([None, None, *self.pads], value=value)
        ends = [(0, n) for n in self.overhang]
        return x.pad([None, None, *ends], value=value if beyond is None else beyond)


def window_on(
    sizes: Sequence[int],
    kernel_shape: Sequence[int],
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> Window:
    count = len(sizes)
    settings = [list(kernel_shape), strides or [1] * count, dilations or [1] * count]
    if any(len(x) != count or min(x, default=0) < 1 for x in settings):
        raise ValueError(f"kernel, strides and dilations {settings} do not fit the axes {sizes}")
    window = Window(*settings, pairs_of(pads or [0] * 2 * count, count), [0] * count)  # type: ignore[call-arg, arg-type]
    for k, (n, step, reach) in enumerate(zip(sizes, window.strides, window.reach, strict=True)):
        if auto_pad.startswith("SAME"):
            window.pads[k] = _halves(max((-(-n // step) - 1) * step + reach - n, 0), auto_pad)
        elif auto_pad == "VALID":
            window.pads[k] = (0, 0)
        elif ceil_mode:
            slack = n + sum(window.pads[k]) - reach
            starts_inside = slack + -slack % step < n + window.pads[k][0]
            window.overhang[k] = -slack % step if starts_inside else -slack % step - step
    _check_pads(pads, window.pads, auto_pad)
    return window


def _check_pads(pads: Ints | None, used: Pairs, auto_pad: str) -> None:
    if pads and any(pads) and auto_pad not in ("NOTSET", "") and pairs_of(pads, len(used)) != used:
        raise ValueError(f"pads is {pads}, but auto_pad={auto_pad} gives other amounts")


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _method(x: Tensor, name: str) -> Any:
    if not 3 <= x.ndim <= 5:
        raise UnsupportedError(f"uop has {name} along 1 to 3 axes, not along {x.ndim - 2}")
    return getattr(x, f"{name}{x.ndim - 2}d")


def _kernel(w: Tensor, kernel_shape: Ints | None) -> Sequence[int]:
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise ValueError(f"kernel_shape is {kernel_shape}, but the weight is {w.shape}")
    return w.shape[2:]


def many_axes(given: dict[str, Any]) -> str | None:
    return "along more than 3 axes" if len(given.get("kernel_shape", ())) > 3 else None


@op("Conv", lacks=many_axes)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = window_on(x.shape[2:], _kernel(w, kernel_shape), strides, dilations, pads, auto_pad)
    padding = [before for before, _ in window.pads]
    if any(before != after for before, after in window.pads):
        x, padding = x.pad([None, None, *window.pads]), [0] * len(padding)
    y: Tensor = _method(x, "conv")(
        w, b, padding=padding, stride=window.strides, dilation=window.dilations, groups=group
    )
    return y


@op("ConvTranspose", widens=True, lacks=many_axes)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
) -> Tensor:
    """The whole result is computed, and then the pads are cut from it."""
    sizes = x.shape[2:]
    window = window_on(sizes, _kernel(w, kernel_shape), strides, dilations, pads)
    y: Tensor = _method(x, "conv_transpose")(
        w, stride=window.strides, dilation=window.dilations, groups=group
    )
    amounts: list[Any] = [None, None]
    cuts: Pairs = []
    for k, extra in enumerate(output_padding or [0] * len(sizes)):
        before, after = (0, 0) if auto_pad == "VALID" else window.pads[k]
        if output_shape or auto_pad.startswith("SAME"):
            wanted = output_shape[k - len(sizes)] if output_shape else sizes[k] * window.strides[k]
            excess = y.shape[2 + k] + extra - wanted
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        amounts.append((-before, extra - after))
        cuts.append((before, after))
    _check_pads(pads, cuts, auto_pad)
    y = y.pad(amounts)
    return y if b is None else y + on_axis(b, 1, y.ndim)


def taps(x: Tensor, window: Window) -> Tensor:
    """(batch, channels, *sizes), already padded, becomes (batch, channels, *positions, taps)."""
    count = x.ndim - 2
    for k in reversed(range(count)):
        starts = np.arange(0, x.shape[2 + k] - window.reach[k] + 1, window.strides[k])
        x = along(
            x, 2 + k, tensor(starts[:, None] + np.arange(window.kernel[k]) * window.dilations[k])
        )
    return x.permute(0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)).flatten(2 + count)


def _means(x: Tensor, window: Window) -> Tensor:
    if max(window.dilations) > 1 or x.ndim > 5:
        return taps(x, window).mean(-1)
    y: Tensor = _method(x, "avg_pool")(window.kernel, window.strides)
    return y


def _disputed(given: dict[str, Any]) -> str | None:
    """The standard's own case divides by the whole window, and ONNX Runtime by the part inside."""
    is_dilated = any(d > 1 for d in given.get("dilations", ()))
    if is_dilated and given.get("ceil_mode") and given.get("count_include_pad"):
        return "with dilations, ceil_mode and count_include_pad, on which runtimes disagree"
    return None


@op("AveragePool", widens=True, lacks=_disputed)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    window = window_on(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _means(window.padded(x), window)
    if any(window.overhang) or (any(map(any, window.pads)) and not count_include_pad):
        counted = Tensor.ones(1, 1, *x.shape[2:], dtype=y.dtype)
        y = y / _means(window.padded(counted, bool(count_include_pad), 0), window)
    return y


@op("LpPool", since=2, widens=True)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    p: int,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    ceil_mode: int = 0,
) -> Tensor:
    window = window_on(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    sums = _means(window.padded(x.abs() ** p), window) * math.prod(kernel_shape)
    return sums ** (1 / p)


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: AutoPad,
    outputs: int,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    ceil_mode: int = 0,
    storage_order: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    window = window_on(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    padded = window.padded(x, -math.inf if x.dtype.is_float else x.dtype.limits[0])
    if outputs == 1 and x.ndim <= 5:
        pool = _method(padded, "max_pool")
        return (pool(window.kernel, window.strides, dilation=window.dilations),)
    places = places_in(x.shape)
    if storage_order:
        places = places_in((*x.shape[:2], *x.shape[:1:-1])).permute(0, 1, *range(x.ndim - 1, 1, -1))
    values, places = taps(padded, window), taps(window.padded(places, -1), window)
    y = values.amax(-1, True)
    is_source = (values.eq(y) | values.ne(values)) & places.ge(0)
    return y[..., 0], places.gather(-1, is_source.int().argmax(-1, True))[..., 0]


def _globally(x: Tensor) -> Tensor:
    return x.reshape(*x.shape[:2], *[1] * (x.ndim - 2), math.prod(x.shape[2:]))


@op("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return _globally(x).mean(-1)


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _globally(x).amax(-1)


@op("GlobalLpPool", since=2, widens=True)
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    return (_globally(x).abs() ** p).sum(-1) ** (1 / p)


@op("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    strides: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window = window_on(x.shape[2:], kernel_shape, strides, None, pads)
    axes = zip(x.shape[2:], window.strides, window.kernel, window.pads, strict=True)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - sum(p) for n, s, k, p in axes)]
    blank = Tensor.zeros(math.prod(shape), dtype=x.dtype)
    return blank.scatter(0, indices.flatten(), x.flatten()).reshape(shape)


@op("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    """Each tap is added to the place that it came from."""
    window = window_on(image_shape, block_shape, strides, dilations, pads)
    sizes = [n + sum(pair) for n, pair in zip(image_shape, window.pads, strict=True)]
    places = taps(places_in((1, 1, *sizes)), window).movedim(-1, 0).flatten()
    columns = x.reshape(len(x), -1, len(places))
    image = Tensor.zeros(*columns.shape[:2], math.prod(sizes), dtype=x.dtype)
    image = image.index_add(2, places, columns).unflatten(2, sizes)
    return image.pad([None, None, *((-before, -after) for before, after in window.pads)])
