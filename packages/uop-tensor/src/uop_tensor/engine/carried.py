"""Seeing what a loop hands from one turn to the next, so that it is stored as it is computed.

    while True:
        cache = Tensor.cat([cache, key_of(token)])      nobody reads `cache`
        token = attend(cache).argmax().item()

Left lazy, the cache would make each turn compute the earlier ones again, in a new and longer plan.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence

from uop_tensor.engine.handle import state
from uop_tensor.engine.holders import held_directly
from uop_tensor.engine.sizes.form import split
from uop_tensor.engine.value import Recipe, Value, Walk

_last_carries: weakref.WeakKeyDictionary[Value, list[weakref.ref[Value]]]
_last_carries = weakref.WeakKeyDictionary()


def note_carries(loop: Value, carries: Sequence[Value]) -> None:
    """A plan that runs this `scan` for its rows has the last carries too, and may store them."""
    _last_carries[loop] = list(map(weakref.ref, carries))


def carried(roots: list[Value]) -> list[Value]:
    """The values on the way to `roots` that somebody holds, and that succeed an earlier turn's.

    That one was made by the same operation. It has stayed lazy through a plan, or was carried too.
    """
    if not any(x.turns for x in roots):
        return []
    walk = Walk(roots)
    held = held_directly(walk)
    if held.isdisjoint(walk.edges):
        return []
    first = {_kind(x): 0 for x in walk.inputs if x.turns}  # the earliest turn of each kind
    for x in walk.edges:
        if x.made_at < state.last_run:
            kind = _kind(x)
            first[kind] = min(x.turns, first.get(kind, x.turns))
    first.pop(None, None)
    kept = [x for x in walk.edges if x in held]
    beside = [ref() for x in kept for ref in _last_carries.get(x, ())]
    found = [x for x in kept if x.turns > first.get(_kind(x), x.turns)]
    return found + [x for x in beside if x and x.block is None and x not in walk.edges]


def _kind(value: Value) -> Hashable:
    """What made a value, whatever its sizes. None if it stands for several results."""
    if not isinstance(value.op, Recipe):
        return value.op, value.type[0], len(value.type[1])
    return split(value.op).form if len(value.op.types) == 1 else None
