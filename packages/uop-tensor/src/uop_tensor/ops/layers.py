"""Normalisation and attention. They are plain compositions; the kernelizer fuses them by rows."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape
from uop_tensor.ops.products import product, widened
from uop_tensor.ops.reductions import average, centred, finite_peak, softmaxed
from uop_tensor.ops.rules import (
    broadcast_shape,
    choose,
    equal,
    fold,
    move_axis,
    positions,
    real,
    real_type,
    stretch,
)
from uop_tensor.ops.sampling import dropout
from uop_tensor.ops.unary import real_number

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def layer_norm(
    x: Tensor, w: Tensor | None = None, b: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(var + eps) * w + b, over the last axis, or as many as `w` has."""
    given = _weights("layer_norm", w, b)
    return apply(_normalise, (x, real_number(eps, x), *given), w is not None, True)


def rms_norm(x: Tensor, w: Tensor | None = None, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * w, over the last axis, or as many as `w` has."""
    given = _weights("rms_norm", w)
    return apply(_normalise, (x, real_number(eps, x), *given), w is not None, False)


def _weights(name: str, w: Any, *others: Tensor | None) -> list[Tensor]:
    if isinstance(w, int | tuple | list):
        raise TypeError(f"{name} takes no shape, unlike PyTorch's: it has that of the weight")
    return [t for t in (w, *others) if t is not None]


def _normalise(x: UOp, eps: UOp, *rest: Any) -> UOp:
    *affine, scaled, centre = rest
    count = len(affine[0].shape) if affine else 1
    if not x.shape or any(t.shape != x.shape[-count:] for t in affine):
        shapes = " and ".join(str(t.shape) for t in affine) or "a scalar"
        raise ValueError(f"{'layer' if centre else 'rms'}_norm: {x.shape} does not end in {shapes}")
    axes = tuple(range(len(x.shape) - count, len(x.shape)))
    y = centred(real(x), axes) if centre else real(x)
    power = average(y * y, axes)
    y = y * (power + eps.expand(power.shape)).apply(Op.SQRT).apply(Op.RECIP).expand(y.shape)
    for k, t in enumerate(affine):
        y = y.apply(Op.MUL if scaled and k == 0 else Op.ADD, stretch(t.cast(y.dtype), y.shape))
    return y.cast(real_type(x.dtype))


def scaled_dot_product_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    dropout_p: float = 0.0,
    scale: float | None = None,
    enable_gqa: bool = False,
    attn_mask: Tensor | None = None,
) -> Tensor:
    """softmax(q @ k.T * scale + mask) @ v, on (..., heads, time, features).

    A bool mask is true where a query may look; a query that may look nowhere gives zeros. With
    `enable_gqa`, each head of `k` and `v` serves a group of heads of `q`.
    """
    if isinstance(is_causal, float | np.floating) and is_causal:
        raise TypeError(
            f"attention: is_causal comes after the mask, and cannot be {is_causal}. "
            "PyTorch has dropout_p there: pass it by keyword"
        )
    mask = attn_mask if mask is None else mask
    if min(q.ndim, k.ndim, v.ndim) < 2 + enable_gqa:
        raise ValueError(f"attention: {q.shape}, {k.shape} and {v.shape} need more axes")
    factor = real_number((q.shape[-1] or 1) ** -0.5 if scale is None else scale, q)
    operands = (q, k, factor) if mask is None else (q, k, factor, mask)
    weights = apply(_attention_weights, operands, is_causal, enable_gqa)
    return apply(_attend, (dropout(weights, dropout_p, True), v), q.dtype, enable_gqa)


def _by_group(a: UOp, b: UOp, grouped: bool) -> UOp:
    """a @ b. If `grouped`, b may have fewer heads, and a's that share one become more rows."""
    if not grouped or a.shape[-3] == b.shape[-3]:
        return product(a, b)
    (*batch, heads, rows, inner), groups = a.shape, b.shape[-3]
    if not groups or heads % groups:
        raise ValueError(f"attention: {heads} heads do not make {groups} equal groups")
    y = product(a.reshape((*batch, groups, heads // groups * rows, inner)), b)
    return y.reshape((*y.shape[:-3], heads, rows, y.shape[-1]))


def _attention_weights(q: UOp, k: UOp, factor: UOp, *rest: Any) -> UOp:
    *masks, is_causal, grouped = rest
    if q.shape[-1] != k.shape[-1]:
        raise ValueError(f"attention: queries {q.shape} and keys {k.shape} differ in features")
    (q, k), _ = widened(real(q), real(k))
    keys = move_axis(k, len(k.shape) - 1, len(k.shape) - 2)
    scores = _by_group(q * factor.cast(q.dtype).expand(q.shape), keys, grouped)
    shape, last = scores.shape, len(scores.shape) - 1
    if is_causal:
        scores = choose(positions(shape, last - 1).lt(positions(shape, last)), -math.inf, scores)
    if not masks:
        return softmaxed(scores, (last,))
    (mask,) = masks
    if mask.dtype.is_int:
        raise TypeError(f"attention: the mask must be bool, or floats to add, not {mask.dtype}")
    if broadcast_shape("attention mask", shape, mask.shape) != shape:
        raise ValueError(f"attention: a mask of shape {mask.shape} does not fit scores {shape}")
    if mask.dtype is dtypes.bool:
        return _softmax_or_zeros(stretch(mask, shape).where(scores, -math.inf), (last,))
    return _softmax_or_zeros(scores + stretch(mask.cast(scores.dtype), shape), (last,))


def _softmax_or_zeros(x: UOp, axes: Shape) -> UOp:
    powers = (x - finite_peak(x, axes).expand(x.shape)).apply(Op.EXP)
    total = fold(powers, Op.ADD, axes, True)
    return powers * choose(equal(total, 0), 1, total).apply(Op.RECIP).expand(x.shape)


def _attend(weights: UOp, v: UOp, dtype: Any, grouped: bool) -> UOp:
    if weights.shape[-1] != v.shape[-2]:
        raise ValueError(f"attention: there are {weights.shape[-1]} keys, but values {v.shape}")
    return _by_group(weights, v.cast(weights.dtype), grouped).cast(real_type(dtype))
