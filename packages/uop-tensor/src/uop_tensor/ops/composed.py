"""PyTorch's conveniences, each a line or two of other operations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from uop_ir import dtypes
from uop_tensor.ops.create import arange
from uop_tensor.ops.rules import axis_of, either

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
    steps = arange(max(min(x.shape[down] - row, x.shape[across] - column), 0))
    others = [k for k in range(x.ndim) if k not in (down, across)]
    return x.permute(*others, down, across)[..., steps + row, steps + column]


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
    return (normalize(x.expand(shape), 2, k, eps) * normalize(other.expand(shape), 2, k, eps)).sum(
        k
    )
