"""The value that `x[index] = y` gives `x`.

Indexing a tensor of positions shows where each element of `y` goes, so whatever can be read can be
written. A plain window needs no positions, and neither does a mask with a single value. A few
places along one axis, as in `cache[:, position] = y`, are a window each.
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
from uop_tensor.ops.indexing import Selection, is_mask, position_on_axis, selection, tidied
from uop_tensor.ops.lookups import overwritten
from uop_tensor.ops.movement import offset_operands
from uop_tensor.ops.rules import replaced
from uop_tensor.ops.views import Move

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

# Each window is code of its own, so more positions than this are written by one scatter.
FEW_POSITIONS = 8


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
    tensors = [item for item in items if isinstance(item, Handle)]
    if not moves and len(tensors) <= 1 and all(map(_is_few_positions, tensors)):
        chosen = selection(x.shape, items)
        if all(step == 1 for step in chosen.steps):
            if tensors:
                return _at_positions(x, chosen, _axis_indexed(x, items), patch)
            patch = _spread(patch, chosen.shape).reshape(chosen.spans)
            offsets = offset_operands(chosen.starts)
            return apply(_update, (x, patch, *offsets), tuple(chosen.starts)) if offsets else patch
    places = arange(x.numel(), dtype=dtypes.i64).reshape(x.shape)
    places = _through(moves, places)[items]
    distinct = all(not isinstance(item, Handle) or is_mask(item) for item in items)
    return apply(_scatter, (x, places, _spread(patch, places.shape)), distinct)


def _is_few_positions(index: Any) -> bool:
    return not is_mask(index) and index.ndim <= 1 and 0 < index.numel() <= FEW_POSITIONS


def _axis_indexed(x: Tensor, items: tuple[Any, ...]) -> int:
    """The axis of `x` that the one tensor among `items` is for."""
    taking = [item for item in items if item is not None]
    at = next(k for k, item in enumerate(taking) if isinstance(item, Handle))
    return at + x.ndim - len(taking) if any(item is ... for item in taking[:at]) else at


def _at_positions(x: Tensor, chosen: Selection, axis: int, patch: Tensor) -> Tensor:
    """One window for each position, in order, so that the last of equal positions stands."""
    ((place, index),) = chosen.lookups.items()
    patch = _spread(patch, replaced(chosen.shape, place, *index.shape))
    patch = patch.reshape(replaced(chosen.spans, axis, index.numel()))
    positions = apply(position_on_axis, (index,), x.shape[axis]).flatten()
    offsets = offset_operands(chosen.starts)
    for k in range(index.numel()):
        operands = (x, patch.narrow(axis, k, 1), *offsets, positions[k])
        x = apply(_update, operands, (*chosen.starts, axis))
    return x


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
