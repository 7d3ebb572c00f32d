"""Quantised models. A real number is `(q - zero) * scale`, for a small integer `q`.

A product of two such operands is a product of integers, which is scaled afterwards. `passes` gives
that form to a MatMul, Gemm or Conv of two dequantised operands.
"""

from typing import Any

import numpy as np

from uop_ir import DType, dtypes
from uop_onnx.ops import layers, windows
from uop_onnx.ops.windows import AutoPad
from uop_onnx.table import op
from uop_onnx.values import Ints, Value, along, axis_of, on_axis, tensor, widened
from uop_tensor import Tensor

Layout = dict[str, Any]  # the attributes of a DequantizeLinear


def _spread(per: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Any:
    """A scale or a zero point for all of `x`, for each slice along `axis`, or for each block."""
    if per.numel() == 1:
        return per.reshape(())
    if not block_size:
        return on_axis(per, axis, x.ndim).expand(x.shape)
    return along(per.repeat_interleave(block_size, axis), axis, slice(x.shape[axis]))


def _nonzero(zero: Value | None) -> Tensor | None:
    return (
        None if zero is None or (isinstance(zero, np.ndarray) and not zero.any()) else tensor(zero)
    )


def _centred(q: Tensor, zero: Value | None, axis: int, block_size: int = 0) -> Tensor:
    offset = _nonzero(zero)
    return q.int() if offset is None else q.int() - _spread(offset.int(), q, axis, block_size)


def _rounded(x: Tensor, zero: Tensor) -> Tensor:
    return (widened(x).round() + zero).cast(zero.dtype)  # a cast saturates


@op("QuantizeLinear", frozen=(1,))
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,
) -> Tensor:
    """`saturate` applies only to floats of 8 bits, which are refused."""
    dtype = precision or (scale.dtype if scale.dtype.is_float else dtypes.f32)
    zero = Tensor.zeros((), dtype=output_dtype or dtypes.u8) if zero is None else zero
    steps = x.cast(dtype) / _spread(scale.cast(dtype), x, axis, block_size)
    return _rounded(steps, _spread(zero, x, axis, block_size))


@op("DequantizeLinear", frozen=(1,))
def dequantize(
    q: Tensor,
    scale: Tensor,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Tensor:
    steps = _centred(q, zero, axis, block_size).float()
    y: Tensor = steps * _spread(scale.float(), q, axis, block_size)
    return y.cast(output_dtype or scale.dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.amin().minimum(0), x.amax().maximum(0)
    scale = high.eq(low).where(1, (high - low) / 255)
    zero = (-low / scale).round().cast(dtypes.u8)
    return quantize(x, scale, zero).contiguous(), scale, zero


def _by_row(per: Tensor) -> Tensor:
    return per.reshape(()) if per.numel() == 1 else per[:, None] if per.ndim == 1 else per


def _by_column(per: Tensor) -> Tensor:
    return per.reshape(()) if per.numel() == 1 else per


@op("MatMulInteger")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Value | None = None, b_zero: Value | None = None
) -> Tensor:
    """(a - p) @ (b - q), multiplied out so that the product itself is of 8-bit numbers."""
    y, p, q = a.int() @ b.int(), _nonzero(a_zero), _nonzero(b_zero)
    if p is not None:
        y = y - _by_row(p).int() * b.sum(-2 % b.ndim, min(a.ndim, b.ndim) > 1, dtype=y.dtype)
    if q is not None:
        rows = a.sum(-1, b.ndim > 1, dtype=y.dtype)
        rows = rows if p is None else rows - _by_row(p).int() * a.shape[-1]
        y = y - rows * _by_column(q).int()
    return y


@op("ConvInteger", lacks=windows.many_axes)
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    group: int = 1,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window: Any = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    left, right = _centred(x, x_zero, 1), _centred(w, w_zero, 0)
    return windows.conv(left, right, group=group, kernel_shape=kernel_shape, **window)


@op("QLinearMatMul", frozen=(1, 4, 6))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Value,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Value,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    scale = _by_row(a_scale.float()) * _by_column(b_scale.float()) / _by_row(y_scale.float())
    return _rounded(matmul_integer(a, b, a_zero, b_zero).float() * scale, _by_row(y_zero))


@op("QLinearConv", frozen=(1, 4, 6), lacks=windows.many_axes)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Value,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Value,
    y_scale: Tensor,
    y_zero: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad,
    group: int,
    kernel_shape: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
) -> Tensor:
    window: Any = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": auto_pad}
    y = conv_integer(x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, **window)
    y = y if b is None else y + on_axis(b, 1, y.ndim)
    scale = _spread(x_scale * w_scale / y_scale, y, 1)
    return _rounded(y.float() * scale, y_zero.reshape(()))


class _Operand:
    """The inputs and the attributes of a DequantizeLinear."""

    def __init__(self, inputs: tuple[Any, ...], layout: Layout) -> None:
        self.q, self.scale, self.zero, self.layout = *map(tensor, inputs[:2]), inputs[2], layout

    def real(self) -> Tensor:
        return dequantize(self.q, self.scale, self.zero, **self.layout)

    def factors_out(self, axis: int | None = None) -> bool:
        """Whether its numbers have 8 bits, and its scale varies along no axis but `axis`."""
        dtype = self.layout.get("output_dtype") or self.scale.dtype
        if self.q.dtype.itemsize > 1 or self.q.ndim < 2 or dtype is not dtypes.f32:
            return False
        if self.scale.numel() == 1:
            return True
        own = axis_of(self.layout.get("axis", 1), self.q.ndim)
        return axis is not None and own == axis % self.q.ndim and not self.layout.get("block_size")


def _operands(inputs: tuple[Any, ...], layouts: list[Layout]) -> tuple[Any, ...]:
    third = [*map(tensor, inputs[6:]), None][0]
    return _Operand(inputs[:3], layouts[0]), _Operand(inputs[3:6], layouts[1]), third


def _product(a: _Operand, b: _Operand, flip_a: int = 0, flip_b: int = 0) -> Tensor:
    if not (a.factors_out() and b.factors_out(-2 if flip_b else -1)):
        left, right = a.real(), b.real()
        return (left.T if flip_a else left) @ (right.T if flip_b else right)
    y = matmul_integer(a.q.T if flip_a else a.q, b.q.T if flip_b else b.q, a.zero, b.zero)
    return y.float() * (a.scale.float().reshape(()) * _by_column(b.scale.float()))


@op("Quantised MatMul", frozen=(1, 4))
def quantised_matmul(*inputs: Value, layouts: list[Layout]) -> Tensor:
    return _product(*_operands(inputs, layouts)[:2])


@op("Quantised Gemm", frozen=(1, 4))
def quantised_gemm(*inputs: Value, layouts: list[Layout], **given: Any) -> Tensor:
    a, b, c = _operands(inputs, layouts)
    y = _product(a, b, given["transA"], given["transB"])
    return layers.scaled_sum(y, c, given["alpha"], given["beta"]).cast(y.dtype)


@op("Quantised Conv", frozen=(1, 4))
def quantised_conv(*inputs: Value, layouts: list[Layout], **window: Any) -> Tensor:
    x, w, b = _operands(inputs, layouts)
    if not (x.factors_out() and w.factors_out(0)):
        return windows.conv(x.real(), w.real(), b, **window)
    sums = conv_integer(x.q, w.q, x.zero, w.zero, **window).float()
    y: Tensor = sums * _spread(x.scale.float().reshape(()) * w.scale.float(), sums, 1)
    return y if b is None else y + on_axis(b, 1, y.ndim)
