"""Products and normalisations."""

import math
from typing import Literal

from uop_ir import DType, dtypes
from uop_onnx.table import op
from uop_onnx.values import axis_of, on_axis, widened
from uop_tensor import Tensor

op("MatMul")(Tensor.matmul)


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,  # noqa: N803
    transB: int,  # noqa: N803
    broadcast: int = 1,
) -> Tensor:
    """Before opset 7, `broadcast` had to be set for a `c` that is smaller than the result."""
    product = widened(a.T if transA else a) @ widened(b.T if transB else b)
    return scaled_sum(product, c, alpha, beta).cast(a.dtype)


def scaled_sum(product: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    y = product if alpha == 1 else product * alpha
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else widened(c) * beta).expand(y.shape)


@op("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return Tensor.einsum(equation, *xs)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return on_axis(vector, 1, x.ndim) if x.ndim > 1 else vector


def _stashed(x: Tensor, stash_type: DType) -> Tensor:
    """The type that a norm is computed in. More precision than is asked for does no harm."""
    return x.double() if stash_type is dtypes.f64 else widened(x)


@op("BatchNormalization", since=6, frozen=(3, 4), most_outputs=1)
@op("BatchNormalization", since=14, frozen=(3, 4))
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: Literal[1] = 1,
    is_test: int = 1,
) -> tuple[Tensor, ...]:
    """Before opset 14, a node with one output is in test mode, as `is_test` once said too."""
    spread, centre, running = widened(var), widened(mean), []
    if training_mode:
        spread, centre = widened(x).var_mean([k for k in range(x.ndim) if k != 1])
        for old, new in ((mean, centre), (var, spread)):
            running.append((old * momentum + new * (1 - momentum)).cast(old.dtype))
    factor = _per_channel(widened(scale) * (spread + epsilon).rsqrt(), x)
    y = (widened(x) - _per_channel(centre, x)) * factor + _per_channel(bias, x)
    return y.cast(x.dtype), *running


@op("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: DType,
    outputs: int,
) -> tuple[Tensor, ...]:
    k, wide = axis_of(axis, x.ndim), _stashed(x, stash_type)
    y = wide.flatten(k).layer_norm(eps=epsilon).reshape(x.shape) * scale.expand(x.shape)
    y = (y if bias is None else y + bias.expand(x.shape)).cast(x.dtype)
    if outputs == 1:
        return (y,)
    var, mean = wide.var_mean(tuple(range(k, x.ndim)), keepdim=True)
    return y, mean.cast(stash_type), (var + epsilon).rsqrt().cast(stash_type)


@op("RMSNormalization")
def rms_norm(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: DType) -> Tensor:
    y = _stashed(x, stash_type).flatten(axis_of(axis, x.ndim)).rms_norm(eps=epsilon)
    return (y.reshape(x.shape) * scale.expand(x.shape)).cast(scale.dtype)


@op("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float,
    stash_type: DType = dtypes.f32,
) -> Tensor:
    """There is a scale and a bias for each channel, or before opset 21 for each group."""
    batch, channels, *places = x.shape
    if channels % num_groups:
        raise ValueError(f"{channels} channels do not make {num_groups} equal groups")
    size = channels // num_groups * math.prod(places)
    y = _stashed(x, stash_type).reshape(batch, num_groups, size).layer_norm(eps=epsilon)
    y = y.reshape(x.shape if len(scale) == channels else y.shape)
    return (y * _per_channel(scale, y) + _per_channel(bias, y)).reshape(x.shape).cast(x.dtype)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return group_norm(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@op("LpNormalization", widens=True)
def lp_norm(x: Tensor, *, axis: int, p: Literal[1, 2]) -> Tensor:
    length = x.norm(p, axis, True)
    return x / length.eq(0).where(1, length)


@op("LRN", widens=True)
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    squares = x.square().movedim(1, -1)
    squares = squares.pad([*[None] * (x.ndim - 1), ((size - 1) // 2, size // 2)])
    power = squares.avg_pool1d(size, stride=1).movedim(-1, 1)
    return x / (bias + alpha * power) ** beta
