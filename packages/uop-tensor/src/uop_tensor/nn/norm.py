"""Layers that normalise: over each example's features, or over the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from uop_tensor import no_grad
from uop_tensor.internal import adopt, defer
from uop_tensor.nn.layers import check_sizes, filled
from uop_tensor.tensor import Tensor


class _FeatureNorm:
    def __init__(self, n: int | Sequence[int], elementwise_affine: bool) -> None:
        self.shape = tuple(n) if isinstance(n, Sequence) else (n,)
        check_sizes(self, n=min(self.shape, default=0))
        self.weight = filled(self.shape, 1) if elementwise_affine else None

    def _rows(self, x: Tensor) -> Tensor:
        """`x` with the normalised axes made one."""
        if x.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"{type(self).__name__}: shape {x.shape} does not end in {self.shape}")
        return x.flatten(-len(self.shape))


def _flat(t: Tensor | None) -> Tensor | None:
    return None if t is None else t.flatten()


class LayerNorm(_FeatureNorm):
    """`(x - mean) / √(var + eps) * weight + bias` over the last axes, whose shape is `n`.

    `weight` starts as ones and `bias` as zeros.
    """

    def __init__(
        self,
        n: int | Sequence[int],
        eps: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        super().__init__(n, elementwise_affine)
        self.bias = filled(self.shape, 0) if elementwise_affine and bias else None
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        rows = self._rows(x).layer_norm(_flat(self.weight), _flat(self.bias), self.eps)
        return rows.reshape(x.shape)


class RMSNorm(_FeatureNorm):
    """`x / √(mean(x²) + eps) * weight` over the last axes, whose shape is `n`.

    `weight` starts as ones. `eps` defaults to the machine epsilon of the arithmetic's type.
    """

    def __init__(
        self, n: int | Sequence[int], eps: float | None = None, *, elementwise_affine: bool = True
    ) -> None:
        super().__init__(n, elementwise_affine)
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        epsilon = 2.0**-52 if x.dtype.itemsize == 8 else 2.0**-23
        eps = epsilon if self.eps is None else self.eps
        return self._rows(x).rms_norm(_flat(self.weight), eps).reshape(x.shape)


class _BatchNorm:
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self, n: int, eps: float = 1e-5, momentum: float | None = 0.1, *, affine: bool = True
    ) -> None:
        check_sizes(self, n=n)
        self.weight = filled(n, 1) if affine else None
        self.bias = filled(n, 0) if affine else None
        self.running_mean = filled(n, 0, requires_grad=False)
        self.running_var = filled(n, 1, requires_grad=False)
        self.num_batches_tracked = adopt(np.zeros((), np.int64))
        self.eps, self.momentum = eps, momentum

    def __call__(self, x: Tensor) -> Tensor:
        (channels,) = self.running_mean.shape
        if x.ndim not in self._ranks or x.shape[1] != channels:
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(map(str, self._ranks))} axes, "
                f"with {channels} channels in the second; got {x.shape}"
            )
        wide = x.float() if x.dtype.is_storage else x
        mean, var = self._learn(wide) if Tensor.training else (self.running_mean, self.running_var)
        scale = (var + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        column = (channels,) + (1,) * (x.ndim - 2)
        y = (wide - mean.reshape(column)) * scale.reshape(column)
        if self.bias is not None:
            y = y + self.bias.reshape(column)
        return y.cast(x.dtype) if x.dtype.is_storage else y

    def _learn(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's statistics. The running ones change with the step, or not if it fails."""
        count = x.numel() // x.shape[1]
        if count < 2:
            raise ValueError(
                f"{type(self).__name__}: training needs several values for each channel; "
                f"got shape {x.shape}. Call nn.eval() to use the running statistics"
            )
        axes = (0, *range(2, x.ndim))
        mean, var = x.mean(axes), x.var(axes)
        with no_grad():
            seen = self.num_batches_tracked + 1
            share = 1 / seen if self.momentum is None else self.momentum
            unbiased = var * (count / (count - 1))
            for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
                defer(running, running * (1 - share) + new * share)
            defer(self.num_batches_tracked, seen)
        return mean, var


class BatchNorm1d(_BatchNorm):
    """As `BatchNorm2d`, for `(batch, n)` or `(batch, n, length)`."""

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`(x - mean) / √(var + eps) * weight + bias` for each channel of `(batch, n, h, w)`.

    In training, `mean` and `var` are the batch's, and `running_mean` and `running_var` (unbiased)
    move toward them by `momentum`; with None, they are the average of all batches. Otherwise the
    running statistics are used. `weight` starts as ones and `bias` as zeros.
    """

    _ranks = (4,)
