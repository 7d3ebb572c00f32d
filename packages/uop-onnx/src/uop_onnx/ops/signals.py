"""Fourier transforms, as products with tables that follow from the sizes alone."""

import math

import numpy as np

from uop_ir import DType
from uop_onnx.table import op
from uop_onnx.values import Array, axis_of
from uop_tensor import Tensor

Complex = tuple[Tensor, Tensor | None]  # the real part, and the imaginary one if there is any

# Up to this length one product with a table is quicker than two with smaller ones.
_LONGEST_TABLE = 128


def _roots(rows: int, columns: int, n: int, sign: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """exp(sign * 2 pi i * j * k / n), for each row j and column k."""
    angles = np.outer(np.arange(rows), np.arange(columns)) % n * (sign * 2 * np.pi / n)
    return Tensor(np.cos(angles), like.dtype), Tensor(np.sin(angles), like.dtype)


def _times(x: Complex, y: tuple[Tensor, Tensor], product: str) -> tuple[Tensor, Tensor]:
    (a, b), (c, d), times = x, y, getattr(Tensor, product)
    if b is None:
        return times(a, c), times(a, d)
    return times(a, c) - times(b, d), times(a, d) + times(b, c)


def _transform(x: Complex, sign: int) -> tuple[Tensor, Tensor]:
    """Along the last axis. Cooley and Tukey's step does a length of p * q by lengths p and q."""
    real, n = x[0], x[0].shape[-1]
    p = max((k for k in range(1, math.isqrt(n) + 1) if n % k == 0), default=1)
    if n <= _LONGEST_TABLE or p == 1:
        return _times(x, _roots(n, n, n, sign, real), "matmul")
    a, b = (None if part is None else part.unflatten(-1, (p, n // p)).T for part in x)
    assert a is not None
    a, b = _times(_transform((a, b), sign), _roots(n // p, p, n, sign, real), "mul")
    a, b = _transform((a.T, b.T), sign)
    return a.T.flatten(-2), b.T.flatten(-2)


def _resized(x: Tensor, n: int) -> Tensor:
    return x.pad([*[None] * (x.ndim - 1), (0, n - x.shape[-1])])


@op("DFT", widens=True)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int, onesided: int
) -> Tensor:
    """The last axis has a real part, and perhaps an imaginary one."""
    k, to_real = axis_of(axis, x.ndim), inverse and onesided
    n = length or (2 * (x.shape[k] - 1) if to_real else x.shape[k])
    parts = x.movedim(k, -1)
    if to_real:  # each frequency stands for its mirror image too, but for the first and the middle
        frequencies = Tensor.arange(n // 2 + 1)
        parts = _resized(parts, n // 2 + 1) * (frequencies * 2 % n).eq(0).where(1, 2)
    real, *imaginary = _resized(parts, n).unbind(-2)
    pair = real, imaginary[0] if imaginary else None
    y = Tensor.stack(_transform(pair, 1 if inverse else -1), -2)
    y = y[..., :1, :] if to_real else y[..., : n // 2 + 1] if onesided else y
    return (y / n if inverse else y).movedim(-1, k)


@op("STFT", frozen=(2,), widens=True)
def stft(
    x: Tensor, step: int, window: Tensor | None = None, length: int | None = None, *, onesided: int
) -> Tensor:
    x = x[..., None] if x.ndim == 2 else x
    n = length or (x.shape[1] if window is None else len(window))
    starts = Tensor.arange((x.shape[1] - n) // step + 1)[:, None] * step
    frames = x[:, starts + Tensor.arange(n)]
    frames = frames if window is None else frames * window[:, None]
    return dft(frames, inverse=0, onesided=onesided)


@op("MelWeightMatrix")
def mel_weight_matrix(
    bins: int, length: int, rate: int, lowest: float, highest: float, *, output_datatype: DType
) -> Array:
    """A triangle for each bin, whose corners are evenly spaced in mels."""
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(bins + 2) * (high - low) / (bins + 2)) / 2595) - 1)
    corners, k = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (k - left) / (peak - left), (right - k) / (right - peak)
    weights = np.where(k == peak, 1, np.where(k < peak, rising, falling).clip(0, 1))
    return np.asarray(weights, output_datatype.numpy)
