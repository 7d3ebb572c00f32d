"""Random operations that draw inside the kernel, and so work under `jit`.

An element's random bits are a hash of its position and of a key, which is data. Nothing is stored:
the backward pass of dropout hashes again and gets the same mask.
"""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING

from uop_ir import DType, Hazard, Op, UOp, dtypes
from uop_tensor.engine.handle import state
from uop_tensor.engine.random import next_key
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape, detached
from uop_tensor.ops.create import host_data
from uop_tensor.ops.rules import choose, equal, fold, move_axis, positions, real, real_type
from uop_tensor.ops.searching import search
from uop_tensor.ops.unary import real_number

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def new_key() -> Tensor:
    return host_data(next_key, dtypes.i32)


def new_keys(count: int) -> Tensor:
    """A key for each step of a loop, made of one draw."""
    return apply(_split_key, (new_key(),), count)


def _split_key(key: UOp, count: int) -> UOp:
    shape = (count, 2)
    step = positions(shape, 0).cast(dtypes.i32)
    return _mix(_mix(key.reshape((1, 2)).expand(shape) + step) ^ step)


def _mix(x: UOp) -> UOp:
    """A bijection on 32 bits, with the constants of MurmurHash3's finalizer."""

    def folded(x: UOp, by: int) -> UOp:
        return x ^ x.apply(Op.SHR, by).apply(Op.AND, (1 << 32 - by) - 1)

    return folded(folded(folded(x, 16) * 0x85EBCA6B, 13) * 0xC2B2AE35, 16)


def uniform(key: UOp, shape: Shape, bits: int = 24) -> UOp:
    """Multiples of 2 ** -bits in [0, 1), as f32."""
    flat = (math.prod(shape),)
    first, second = (key.shrink([k], (1,)).expand(flat) for k in (0, 1))
    place = positions(flat, 0)
    if place.dtype is dtypes.i64:
        second = second + _mix(place.apply(Op.SHR, 32).cast(dtypes.i32))
    hashed = _mix(_mix(place.cast(dtypes.i32) + first) ^ second)
    return (hashed.apply(Op.AND, (1 << bits) - 1).cast(dtypes.f32) * 2.0**-bits).reshape(shape)


def _exponential(key: UOp, shape: Shape) -> UOp:
    return -(uniform(key, shape, 23) + 2.0**-24).apply(Op.LOG)  # of neither 0 nor 1


def rand_like(x: Tensor) -> Tensor:
    """Uniform numbers in [0, 1), in the shape of `x`."""
    return apply(_rand, (new_key(),), x.shape, real_type(x.dtype))


def _rand(key: UOp, shape: Shape, dtype: DType) -> UOp:
    bits = {dtypes.f16: 11, dtypes.bf16: 8}.get(dtype, 24)  # any more could round up to 1
    return uniform(key, shape, bits).cast(dtype)


def randn_like(x: Tensor) -> Tensor:
    """Standard normal numbers, in the shape of `x`."""
    return apply(_randn, (new_key(), new_key()), x.shape, real_type(x.dtype))


def _randn(radius_key: UOp, angle_key: UOp, shape: Shape, dtype: DType) -> UOp:
    """The transform of Box and Muller."""
    radius = (_exponential(radius_key, shape) * 2).apply(Op.SQRT)
    return (radius * (uniform(angle_key, shape) * math.tau).apply(Op.COS)).cast(dtype)


def dropout(x: Tensor, p: float = 0.5, training: bool | None = None) -> Tensor:
    """While `Tensor.training`, zero each element with chance `p`, and scale up the rest."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, not {p}")
    if p == 0 or not (state.training if training is None else training):
        return x.clone()  # a later `assign` to `x` leaves the result alone
    scale = real_number(1 / (1 - p) if p < 1 else 0, x)
    return apply(_dropout, (x, new_key(), real_number(p, x), scale))


def _dropout(x: UOp, key: UOp, p: UOp, scale: UOp) -> UOp:
    dropped = uniform(key, x.shape).cast(p.dtype).lt(p.expand(x.shape))
    return choose(dropped, 0, real(x) * scale.expand(x.shape)).cast(real_type(x.dtype))


def multinomial(x: Tensor, num_samples: int = 1, replacement: bool = False) -> Tensor:
    """i64 positions along the last axis, drawn with chances in proportion to `x`."""
    n = operator.index(num_samples)
    if not x.ndim or not x.shape[-1] or n < 1 or (n > x.shape[-1] and not replacement):
        raise ValueError(f"multinomial: cannot draw {n} from {x.shape}, {replacement=}")
    if replacement and n > 1:
        return apply(_draw, (x, new_key()), n)
    return apply(_race, (x, new_key()), n).topk(n).indices


def _weights(x: UOp, positive: int) -> UOp:
    """`x`, which faults unless it holds weights, and each row that many `positive` ones."""
    x, last = detached(real(x)), len(x.shape) - 1
    proper = x.lt(math.inf).apply(Op.AND, x.lt(0) ^ True)
    x = UOp(Op.GUARD, (x, proper), Hazard("value", "multinomial: a weight is negative, inf or NaN"))
    enough = fold((equal(x, 0) ^ True).cast(dtypes.i32), Op.ADD, [last]).lt(positive) ^ True
    hazard = Hazard("value", f"multinomial: a row needs at least {positive} positive weights")
    return UOp(Op.GUARD, (x, enough), hazard)


def _race(x: UOp, key: UOp, winners: int) -> UOp:
    """Each position waits an exponential time, at its weight's rate. The sooner, the higher."""
    logits = _weights(x, winners).apply(Op.LOG)
    return logits - _exponential(key, x.shape).apply(Op.LOG).cast(logits.dtype)


def _draw(x: UOp, key: UOp, count: int) -> UOp:
    """Lay a row's weights end to end, and find the one under each of `count` uniform points."""
    x, last, shape = _weights(x, 1).cast(dtypes.f64), len(x.shape) - 1, (*x.shape[:-1], count)
    x = x.apply(Op.FDIV, fold(x, Op.MAX, [last], True).expand(x.shape))  # so no sum overflows
    ends = move_axis(UOp(Op.SCAN, (move_axis(x, last, 0),), Op.ADD), 0, last)
    total = fold(ends, Op.MAX, [last], True).expand(shape)
    digits = uniform(key, (2, *shape)).cast(dtypes.f64)  # 24 bits would miss the small weights
    points = (digits.index(0) + digits.index(1) * 2.0**-24) * total
    return search(ends, points, dtypes.f64, right=True)
