"""How an access moves through its block."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from uop_ir import Linear, Op, UOp, dtypes, toposort

_ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MAX: max,
    Op.MIN: min,
    Op.DIV: lambda a, b: a // (b or 1),
    Op.MOD: lambda a, b: a % (b or 1),
}
SCATTERED = 1 << 40  # the stride of an access whose offset is read from memory


@lru_cache(maxsize=4096)
def strides(view: UOp) -> Mapping[UOp, int]:
    """How far an access moves for one step along each range that it depends on.

    This guides choices, and need not be exact: a clamped index is measured in its middle.
    """
    found: dict[UOp, int] = {}
    for term, coefficient in Linear.of(view.src[1]).terms.items():
        nodes = toposort([term], lambda u: () if u.op is Op.RANGE else u.src)
        loaded = any(u.op is Op.LOAD for u in nodes)
        for axis in (u for u in nodes if u.op is Op.RANGE):
            step = SCATTERED if loaded else _sample(nodes, axis) - _sample(nodes, None) or SCATTERED
            found[axis] = found.get(axis, 0) + step * coefficient
    return found


def _sample(nodes: list[UOp], advanced: UOp | None) -> int:
    values: dict[UOp, int] = {}
    for u in nodes:
        if u.op in _ARITHMETIC and u.dtype is dtypes.i64:
            values[u] = _ARITHMETIC[u.op](values[u.src[0]], values[u.src[1]])
        else:
            values[u] = sum(u.bounds) // 2 + (u is advanced)
    return values[nodes[-1]]


def in_memory_order(axes: Iterable[UOp], views: list[UOp]) -> list[UOp]:
    """Axes ordered so that the largest of the views is walked from start to end."""
    steps = strides(max(views, key=lambda view: view.memory.size)) if views else {}
    return sorted(axes, key=lambda axis: -abs(steps.get(axis, 0)))
