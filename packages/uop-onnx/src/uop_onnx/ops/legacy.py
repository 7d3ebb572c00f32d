"""Ops whose meaning changed at opset 7, when NumPy's broadcasting came in."""

from typing import Any, Literal

import numpy as np

from uop_onnx.ops import elementwise, images
from uop_onnx.table import find, op
from uop_onnx.values import axis_of
from uop_tensor import Tensor


def _aligned(b: Any, rank: int, broadcast: int, axis: int | None = None) -> Any:
    """`b`, with its first axis at `axis` of the other operand. With no `axis`, their ends meet."""
    if not broadcast or axis is None:
        return b
    return b.reshape((*b.shape, *[1] * (rank - axis_of(axis, rank) - b.ndim)))


def _binary(name: str) -> None:
    newer: Any = find(name, 7)

    def compute(a: Tensor, b: Tensor, *, broadcast: int, axis: int | None = None) -> Any:
        return newer.function(a, _aligned(b, a.ndim, broadcast, axis))

    def fold(a: Any, b: Any, **attributes: Any) -> Any:
        return newer.fold(a, _aligned(b, a.ndim, **attributes))

    op(name, fold=fold if newer.fold else None, widens=newer.widens)(compute)


for _name in elementwise.NEW_IN_7:
    _binary(_name)


@op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    """A vector has a slope for each channel."""
    is_per_channel = slope.ndim == 1 and x.ndim > 1
    return elementwise.prelu(x, _aligned(slope, x.ndim, is_per_channel, 1))


@op("Dropout")
def dropout(x: Tensor, *, is_test: Literal[1], ratio: float) -> tuple[Tensor, Tensor]:
    return x, x.ones_like()


@op("Upsample")
def upsample(
    x: Tensor, *, height_scale: float, width_scale: float, mode: Literal["nearest", "bilinear"]
) -> Tensor:
    scales = np.array([1, 1, height_scale, width_scale])
    return images.upsample(x, scales, mode="nearest" if mode == "nearest" else "linear")
