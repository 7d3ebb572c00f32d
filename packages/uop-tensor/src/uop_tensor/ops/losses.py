"""Losses. Each takes a `reduction` of "mean", "sum" or "none"."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from uop_ir import Hazard, Op, UOp
from uop_tensor.engine.record import apply
from uop_tensor.ops.indexing import narrowed, within
from uop_tensor.ops.lookups import is_label
from uop_tensor.ops.reductions import log_softmaxed
from uop_tensor.ops.rules import (
    broadcast_shape,
    choose,
    equal,
    fold,
    promote,
    real,
    real_type,
    stretch,
    working_type,
)
from uop_tensor.ops.unary import log_sigmoid, real_number

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def _total(x: UOp) -> UOp:
    return fold(x, Op.ADD, range(len(x.shape)))


def _reduced(losses: UOp, reduction: str, count: UOp | None = None) -> UOp:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        return _total(losses).apply(Op.FDIV, count or losses.size)
    return _total(losses) if reduction == "sum" else losses


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(logits)[label], with classes on the last axis.

    `labels` are integers in the shape of the other axes, or probabilities in that of `logits`.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing {label_smoothing} is outside [0, 1]")
    extra = [] if weight is None else [weight]
    extra += [real_number(label_smoothing, logits)] if label_smoothing else []
    settings = (weight is not None, int(ignore_index), reduction, "cross_entropy")
    return apply(_class_loss, (logits, labels, *extra), *settings)


def nll_loss(
    log_probs: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """-log_probs[label], with classes on the last axis."""
    operands = (log_probs, labels) if weight is None else (log_probs, labels, weight)
    return apply(_class_loss, operands, weight is not None, ignore_index, reduction, "nll_loss")


def _class_loss(x: UOp, labels: UOp, *rest: Any) -> UOp:
    *extra, weighted, ignored, reduction, name = rest
    soft = labels.dtype.is_float and labels.shape == x.shape and name == "cross_entropy"
    if not x.shape or not (soft or labels.shape == x.shape[:-1]):
        raise ValueError(
            f"{name}: scores {x.shape}, with classes last, need labels of shape {x.shape[:-1]}, "
            f"not {labels.shape}"
        )
    last, n = (len(x.shape) - 1,), x.shape[-1]
    costs = -(log_softmaxed(real(x), last) if name == "cross_entropy" else real(x))
    weights = None
    if weighted:
        if extra[0].shape != (n,):
            raise ValueError(f"{name}: weight must have shape {(n,)}, not {extra[0].shape}")
        weights = stretch(extra.pop(0).cast(costs.dtype), x.shape)
        costs = costs * weights
    if soft:
        losses, counted, count = fold(costs * labels.cast(costs.dtype), Op.ADD, last), None, None
    else:
        labels = within(labels, 0, n, f"{name}: a label is outside [0, {n})", ignored)
        labels = narrowed(labels, max(n, abs(ignored)))
        # A choice, not a product with one-hot rows: 0 * inf would be NaN.
        hit, counted = is_label(labels, n), equal(labels, ignored) ^ True
        losses = fold(hit.where(costs, 0), Op.ADD, last)
        shares = fold(hit.where(weights, 0), Op.ADD, last) if weights else losses.like(1)
        count = _total(counted.where(shares, 0))
    for smoothing in extra:
        share = smoothing.expand(losses.shape)
        losses = losses * (-share + 1) + fold(costs, Op.ADD, last) * share.apply(Op.FDIV, n)
    losses = counted.where(losses, 0) if counted else losses
    return _reduced(losses, reduction, count).cast(real_type(x.dtype))


def _pointwise(x: UOp, target: UOp, *rest: Any) -> UOp:
    *extra, rule, reduction = rest
    name = rule.__name__.lstrip("_")
    if x.shape != target.shape:
        raise ValueError(f"{name}: the input has shape {x.shape}, but the target {target.shape}")
    if broadcast_shape(name, x.shape, *(t.shape for t in extra)) != x.shape:
        raise ValueError(f"{name}: the weights do not fit an input of shape {x.shape}")
    dtype = real_type(promote(x.dtype, target.dtype))
    losses = rule(*(stretch(t.cast(working_type(dtype)), x.shape) for t in (x, target, *extra)))
    return _reduced(losses, reduction).cast(dtype)


def _loss(rule: Callable[..., UOp], reduction: str, x: Tensor, *others: Tensor | None) -> Tensor:
    operands = [real_number(1, x) if t is None else t for t in others[1:]]
    target: Any = others[0]
    return apply(_pointwise, (x, target, *operands), rule, reduction)


def mse_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """(x - target) ** 2. The shapes must be equal."""
    return _loss(_mse_loss, reduction, x, target)


def _mse_loss(x: UOp, target: UOp) -> UOp:
    return (x - target) * (x - target)


def l1_loss(x: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """|x - target|. The shapes must be equal."""
    return _loss(_l1_loss, reduction, x, target)


def _l1_loss(x: UOp, target: UOp) -> UOp:
    return (x - target).apply(Op.ABS)


def smooth_l1_loss(
    x: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """|x - target| - beta / 2, but a parabola where the two are within `beta` of each other."""
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta cannot be {beta}")
    return _loss(_smooth_l1_loss, reduction, x, target, real_number(beta, x))


def _smooth_l1_loss(x: UOp, target: UOp, beta: UOp) -> UOp:
    gap = _l1_loss(x, target)
    near = gap.lt(beta)
    return near.where((gap * gap * 0.5).apply(Op.FDIV, near.where(beta, 1)), gap - beta * 0.5)


def huber_loss(
    x: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """(x - target) ** 2 / 2 where the two are within `delta`, and a straight line beyond."""
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    return _loss(_huber_loss, reduction, x, target, real_number(delta, x), weight)


def _huber_loss(x: UOp, target: UOp, delta: UOp, weight: UOp) -> UOp:
    gap = _l1_loss(x, target)
    return gap.lt(delta).where(_mse_loss(x, target) * 0.5, delta * (gap - delta * 0.5)) * weight


def kl_div(
    x: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """target * (log(target) - x), where `x` holds logarithms of probabilities.

    The divergence proper is the reduction "batchmean": the sum, over the size of the first axis.
    """
    if reduction == "batchmean":
        total = kl_div(x, target, reduction="sum", log_target=log_target)
        return total / x.shape[0] if x.ndim else total
    return _loss(_kl_div_of_logarithms if log_target else _kl_div, reduction, x, target)


def _kl_div(x: UOp, target: UOp) -> UOp:
    return target * (choose(equal(target, 0), 1, target).apply(Op.LOG) - x)  # 0 * log(0) is 0


def _kl_div_of_logarithms(x: UOp, target: UOp) -> UOp:
    return target.apply(Op.EXP) * (target - x)


def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """-(target * log(p) + (1 - target) * log(1 - p)), each logarithm kept above -100."""
    return _loss(_binary_cross_entropy, reduction, p, target, weight)


def _binary_cross_entropy(p: UOp, target: UOp, weight: UOp) -> UOp:
    def probability(x: UOp) -> UOp:
        hazard = Hazard("value", "binary_cross_entropy: an input or target is outside [0, 1]")
        return UOp(Op.GUARD, (x, equal(x.maximum(0).apply(Op.MIN, 1), x)), hazard)

    def floored(chance: UOp, op: Op, x: UOp) -> UOp:
        # The floor has PyTorch's slope of 1e12, so that a sure and wrong answer is still pushed.
        tiny = chance.lt(math.exp(-100))
        floor = (chance - UOp(Op.DETACH, (chance,))) * 1e12 - 100
        return tiny.where(floor, choose(tiny, 1, x).apply(op))

    p, target = probability(p), probability(target)
    yes, no = floored(p, Op.LOG, p), floored(-p + 1, Op.LOG1P, -p)
    return -(target * yes + (-target + 1) * no) * weight


def binary_cross_entropy_with_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    pos_weight: Tensor | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(x), without underflow."""
    return _loss(_binary_cross_entropy_with_logits, reduction, x, target, weight, pos_weight)


def _binary_cross_entropy_with_logits(x: UOp, target: UOp, weight: UOp, positive: UOp) -> UOp:
    return -(target * positive * log_sigmoid(x) + (-target + 1) * log_sigmoid(-x)) * weight
