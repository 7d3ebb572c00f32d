"""The value that `x[index] = y` gives `x`.

Indexing a tensor of positions shows where each element of `y` goes, so whatever can be read can be
written. A plain window needs no positions, and neither does a mask with a single value.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.handle import Handle, wrap
from uop_tensor.engine.record import apply
from uop_tensor.engine.value import Shape
from uop_tensor.ops.arithmetic import filler
from uop_tensor.ops.create import arange, value_from
from uop_tensor.ops.indexing import is_mask, selection, tidied
from uop_tensor.ops.lookups import overwritten
from uop_tensor.ops.movement import offset_operands
from uop_tensor.ops.views import Move

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def patched(x: Tensor, moves: Sequence[Move], index: Any, value: Any) -> Tensor:
    """`x` with `value` at `index` of the view that `moves` make of it."""
    if isinstance(value, Handle | int | float):
        patch = filler(x, value)
        patch = patch if patch.dtype is x.dtype else patch.cast(x.dtype)
    else:
        patch = wrap(value_from(value, x.dtype))
    if index is ... and not moves:
        return _spread(patch, x.shape)
    items = tidied(index)
    if patch.numel() == 1 and any(map(is_mask, items)):
        seen = _through(moves, x)
        if (mask := _lone_mask(seen, items)) is not None:  # no data is read, so `jit` can do it
            return patched(x, moves, ..., seen.masked_fill(mask, patch.reshape(())))
    if not moves and all(not isinstance(item, Handle) for item in items):
        starts, spans, steps, shape, _ = selection(x.shape, items)
        if all(step == 1 for step in steps):
            patch = _spread(patch, shape).reshape(spans)
            offsets = offset_operands(starts)
            return apply(_update, (x, patch, *offsets), tuple(starts)) if starts else patch
    places = arange(x.numel(), dtype=dtypes.i64).reshape(x.shape)
    places = _through(moves, places)[items]
    distinct = all(not isinstance(item, Handle) or is_mask(item) for item in items)
    return apply(_scatter, (x, places, _spread(patch, places.shape)), distinct)


def _through(moves: Sequence[Move], x: Tensor) -> Tensor:
    return functools.reduce(lambda t, move: move(t), moves, x)


def _lone_mask(x: Tensor, items: tuple[Any, ...]) -> Tensor | None:
    """If the index has no tensor but its mask, a mask for the whole of `x`."""
    tensors = [k for k, item in enumerate(items) if isinstance(item, Handle)]
    if len(tensors) != 1:
        return None
    mask = items[at := tensors[0]]
    # Write the mask itself into a tensor of flags, with whole slices in its place.
    around = (*items[:at], *[slice(None)] * mask.ndim, *items[at + 1 :])
    shape = selection(x.shape, around).shape
    if any(item is ... for item in items[:at]):  # `last` axes of the selection follow the mask's
        last = sum(not isinstance(item, int) for item in items[at + 1 :])
    else:
        last = len(shape) - mask.ndim - sum(not isinstance(item, int) for item in items[:at])
    if shape[len(shape) - last - mask.ndim : len(shape) - last] != mask.shape:
        raise IndexError(f"a mask of shape {mask.shape} does not fit {x.shape} where it stands")
    nowhere = arange(1).eq(1).reshape(()).expand(x.shape)
    return patched(nowhere, (), around, mask.reshape(mask.shape + (1,) * last))


def _spread(patch: Tensor, shape: Shape) -> Tensor:
    """`patch` broadcast to `shape`. As in PyTorch, it may have extra axes of size 1 in front."""
    if patch.shape == shape:
        return patch
    extra = max(patch.ndim - len(shape), 0)
    sizes = zip(reversed(patch.shape), (*reversed(shape), *[1] * extra), strict=False)
    if any(n not in (1, wanted) for n, wanted in sizes):
        raise ValueError(f"a value of shape {patch.shape} does not fit the indexed part, {shape}")
    return patch.reshape(patch.shape[extra:]).expand(shape)


def _update(x: UOp, patch: UOp, *rest: Any) -> UOp:
    *offsets, axes = rest
    starts, zero = dict(zip(axes, offsets, strict=True)), UOp.const(0, dtypes.i32)
    return UOp(Op.UPDATE, (x, patch, *(starts.get(k, zero) for k in range(len(x.shape)))))


def _scatter(x: UOp, places: UOp, values: UOp, distinct: bool) -> UOp:
    return overwritten(x, places.reshape((places.size,)), values.reshape((places.size,)), distinct)
