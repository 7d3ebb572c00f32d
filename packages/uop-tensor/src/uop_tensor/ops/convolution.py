"""Convolution in any number of dimensions: a contraction of sliding windows with a kernel.

The transposed convolution runs the same steps backwards: it contracts first, and then folds the
windows back onto one another.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec

from uop_ir import Op, UOp, Window
from uop_tensor.engine.record import apply
from uop_tensor.ops.habits import check_conv_order
from uop_tensor.ops.movement import Size
from uop_tensor.ops.padding import Pairs, padded
from uop_tensor.ops.products import contract, widened
from uop_tensor.ops.rules import as_method, stretch, whole
from uop_tensor.ops.windows import per_axis, windows_of

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

P = ParamSpec("P")


def _padding_first(conv: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """`conv`, with a warning if its arguments look as if they came in PyTorch's order."""

    @functools.wraps(conv)
    def _checked(*args: P.args, **named: P.kwargs) -> Tensor:
        if len(args) > 3:
            kernel = getattr(args[1], "shape", ())[2:]
            check_conv_order(conv.__name__, kernel, named.get("dilation", 1), args[3:])
        return conv(*args, **named)

    return _checked


@_padding_first
def conv1d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    padding: Size | str = 0,
    stride: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, c_in, length) with (c_out, c_in / groups, k)."""
    return _record(_convolution, 1, x, w, b, padding, stride, dilation, groups)


@_padding_first
def conv2d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    padding: Size | str = 0,
    stride: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, c_in, height, width) with (c_out, c_in / groups, kh, kw)."""
    return _record(_convolution, 2, x, w, b, padding, stride, dilation, groups)


def conv3d(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,  # so that neither the order of `conv2d` nor PyTorch's can be taken for the other
    padding: Size | str = 0,
    stride: Size = 1,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Correlate (batch, c_in, depth, height, width) with (c_out, c_in / groups, kd, kh, kw)."""
    return _record(_convolution, 3, x, w, b, padding, stride, dilation, groups)


def _conv_transpose(count: int) -> Callable[..., Tensor]:
    def method(
        x: Tensor,
        w: Tensor,
        b: Tensor | None = None,
        *,
        padding: Size = 0,
        stride: Size = 1,
        output_padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
    ) -> Tensor:
        settings = (padding, stride, output_padding, dilation, groups)
        return _record(_transposed, count, x, w, b, *settings)

    doc = f"The transpose of `conv{count}d`, with a weight of (c_in, c_out / groups, *kernel)."
    return as_method(method, f"conv_transpose{count}d", doc)


conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))


def _record(
    build: Callable[..., UOp], count: int, x: Tensor, w: Tensor, b: Tensor | None, *settings: Any
) -> Tensor:
    tidy = [s if isinstance(s, str) else whole(s) for s in settings]
    return apply(build, (x, w) if b is None else (x, w, b), count, *tidy)


def _window(name: str, x: UOp, w: UOp, count: int, stride: Any, dilation: Any) -> Window:
    if len(w.shape) != count + 2 or len(x.shape) not in (count + 1, count + 2):
        raise ValueError(f"{name}: input {x.shape} and weight {w.shape} need {count + 2} axes")
    named = (("the kernel", w.shape[2:]), ("stride", stride), ("dilation", dilation))
    return Window(*(per_axis(name, what, given, count) for what, given in named))


def _misfit(name: str, x: UOp, w: UOp, groups: int) -> ValueError:
    return ValueError(
        f"{name}: input {x.shape} has {x.shape[1 - len(w.shape)]} channels, which does not fit "
        f"weight {w.shape} in {groups} group{'s' * (groups != 1)}"
    )


def _convolution(*rest: Any) -> UOp:
    *operands, count, padding, stride, dilation, groups = rest
    (x, w, *bias), dtype = widened(*operands)
    name = f"conv{count}d"
    window = _window(name, x, w, count, stride, dilation)
    (c_out, c_group, *taps), (*batch, c_in) = w.shape, x.shape[:-count]
    if groups < 1 or c_out % groups or c_in != c_group * groups:
        raise _misfit(name, x, w, groups)
    patches = windows_of(name, x, window, _conv_padding(name, padding, window))
    places, ones = patches.shape[-2 * count : -count], (1,) * count
    # Both operands get the axes (batch, group, output channel, input channel, places, taps).
    lead = (*batch, groups) if groups > 1 else tuple(batch)
    patches = patches.reshape((*lead, 1, c_group, *places, *taps))
    kernels = w.reshape((*lead[len(batch) :], c_out // groups, c_group, *ones, *taps))
    rank = len(patches.shape)
    y = contract(name, patches, kernels, [len(lead) + 1, *range(rank - count, rank)])
    return _biased(name, y.reshape((*batch, c_out, *places)), bias, count).cast(dtype)


def _transposed(*rest: Any) -> UOp:
    *operands, count, padding, stride, output_padding, dilation, groups = rest
    (x, w, *bias), dtype = widened(*operands)
    name = f"conv_transpose{count}d"
    window = _window(name, x, w, count, stride, dilation)
    (c_in, c_group, *taps), batch, places = w.shape, x.shape[: -count - 1], x.shape[-count:]
    if groups < 1 or c_in % groups or x.shape[-count - 1] != c_in:
        raise _misfit(name, x, w, groups)
    if 0 in places:
        raise ValueError(f"{name}: input {x.shape} has an empty axis")
    # Both operands get the axes (batch, group, input channel, output channel, places, taps).
    inputs, ones = (groups, c_in // groups) if groups > 1 else (c_in,), (1,) * count
    left = x.reshape((*batch, *inputs, 1, *places, *ones))
    right = w.reshape((*inputs, c_group, *ones, *taps))
    lead = (*batch, groups * c_group)
    windows = contract(name, left, right, [len(batch) + len(inputs) - 1])
    full = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in zip(places, *window, strict=True)]
    y = UOp(Op.FOLD, (windows.reshape((*lead, *places, *taps)),), window, shape=(*lead, *full))
    cuts = per_axis(name, "padding", padding, count, 0)
    extras = per_axis(name, "output_padding", output_padding, count, 0)
    pads = tuple((-cut, extra - cut) for cut, extra in zip(cuts, extras, strict=True))
    return _biased(name, padded(y, None, ((0, 0),) * len(lead) + pads), bias, count).cast(dtype)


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
    amounts = per_axis(name, "padding", 0 if padding == "valid" else padding, len(window.size), 0)
    return tuple((n, n) for n in amounts)
