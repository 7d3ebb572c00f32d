"""Which of a record's inputs its results replace, and whether anyone could still read those.

    h = x * 2
    x.assign(h + 1)     x's old value is held by h, and so by the user, until h is dropped

Python counts the references to each value. One that has more than the record itself explains is
held from outside, and so is all that it is computed from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter, gt
from sys import getrefcount

from uop_ir import Op
from uop_tensor.engine.handle import Handle, Pending
from uop_tensor.engine.loans import Overwrites
from uop_tensor.engine.value import Recipe, Value, Walk

Updates = Sequence[tuple[Handle, Value]]

_LEAF, _REACHES = attrgetter("leaf"), attrgetter("reaches")


def overwrites(walk: Walk, updates: Updates, pending: Sequence[Pending]) -> Overwrites:
    """A result replaces the value that its tensor had, or the one that it is a patched copy of."""
    before = {p.new: p.old for p in pending if p.kind != "soon"}
    before |= {new: target._value for target, new in updates}
    pairs: dict[Value, int] = {}
    for k, root in enumerate(walk.roots):
        old: Value | None = root
        while old in walk.edges:
            old = before.pop(old, None) or (walk.edges[old][0] if is_patched(old) else None)
        if old is not None and old.type == root.type and old.number is None:
            pairs.setdefault(old, k)
    if not pairs:
        return ()
    return tuple([(pairs[x], place) for place, x in enumerate(walk.inputs) if x in pairs])


def is_patched(value: Value) -> bool:
    """Whether this is its first operand, but for a window."""
    if not isinstance(recipe := value.op, Recipe) or recipe.outputs[0].op is not Op.UPDATE:
        return False
    return recipe.outputs[0].src[0] is recipe.params[0]


def held(
    walk: Walk, updates: Updates, pending: Sequence[Pending], lists: Iterable[Iterable[Value]]
) -> set[Value]:
    """The values of `walk` that outlive its plan. `lists` are the engine's other references."""
    found = held_directly(walk, lists, updates, pending)
    roots = set(walk.roots)  # A root needs nothing behind it once it is data.
    # A tuple of operands belongs to its value and to the walk, unless another value shares it.
    sharing = zip(walk.edges, [*map(getrefcount, walk.edges.values())], strict=True)
    found |= {x for x, count in sharing if count > 3}
    if _any_leaf_stays([*walk.inputs, *walk.edges], updates):  # then a root keeps its history
        found |= {x for x in roots if x.tracked and x.leaf is None}
    todo = list(found)
    for value in todo:
        todo += (behind := set(walk.edges.get(value, ())) - found - roots)
        found |= behind
    return found


def held_directly(
    walk: Walk,
    lists: Iterable[Iterable[Value]] = (),
    updates: Updates = (),
    pending: Sequence[Pending] = (),
) -> set[Value]:
    """The values of `walk`, other than its roots, to which something outside it refers."""
    values = [*walk.inputs, *walk.edges]
    counts = [*map(getrefcount, values)]
    known = chain(walk.inputs, walk.edges, values, values, *walk.edges.values(), *lists)
    ours = Counter(known)  # `values` is there twice, since `map` held each as it was counted
    ours.update({id(target): target._value for target, _ in updates}.values())
    ours.update(chain.from_iterable([(p.old, p.new) for p in pending]))
    return set(compress(values, map(gt, counts, map(ours.__getitem__, values)))) - set(walk.roots)


def _any_leaf_stays(values: list[Value], updates: Updates) -> bool:
    """Whether these rest on a parameter that the step does not replace."""
    leaves = {*map(_LEAF, values), *chain.from_iterable(map(_REACHES, values))}
    leaves -= {None, *[target._value.leaf for target, _ in updates]}
    return not all([leaf.retired for leaf in leaves])
