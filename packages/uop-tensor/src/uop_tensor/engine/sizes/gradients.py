"""The gradient at new sizes, without differentiating again.

A gradient rule copies most sizes and never looks at them. So once a form has been differentiated
twice, each changing number of the gradient is known to be a copy of one in the forward pass. That
gives the form and the numbers of the next gradient, which is all that finding its plan takes. Its
nodes are built only if somebody asks for them.

The rules of the other ops compute with sizes: that of a slice subtracts them. What those can see is
part of the key, so it never changes between the gradients that are compared.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from uop_ir import ELEMENTWISE_OPS, Op, UOp, toposort
from uop_tensor.engine.cache import Cache
from uop_tensor.engine.sizes.form import Form, Split, split, split_record
from uop_tensor.engine.sizes.pattern import Pattern
from uop_tensor.engine.value import Recipe, Type, Value, Walk

Differentiate = Callable[[Walk, Sequence[Value]], Recipe]

_ONLY_COPY_SIZES = ELEMENTWISE_OPS | {
    *(Op.CONST, Op.PARAM, Op.IOTA, Op.DETACH, Op.STAGE, Op.GUARD, Op.RESHAPE, Op.PERMUTE),
    *(Op.EXPAND, Op.PAD, Op.FLIP, Op.STACK, Op.WINDOW, Op.FOLD, Op.GATHER, Op.SCATTER_ADD),
}

_known: Cache[tuple[Pattern, Form, list[bool]]] = Cache(256)
_sizes_seen: Cache[tuple[Hashable, ...]] = Cache(16384)


class _Unbuilt(Recipe):
    """A recipe whose `params` and `outputs` are made on first use."""

    __slots__ = ("build",)

    def __init__(
        self,
        parts: Split,
        types: list[Type],
        differentiable: list[bool],
        build: Callable[[], Recipe],
    ) -> None:
        super().__init__((), ())
        del self.params, self.outputs
        self.split, self.types, self.differentiable, self.build = (
            parts,
            types,
            differentiable,
            build,
        )

    def __getattr__(self, name: str) -> Any:
        if name not in ("params", "outputs"):
            raise AttributeError(name)
        built = self.build()
        self.params, self.outputs = built.params, built.outputs
        return getattr(built, name)


def gradient_recipe(
    walk: Walk,
    operands: Sequence[Value],
    types: list[Type],
    context: Hashable,
    differentiate: Differentiate,
) -> Recipe:
    """`differentiate(walk, operands)`, whose results have these `types`."""
    form, numbers = split_record(walk, operands)
    seen = [_seen_by_rules(x.op) for x in walk.edges if isinstance(x.op, Recipe)]
    offsets = [x.number for x in walk.numbers if x.type[0].is_int and x not in operands]
    key = form, context, tuple(seen), tuple(offsets)
    known = _known.get(key)
    if known and (whole := known[0].completed(numbers)) is not None:
        blank = walk.without_data(operands)
        parts = Split(known[1], whole[len(numbers) :])
        return _Unbuilt(parts, types, known[2], lambda: differentiate(*blank))
    recipe = differentiate(walk, operands)
    parts = split(recipe)
    both = np.concatenate([numbers, parts.numbers])
    pattern = known[0].widened(both) if known and known[1] is parts.form else Pattern(both)
    _known.put(key, (pattern, parts.form, recipe.differentiable))
    return recipe


def _seen_by_rules(recipe: Recipe) -> tuple[Hashable, ...]:
    if (seen := _sizes_seen.get(recipe)) is None:
        seen = _sizes_seen.put(recipe, _seen_under(recipe.outputs))
    return seen


def _seen_under(roots: Sequence[UOp]) -> tuple[Hashable, ...]:
    return tuple([_seen_by_rule(u) for u in toposort(roots) if u.op not in _ONLY_COPY_SIZES])


def _seen_by_rule(node: UOp) -> Hashable:
    if node.op in (Op.REPEAT, Op.LAST, Op.HISTORY):
        return _seen_under(node.arg.nexts if node.op is Op.REPEAT else [node.arg])
    if not node.dtype.is_float or (node.op is Op.REDUCE and node.arg.op is not Op.MUL):
        return None
    if node.op is not Op.SHRINK:
        return node
    axes = zip(node.src[0].shape, node.shape, node.src[1:], strict=True)
    return tuple([None if whole == part else (whole, part, start) for whole, part, start in axes])
