"""Ops along axes: sums and extremes, running totals, softmax and ranking."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from uop_onnx.table import op
from uop_onnx.values import Array, Ints, axis_of, ints, on_axis, tensor
from uop_tensor import Tensor

Axes = tuple[int, ...]
Rule = Callable[[Tensor, Axes], Tensor]  # it keeps the axes that it reduces


def _reduction(name: str, rule: Rule, fold: Any = None) -> None:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        chosen = _axes(x.ndim, axes, noop_with_empty_axes)
        y = rule(x, chosen) if chosen else rule(x[..., None], (-1,))[..., 0]
        kept = [n for k, n in enumerate(y.shape) if keepdims or k not in chosen]
        return y.cast(x.dtype).reshape(kept)

    def folded(x: Array, axes: Any = None, **attributes: int) -> Any:
        axes = None if axes is None else ints(axes)
        if x.dtype.kind != "i" or not x.size:  # NumPy would add floats in an order of its own
            return reduce(tensor(x), axes, **attributes)
        chosen = _axes(x.ndim, axes, attributes.get("noop_with_empty_axes", 0))
        return fold(x, chosen, keepdims=bool(attributes["keepdims"])).astype(x.dtype)

    op(name, fold=folded if fold else None, widens=True)(reduce)


def _axes(rank: int, axes: Ints | None, none_is_none: int) -> Axes:
    return tuple(axis_of(k, rank) for k in axes or range(0 if none_is_none else rank))


def _extreme(greatest: bool) -> Rule:
    """The extreme of no elements is the far end of the dtype."""

    def rule(x: Tensor, axes: Axes) -> Tensor:
        if all(x.shape[k] for k in axes):
            return x.amax(axes, True) if greatest else x.amin(axes, True)
        low, high = (-math.inf, math.inf) if x.dtype.is_float else x.dtype.limits
        return Tensor.full(x.sum(axes, True).shape, low if greatest else high, x.dtype)

    return rule


def _precise(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.double()


_reduction("ReduceSum", lambda x, axes: x.sum(axes, True), np.sum)
_reduction("ReduceProd", lambda x, axes: x.prod(axes, True), np.prod)
_reduction("ReduceMax", _extreme(True), np.max)
_reduction("ReduceMin", _extreme(False), np.min)
_reduction("ReduceMean", lambda x, axes: _precise(x).mean(axes, True))
_reduction("ReduceSumSquare", lambda x, axes: x.square().sum(axes, True))
_reduction("ReduceL1", lambda x, axes: x.abs().sum(axes, True))
_reduction("ReduceL2", lambda x, axes: _precise(x).norm(2, axes, True))
_reduction("ReduceLogSum", lambda x, axes: _precise(x).sum(axes, True).log())
_reduction("ReduceLogSumExp", lambda x, axes: _precise(x).logsumexp(axes, True))


def _position(name: str, find: Callable[[Tensor, int, bool], Tensor]) -> None:
    @op(name)
    def position(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims)).long()
        return find(x, axis, bool(keepdims)).long()


_position("ArgMax", Tensor.argmax)
_position("ArgMin", Tensor.argmin)


def _running(name: str, total: Callable[[Tensor, int], Tensor], start: int) -> None:
    @op(name)
    def running(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        k = axis_of(axis, x.ndim)
        y = x.flip(k) if reverse else x
        if exclusive:
            y = y.pad([(1, -1) if j == k else None for j in range(x.ndim)], value=start)
        y = total(y, k).cast(x.dtype)
        return y.flip(k) if reverse else y


_running("CumSum", Tensor.cumsum, 0)
_running("CumProd", Tensor.cumprod, 1)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = on_axis(Tensor.arange(x.shape[axis]), axis, x.ndim)
    return x.argmax(axis, True).eq(places).cast(x.dtype)


def _normalising(name: str, rule: Callable[[Tensor, int], Tensor]) -> None:
    @op(name, since=13)
    def on_one_axis(x: Tensor, *, axis: int) -> Tensor:
        return rule(x, axis)

    @op(name)
    def on_all_from(x: Tensor, *, axis: int) -> Tensor:
        return rule(x.flatten(axis_of(axis, x.ndim)), -1).reshape(x.shape)


_normalising("Softmax", Tensor.softmax)
_normalising("LogSoftmax", Tensor.log_softmax)
_normalising("Hardmax", _hardmax)


@op("TopK")
def top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    """Without `sorted` any order will do, and so the sorted one does."""
    return tuple(x.topk(k, axis, bool(largest)))


@op("Det", widens=True)
def det(x: Tensor) -> Tensor:
    """Gaussian elimination. The row with the largest first element is the pivot, and is removed."""
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError(f"{x.shape} does not end in a square")
    a, result = x, Tensor.ones(x.shape[:-2], dtype=x.dtype)
    for n in range(x.shape[-1], 0, -1):
        k = a[..., :1].abs().argmax(-2, True)
        row = a.gather(-2, k.expand(*a.shape[:-2], 1, n))
        rest = Tensor.arange(n - 1)[:, None].lt(k).where(a[..., :-1, :], a[..., 1:, :])
        pivot = row[..., :1]
        result = result * (k % 2).eq(0).where(pivot, -pivot)[..., 0, 0]
        a = (
            rest[..., 1:] - rest[..., :1] / pivot.eq(0).where(1, pivot) * row[..., 1:]
        ).contiguous()
    return result
