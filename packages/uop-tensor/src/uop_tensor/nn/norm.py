"""Layers that normalise: over each example's features or groups of channels, or over the batch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from uop_tensor.engine.modes import no_grad
from uop_tensor.internal import adopt, defer
from uop_tensor.nn.layers import check_sizes, filled
from uop_tensor.nn.weights import Weight
from uop_tensor.tensor import Tensor


class _FeatureNorm:
    weight = Weight[Tensor | None]()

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

    bias = Weight[Tensor | None]()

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


class _ChannelNorm:
    """A norm with a weight and a bias for each channel, and perhaps running statistics too."""

    weight, bias = Weight[Tensor | None](), Weight[Tensor | None]()
    eps: float
    momentum: float | None

    def _make_weights(self, channels: int, affine: bool) -> None:
        self.weight = filled(channels, 1) if affine else None
        self.bias = filled(channels, 0) if affine else None

    def _make_statistics(self, channels: int) -> None:
        self.running_mean = filled(channels, 0, requires_grad=False)
        self.running_var = filled(channels, 1, requires_grad=False)
        self.num_batches_tracked = adopt(np.zeros((), np.int64))

    def _check(self, x: Tensor, channels: int, ranks: Sequence[int]) -> None:
        if x.ndim not in ranks or x.shape[1] != channels:
            raise ValueError(
                f"{type(self).__name__}: expected {' or '.join(map(str, ranks))} axes, "
                f"with {channels} channels in the second; got {x.shape}"
            )

    def _by_statistics(self, x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        """`x` normalised by a mean and a variance for each channel, with the weight and bias."""
        scale = (var + self.eps).rsqrt()
        if self.weight is not None:
            scale = scale * self.weight
        return self._biased((x - _per_channel(mean, x)) * _per_channel(scale, x))

    def _by_groups(self, x: Tensor, groups: int) -> Tensor:
        """`x` normalised over each example's groups of channels, with the weight and bias."""
        rows = x.reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
        y = rows.layer_norm(eps=self.eps).reshape(x.shape)
        return self._biased(y if self.weight is None else y * _per_channel(self.weight, x))

    def _biased(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + _per_channel(self.bias, y)

    def _track(self, mean: Tensor, var: Tensor, count: int, share: Tensor | float) -> None:
        """Move the running statistics. They change with the step, or not if it fails."""
        unbiased = var * (count / (count - 1))
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            defer(running, running * (1 - share) + new * share)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(vector.shape + (1,) * (x.ndim - 2))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype.is_storage else x


def _narrowed(y: Tensor, x: Tensor) -> Tensor:
    return y.cast(x.dtype) if x.dtype.is_storage else y


class GroupNorm(_ChannelNorm):
    """`(x - mean) / √(var + eps) * weight + bias`, for `(batch, num_channels, ...)`.

    The mean and variance are those of one example's group of channels. `weight` and `bias` have a
    number for each channel, and start as ones and zeros.
    """

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        check_sizes(self, num_groups=num_groups, num_channels=num_channels)
        if num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_groups} groups must divide {num_channels} channels")
        self._make_weights(num_channels, affine)
        self.num_groups, self.num_channels, self.eps = num_groups, num_channels, eps

    def __call__(self, x: Tensor) -> Tensor:
        self._check(x, self.num_channels, [max(x.ndim, 2)])
        return _narrowed(self._by_groups(_widened(x), self.num_groups), x)


class InstanceNorm(_ChannelNorm):
    """A `GroupNorm` with a group for each channel of `(batch, num_features, ...)`.

    It has a weight and a bias only with `affine`. With `track_running_stats`, training also keeps
    running statistics as `BatchNorm2d` does, and evaluation uses those.
    """

    _axes: ClassVar[int | None] = None  # after the channels; None for any number

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
    ) -> None:
        check_sizes(self, num_features=num_features)
        self._make_weights(num_features, affine)
        if track_running_stats:
            self._make_statistics(num_features)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.track_running_stats = track_running_stats

    def __call__(self, x: Tensor) -> Tensor:
        if x.ndim - 1 == self._axes:  # one example, with no batch axis
            return self(x.unsqueeze(0)).squeeze(0)
        self._check(x, self.num_features, [self._axes + 2 if self._axes else max(x.ndim, 3)])
        wide, count = _widened(x), math.prod(x.shape[2:])
        if self.track_running_stats and not Tensor.training:
            return _narrowed(self._by_statistics(wide, self.running_mean, self.running_var), x)
        if count < 2:
            raise ValueError(f"{type(self).__name__}: a channel of {x.shape} needs several values")
        if self.track_running_stats:
            with no_grad():
                var, mean = wide.flatten(2).var_mean(2)
                self._track(mean.mean(0), var.mean(0), count, self.momentum or 0.0)
        return _narrowed(self._by_groups(wide, self.num_features), x)


class InstanceNorm1d(InstanceNorm):
    """For `(batch, num_features, length)`, or one example of that."""

    _axes = 1


class InstanceNorm2d(InstanceNorm):
    """For `(batch, num_features, h, w)`, or one example of that."""

    _axes = 2


class InstanceNorm3d(InstanceNorm):
    """For `(batch, num_features, d, h, w)`, or one example of that."""

    _axes = 3


class _BatchNorm(_ChannelNorm):
    _ranks: ClassVar[tuple[int, ...]]

    def __init__(
        self, n: int, eps: float = 1e-5, momentum: float | None = 0.1, *, affine: bool = True
    ) -> None:
        check_sizes(self, n=n)
        self._make_weights(n, affine)
        self._make_statistics(n)
        self.eps, self.momentum = eps, momentum

    def __call__(self, x: Tensor) -> Tensor:
        self._check(x, self.running_mean.shape[0], self._ranks)
        wide = _widened(x)
        mean, var = self._learn(wide) if Tensor.training else (self.running_mean, self.running_var)
        return _narrowed(self._by_statistics(wide, mean, var), x)

    def _learn(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The batch's statistics, toward which the running ones move."""
        count = x.numel() // x.shape[1]
        if count < 2:
            raise ValueError(
                f"{type(self).__name__}: training needs several values for each channel; "
                f"got shape {x.shape}. Call nn.eval() to use the running statistics"
            )
        axes = (0, *range(2, x.ndim))
        var, mean = x.var_mean(axes)
        with no_grad():
            seen = self.num_batches_tracked + 1
            self._track(mean, var, count, 1 / seen if self.momentum is None else self.momentum)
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


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm2d`, for `(batch, n, d, h, w)`."""

    _ranks = (5,)
