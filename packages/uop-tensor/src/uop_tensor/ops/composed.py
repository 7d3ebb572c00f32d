"""PyTorch's conveniences, each a line or two of other operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from uop_ir import dtypes
from uop_tensor.ops.arithmetic import Operand, pair
from uop_tensor.ops.create import arange
from uop_tensor.ops.rules import axis_of, either, replaced
from uop_tensor.ops.views import view

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

_BF16_MAX = (2 - 2.0**-7) * 2.0**127


def type_as(x: Tensor, other: Tensor) -> Tensor:
    """`x` in the dtype of `other`."""
    return x.cast(other.dtype)


def reshape_as(x: Tensor, other: Tensor) -> Tensor:
    """`x` in the shape of `other`."""
    return x.reshape(other.shape)


def expand_as(x: Tensor, other: Tensor) -> Tensor:
    """`x` broadcast to the shape of `other`."""
    return x.expand(other.shape)


def t(x: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if x.ndim > 2:
        raise ValueError(f"t: {x.shape} is not a matrix; use transpose")
    return x.transpose()


def diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A diagonal of two axes, which give way to a new last one."""
    down, across = axis_of(dim1, x.ndim), axis_of(dim2, x.ndim)
    if down == across:
        raise ValueError(f"diagonal: {dim1} and {dim2} are the same axis of {x.shape}")
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(x.shape[down] - row, x.shape[across] - column), 0)
    order = (*(k for k in range(x.ndim) if k not in (down, across)), down, across)
    return view(x, lambda t: t.permute(order)[..., arange(count) + row, arange(count) + column])


def diag(x: Tensor, diagonal: int = 0) -> Tensor:
    """A vector laid on a diagonal of a square of zeros; or that diagonal of a matrix."""
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not {x.shape}")
    if x.ndim == 2:
        return x.diagonal(diagonal)
    above, below, steps = max(diagonal, 0), max(-diagonal, 0), arange(x.shape[0])
    square = steps.unsqueeze(1).eq(steps).where(x, False)
    return square.pad(((below, above), (above, below)))


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector spread over the grid that they span. With "xy", the first two axes swap."""
    given: Any = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    if indexing not in ("ij", "xy"):
        raise ValueError(f"meshgrid: indexing is 'ij' or 'xy', not {indexing!r}")
    if not given or any(x.ndim > 1 for x in given):
        raise ValueError(f"meshgrid takes vectors, not {[x.shape for x in given]}")
    shape, ones = tuple(x.numel() for x in given), (1,) * len(given)
    grids = [x.reshape(replaced(ones, k, shape[k])).expand(shape) for k, x in enumerate(given)]
    return tuple(x.transpose(0, 1) if indexing == "xy" and x.ndim > 1 else x for x in grids)


def lerp(x: Tensor, end: Operand, weight: Operand) -> Tensor:
    """x + weight * (end - x). It is measured from the nearer end, so both ends are exact."""
    x = x if x.dtype.is_float else x.float()
    (end, _), (share, _) = pair(x, end), pair(x, weight)
    gap = end - x
    return share.abs().lt(0.5).where(x + share * gap, end - gap * (1 - share))


def isclose(
    x: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |x - other| <= atol + rtol * |other|. An infinity is close only to itself."""
    other, _ = pair(x, other)
    a, b = x.double(), other.double()  # in which no difference of integers wraps
    gap = (a - b).abs()
    close = x.eq(other) | (gap.isfinite() & gap.le(b.abs() * rtol + atol))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


def allclose(
    x: Tensor, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere. It reads the tensors."""
    return bool(isclose(x, other, rtol, atol, equal_nan).all())


def nan_to_num(
    x: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`x` with a number for each NaN and infinity; by default 0, and the dtype's limits."""
    if not x.dtype.is_float:
        return x.clone()
    most = _BF16_MAX if x.dtype is dtypes.bf16 else float(np.finfo(x.dtype.numpy).max)
    y = x.masked_fill(x.isnan(), nan)
    y = y.masked_fill(x.eq(math.inf), most if posinf is None else posinf)
    return y.masked_fill(x.eq(-math.inf), -most if neginf is None else neginf)


def normalize(
    x: Tensor, p: float = 2, axis: int = 1, eps: float = 1e-12, *, dim: int | None = None
) -> Tensor:
    """`x` over its p-norm along `axis`, or over `eps` if that is more."""
    return x / x.norm(p, either(axis, dim), True).clip(eps)


def cosine_similarity(
    x: Tensor, other: Tensor, axis: int = 1, eps: float = 1e-8, *, dim: int | None = None
) -> Tensor:
    """The cosine of the angle between the vectors along `axis`."""
    k, shape = either(axis, dim), (x * other).shape
    a, b = (normalize(t.expand(shape), 2, k, eps) for t in (x, other))
    return (a * b).sum(k)
