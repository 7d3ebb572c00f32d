"""Reading and writing at positions that are data. A position may be counted from the end."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from uop_ir import dtypes
from uop_onnx.table import op
from uop_onnx.values import Value, along, axis_of, on_axis, tensor, widened
from uop_tensor import Tensor

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]]
_COMBINE = {"mul": Tensor.mul, "max": Tensor.maximum, "min": Tensor.minimum}


@op("Gather", fold=lambda x, indices, axis: x.take(indices, axis))
def gather(x: Tensor, indices: Value, *, axis: int) -> Any:
    is_one = isinstance(indices, np.ndarray) and not indices.ndim
    return along(x, axis, int(indices) if is_one else tensor(indices))


def _from_start(indices: Tensor, n: int) -> Tensor:
    return indices.lt(0).where(indices + n, indices)


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    rank = indices.ndim - 1
    batches = [on_axis(Tensor.arange(x.shape[k]), k, rank) for k in range(batch_dims)]
    return x[(*batches, *indices.unbind(-1))]


def places_in(shape: Sequence[int]) -> Tensor:
    """Each element's row-major position."""
    return Tensor.arange(math.prod(shape), dtype=dtypes.i64).reshape(shape)


@op("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: Reduction = "none"
) -> Tensor:
    places = gather_elements(places_in(x.shape), indices, axis=axis)
    return _scattered(x, x.ndim, places, updates, reduction)


@op("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    count = indices.shape[-1]
    places = gather_nd(places_in(x.shape[:count]), indices).expand(indices.shape[:-1])
    return _scattered(x, count, places, updates, reduction)


def _scattered(x: Tensor, count: int, places: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`x`, with `updates` at row-major `places` among its first `count` axes."""
    if updates.shape != places.shape + x.shape[count:]:
        raise ValueError(f"the updates must be {places.shape + x.shape[count:]}: {updates.shape}")
    width, places = math.prod(x.shape[count:]), places.reshape(places.numel())
    rows = x.reshape(math.prod(x.shape[:count]), width).clone()
    updates = updates.reshape(len(places), width)
    if reduction == "add":
        return rows.index_add(0, places, updates).reshape(x.shape)
    if reduction == "mean":  # of the updates and the old element
        wide = widened(rows) if x.dtype.is_float else rows.long()
        totals = wide.index_add(0, places, updates.cast(wide.dtype))
        counts = (
            wide[:, :1]
            .ones_like()
            .index_add(0, places, places[:, None].ones_like(dtype=wide.dtype))
        )
        means = totals / counts if x.dtype.is_float else totals // counts
        return means.cast(x.dtype).reshape(x.shape)
    if reduction != "none":
        places, updates = _running(places, updates, _COMBINE[reduction])
        updates = _COMBINE[reduction](rows[places], updates)
    rows[places] = updates
    return rows.reshape(x.shape)


def _running(
    places: Tensor, updates: Tensor, combine: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """The updates in order of place, each combined with the earlier ones for its place. So the
    last write to a place has them all. The distance that is covered doubles in each round."""
    places, order = places.sort()
    updates = updates[order]
    for distance in (2**k for k in range(max(len(places) - 1, 0).bit_length())):
        later, same = updates[distance:], places[distance:].eq(places[:-distance])[:, None]
        merged = same.where(combine(updates[:-distance], later), later)
        updates = Tensor.cat([updates[:distance], merged]).contiguous()
    return places, updates


@op("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    mode: Literal["linear", "circular"],
) -> Tensor:
    indices = on_axis(Tensor.arange(update.shape[axis]), axis, cache.ndim)
    indices = indices if starts is None else indices + on_axis(starts, 0, cache.ndim)
    indices = indices % cache.shape[axis] if mode == "circular" else indices
    return cache.scatter(axis, indices.expand(update.shape), update)


@op("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, axis: int) -> Tensor:
    k, count = axis_of(axis, indices.ndim + 1), int(depth)
    classes = on_axis(Tensor.arange(count), k, indices.ndim + 1)
    return _from_start(indices.long(), count).unsqueeze(k).eq(classes).where(values[1], values[0])


@op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int, time_axis: int) -> Tensor:
    times = on_axis(Tensor.arange(x.shape[time_axis]), time_axis, x.ndim)
    ends = on_axis(lengths, batch_axis, x.ndim)
    return x.gather(time_axis, times.lt(ends).where(ends - 1 - times, times).expand(x.shape))
