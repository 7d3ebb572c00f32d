"""A matrix kept as small integers, with a scale for each block of a row.

    row:  [ 0.12 -0.50  0.31 ... | 0.02  0.01 ... ]      blocks of 32
    8 bits:  codes [ 30 -127 79 ... ]  and a scale 0.5 / 127,  so that  row ≈ codes * scale

Turning it back into floats is an ordinary lazy expression. A product or a lookup that reads it
computes each element where it is used, so the matrix of floats is never stored.
"""

from __future__ import annotations

import operator

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.internal import tracing
from uop_tensor.ops.rules import positions
from uop_tensor.tensor import Tensor

# A block's largest weight is divided by each of these to give a scale, and the scale that leaves
# the least squared error is kept. Four bits run from -8 to 7, so the largest weight goes to the
# longer, negative side, and it may pay to clip it for the sake of finer steps.
_DIVISORS = {8: (127.0,), 4: (-8.0, -7.0, -7.33, -7.67, -8.33, -8.67, -9.0, 7.0)}


class Quantized:
    """A `(rows, columns)` matrix in 8 or 4 bits, with a bf16 scale for each `block` columns.

    `scales` is `(rows, blocks)`, and `codes` is i8 and `(rows, blocks, block)`. At 4 bits it is
    `(rows, blocks, 1, block / 2)`: a byte is `16 * b + a + 8`, for a code `a` of a block's first
    half and `b` of its second. The last block of a row is filled up with zeros.
    """

    def __init__(self, matrix: Tensor, bits: int = 8, block: int = 32) -> None:
        check_format(bits, block)
        check_matrix(matrix, "the matrix")
        self.shape, self.bits = matrix.shape, bits
        rows, columns = matrix.shape
        blocks = _padded(matrix.detach().float(), -columns % block).reshape(rows, -1, block)
        scales = _best_scales(blocks, bits)
        codes = _rounded(blocks, scales.float(), bits).int()
        if bits == 4:
            low, high = codes.unsqueeze(2).chunk(2, -1)
            codes = (low + 8) | (high << 4)
        self.codes, self.scales = codes.cast(dtypes.i8), scales.squeeze(-1)
        # It has no elements. A load checks its shape, since the padding hides the true width.
        self.columns = Tensor.zeros(0, columns, dtype=dtypes.i8)
        Tensor.realize_all(self.codes, self.scales, self.columns)

    def __repr__(self) -> str:
        return f"<Quantized {self.shape} in {self.bits} bits>"

    def float(self) -> Tensor:
        """The matrix in f32. It takes no memory unless it is realized."""
        whole, columns = self._whole_blocks(), self.shape[1]
        return whole if whole.shape[1] == columns else whole[:, :columns]

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix.T + bias`. It pads `x`, as whole blocks are far quicker to read."""
        whole, columns = self._whole_blocks(), self.shape[1]
        if whole.shape[1] == columns or x.shape[-1:] != (columns,):
            return x.linear(self.float().T, bias)
        return _padded(x, whole.shape[1] - columns).linear(whole.T, bias)

    def _whole_blocks(self) -> Tensor:
        whole: Tensor = apply(_dequantized, (self.codes, self.scales))
        return whole


class Transposed:
    """A weight that is the transpose of a `Quantized`, as that of a `Linear` is.

    Its state has names of its own, such as `weight.T.codes`, so a square matrix cannot be loaded
    the wrong way round.
    """

    def __init__(self, matrix: Quantized) -> None:
        self.T = matrix


def check_format(bits: int, block: int) -> None:
    if not hasattr(bits, "__index__") or operator.index(bits) not in _DIVISORS:
        raise ValueError(f"quantize: bits must be 8 or 4; got {bits!r}")
    if not hasattr(block, "__index__") or operator.index(block) < 2 or block % 2:
        raise ValueError(f"quantize: block must be an even number, 2 or more; got {block!r}")
    if tracing():
        raise RuntimeError("quantize outside the jitted function, before it is called")


def check_matrix(matrix: Tensor, name: str) -> None:
    if not isinstance(matrix, Tensor):
        raise TypeError(f"quantize: {name} must be a Tensor, not {type(matrix).__name__}")
    if not (matrix.dtype.is_float and matrix.ndim == 2 and matrix.numel()):
        found = f"{matrix.dtype} of shape {matrix.shape}"
        raise ValueError(f"quantize: {name} must have floats in rows and columns; it is {found}")
    # Near the end of f32's range, a weight that is rounded up would become infinite.
    if not matrix.detach().float().abs().max().item() < 2.0**127:
        raise ValueError(f"quantize: {name} has a value that is NaN, infinite or nearly so")


def _padded(x: Tensor, zeros: int) -> Tensor:
    return x.pad([(0, 0)] * (x.ndim - 1) + [(0, zeros)])


def _best_scales(blocks: Tensor, bits: int) -> Tensor:
    """The scales are rounded to bf16 before any code is chosen, so that costs no accuracy."""
    top, bottom = blocks.amax(-1, True), blocks.amin(-1, True)
    largest = (top + bottom < 0).where(bottom, top)
    divisors = Tensor(_DIVISORS[bits])
    if len(divisors) > 1:
        steps = (largest / divisors).bfloat16().float().unsqueeze(-1)
        weights = blocks.unsqueeze(2)
        errors = _rounded(weights, steps, bits) * steps - weights
        # In units of the largest weight, the squares stay in range.
        sums = (errors * largest.unsqueeze(-1).reciprocal()).square().sum(-1)
        divisors = divisors[sums.argmin(-1, True)]
    return (largest / divisors).bfloat16()


def _rounded(blocks: Tensor, scales: Tensor, bits: int) -> Tensor:
    """The nearest codes, as floats. A block of zeros gives NaN, which `int()` makes 0."""
    return (blocks / scales).round().clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _dequantized(codes: UOp, scales: UOp) -> UOp:
    rows, blocks, *inside = codes.shape
    numbers = codes.cast(dtypes.i32)
    if len(inside) == 2:
        numbers = numbers.expand((rows, blocks, 2, inside[1]))
        low, high = numbers.apply(Op.AND, 15) - 8, numbers.apply(Op.SHR, 4)
        numbers = positions(numbers.shape, 2).lt(1).where(low, high)
    each = scales.cast(dtypes.f32).reshape((rows, blocks) + (1,) * len(inside))
    values = numbers.cast(dtypes.f32) * each.expand(numbers.shape)
    return values.reshape((rows, values.size // rows))
