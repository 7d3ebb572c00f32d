"""Padding: with a value, or with elements of the tensor itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from uop_ir import Op, UOp, dtypes
from uop_tensor.engine.record import apply
from uop_tensor.ops.arithmetic import convert, filler
from uop_tensor.ops.rules import replaced, whole

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Pairs = tuple[tuple[int, int], ...]

_MODES = ("constant", "reflect", "replicate", "circular")


def pad(
    x: Tensor,
    pads: Sequence[tuple[int, int] | None] | Sequence[int],
    mode: str = "constant",
    value: float | None = 0,
) -> Tensor:
    """Put elements before and after each axis. A negative amount cuts.

    `pads` has a (before, after) pair for each axis. Plain numbers are read as in PyTorch, from the
    last axis backwards: (left, right, top, bottom).
    """
    amounts = _amounts(x, pads)
    if mode not in _MODES:
        raise ValueError(f"pad: mode is one of {_MODES}, not {mode!r}; pass a value by keyword")
    if mode == "constant" and x.ndim > 1 and len(pads) == 2 and isinstance(pads[0], int):
        raise ValueError(
            f"pad: NumPy puts {pads} on every axis, and PyTorch on the last; "
            f"give a pair, or None, for each axis of {x.shape}"
        )
    if mode != "constant":
        if value:
            raise ValueError(f"pad: the mode {mode!r} takes no value")
        return apply(_padded_by_itself, (x,), amounts, mode)
    if value is None or (isinstance(value, int | float) and _is_plain_zero(value)):
        return apply(padded, (x,), None, amounts)
    return apply(padded, (x, filler(x, value)), amounts)


def _is_plain_zero(value: float) -> bool:
    return value == 0 and math.copysign(1, value) > 0


def _amounts(x: Tensor, pads: Sequence[Any]) -> Pairs:
    paired = [p is None or isinstance(p, tuple | list) for p in pads]
    if all(paired) and len(pads) == x.ndim:
        return tuple((0, 0) if p is None else whole(p) for p in pads)
    if not pads or any(paired) or len(pads) % 2 or len(pads) > 2 * x.ndim:
        raise ValueError(f"pad: {x.shape} needs a (before, after) pair for each axis, not {pads}")
    last = [whole(pads[k : k + 2]) for k in range(0, len(pads), 2)]
    return ((0, 0),) * (x.ndim - len(last)) + tuple(reversed(last))


def padded(x: UOp, value: UOp | None, amounts: Pairs) -> UOp:
    added = [(max(before, 0), max(after, 0)) for before, after in amounts]
    y = x.pad(added) if any(map(any, added)) else x
    if value is not None and y is not x:
        inside = UOp.const(True, dtypes.bool, x.shape).pad(added)
        y = inside.where(y, convert(value, x.dtype).expand(y.shape))
    return _cut(y, x, amounts)


def _cut(y: UOp, x: UOp, amounts: Pairs) -> UOp:
    """`y` is `x` with the positive amounts added. This takes off the negative ones."""
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, amounts, strict=True))
    if min(shape, default=0) < 0:
        raise ValueError(f"pad: {amounts} cuts more than there is of {x.shape}")
    return y if y.shape == shape else y.shrink([max(-before, 0) for before, _ in amounts], shape)


def _padded_by_itself(x: UOp, amounts: Pairs, mode: str) -> UOp:
    y = x
    for axis, (before, after) in enumerate(amounts):
        head = [_margin(y, axis, before, mode, False)] if before > 0 else []
        tail = [_margin(y, axis, after, mode, True)] if after > 0 else []
        y = UOp(Op.CAT, (*head, y, *tail), axis) if head or tail else y
    return _cut(y, x, amounts)


def _margin(x: UOp, axis: int, width: int, mode: str, at_end: bool) -> UOp:
    """Two elements before `a b c d`: `c b` reflected, `a a` replicated, and `c d` circular."""
    n = x.shape[axis]
    taken = 1 if mode == "replicate" else width
    skipped = int(mode == "reflect")
    if skipped + taken > n:
        raise ValueError(f"pad: an axis of size {n} is too short for {width} in mode {mode!r}")
    start = n - skipped - taken if at_end != (mode == "circular") else skipped
    part = x.shrink(replaced((0,) * len(x.shape), axis, start), replaced(x.shape, axis, taken))
    part = UOp(Op.FLIP, (part,), (axis,)) if mode == "reflect" else part
    return part.expand(replaced(x.shape, axis, width))
