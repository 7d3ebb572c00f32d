"""Do once what a step would do on every call with weights that it leaves alone.

    (conv(x) - mean) * ((var + eps).rsqrt() * gain)   ->   (conv(x) - mean) * scale
    few_rows @ w                                      ->   few_rows @ from_panels(panels)

`scale` and `panels` come from a plan of their own, which runs again whenever a weight has changed.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from uop_ir import ELEMENTWISE_OPS, Op, dtypes, toposort
from uop_tensor.engine.cache import spelling
from uop_tensor.engine.jit.panels import from_panels, in_panels, worth_packing
from uop_tensor.engine.memory import Block
from uop_tensor.engine.run import array_of, find_step
from uop_tensor.engine.value import Recipe, Value, Walk

if TYPE_CHECKING:
    from uop_ir import Settings

# What is prepared is kept beside the weights, so one step may have no more than this.
MOST_BYTES = 64 << 20

_VIEWS = frozenset((Op.CONST, Op.PARAM, Op.DETACH, Op.RESHAPE, Op.PERMUTE, Op.EXPAND))
_ARITHMETIC = ELEMENTWISE_OPS | {Op.REDUCE}


@dataclass(eq=False)
class _Made:
    """Prepared data. It holds its sources, so that no other block can be taken for one of them."""

    sources: list[Block | None]
    results: list[Block]


# The traces of one model, for inputs of many shapes, share one copy.
_shared: weakref.WeakValueDictionary[Hashable, _Made] = weakref.WeakValueDictionary()


class Prepared:
    """The plan for `recipes`, which gives the data of each of their placeholders."""

    def __init__(
        self, recipes: Mapping[Value, Value], weights: Mapping[Value, int], settings: Settings
    ) -> None:
        self.placeholders, walk = list(recipes), Walk(list(recipes.values()))
        self.step, operands = find_step(walk, settings)
        self.places = [weights[x] for x in walk.inputs]
        self.numbers = [array_of(x) for x in operands[len(walk.inputs) :]]
        self.key = (walk.key, tuple(spelling(x.number) for x in walk.numbers), settings)
        self.made: _Made | None = None

    def arrays(self, outsiders: Sequence[Value], debug: int, started: float) -> list[NDArray[Any]]:
        sources, made = [outsiders[k].block for k in self.places], self.made
        if made is None or made.sources != sources or None in sources:
            key = (self.key, *map(id, sources))
            if None in sources or (made := _shared.get(key)) is None:
                arrays = [array_of(outsiders[k]) for k in self.places] + self.numbers
                made = _shared[key] = _Made(sources, self.step(arrays, debug, started))
            self.made = made
        return [block.array for block in made.results]


def prepare(
    walk: Walk, weights: Mapping[Value, int], settings: Settings
) -> tuple[Walk, Prepared | None]:
    """The walk without its work on `weights` alone, and the plan for that work, if there is any.

    Each weight comes with its number among the step's outsiders.
    """
    if not weights or not settings.opt:
        return walk, None
    recipes: dict[Value, Value] = {}
    stand_ins: dict[Value, Value] = {}
    room, order, packed = MOST_BYTES, walk.in_order(), worth_packing(weights, walk)
    for value in (*_computed_from(weights, walk, order), *packed):
        if _bytes(value) <= room:
            room -= _bytes(value)
            axis = packed.get(value)
            recipe = value if axis is None else in_panels(value, axis)
            recipes[placeholder := Value(recipe.type)] = recipe
            stand_ins[value] = placeholder if axis is None else from_panels(placeholder, axis)
    if not recipes:
        return walk, None
    for value in order:
        src = walk.edges.get(value, ())
        if value not in stand_ins and any(x in stand_ins for x in src):
            stand_ins[value] = Value(value.type, value.op, tuple(stand_ins.get(x, x) for x in src))
    return Walk([stand_ins.get(x, x) for x in walk.roots]), Prepared(recipes, weights, settings)


def _computed_from(weights: Mapping[Value, int], walk: Walk, order: list[Value]) -> list[Value]:
    """The last values that take arithmetic, need only weights, and are no larger than a weight."""
    largest = dict.fromkeys(walk.numbers, 0) | {x: _bytes(x) for x in weights}
    computed: set[Value] = set()
    found: dict[Value, None] = {}
    for value in order:
        src = walk.edges.get(value, ())
        if src and all(x in largest for x in src) and (ops := _ops_of(value.op)):
            size = max(largest[x] for x in src)
            if ops <= _VIEWS | _ARITHMETIC and _bytes(value) <= size:
                largest[value] = size
                # Narrow values are best unpacked where they are used, but a sum of them is short.
                is_wide = value.type[0] in (dtypes.f32, dtypes.f64) or Op.REDUCE in ops
                if is_wide and not (ops <= _VIEWS and computed.isdisjoint(src)):
                    computed.add(value)
                    continue
        found |= dict.fromkeys(x for x in src if x in computed)
    return list(found)


@lru_cache(maxsize=4096)
def _ops_of(recipe: Recipe | int | None) -> frozenset[Op]:
    """The ops in a recipe, if it has one output."""
    nodes = toposort(recipe.outputs) if isinstance(recipe, Recipe) and not recipe.types[1:] else ()
    return frozenset(node.op for node in nodes)


def _bytes(value: Value) -> int:
    return value.type[0].itemsize * math.prod(value.type[1])
