"""A call's arguments, taken apart: its distinct tensors, and a key for all the rest."""

from __future__ import annotations

from collections.abc import Callable
from operator import is_not
from typing import Any

import numpy as np

from uop_ir import dtypes
from uop_tensor.engine.cache import spelling
from uop_tensor.engine.handle import Handle
from uop_tensor.engine.jit.guards import PLAIN
from uop_tensor.engine.jit.trees import branches, rebuilt
from uop_tensor.engine.value import Value


def status(value: Value) -> int:
    """0 for a plain value, 1 for one with a history, 2 for a parameter's."""
    return 2 if value.leaf is not None else value.tracked


class Arguments:
    """Calls with equal `key` differ only in the data of their `tensors`.

    With `any_array`, whatever converts to a NumPy array is data, as NumPy's own arrays are.
    """

    __slots__ = ("any_array", "arrays", "key", "objects", "places", "tensors")

    def __init__(self, keywords: tuple[str, ...], any_array: bool) -> None:
        self.key: list[Any] = [keywords]
        self.any_array = any_array
        self.tensors: list[Handle] = []
        self.places: dict[int, int] = {}  # by the id of a tensor or an array, its place among those
        self.arrays: dict[int, Any] = {}  # by place, each argument that was not yet a tensor
        self.objects: dict[int, object] = {}  # by id, the arguments that count by identity

    def add(self, x: Any, in_dataclass: bool = False) -> None:
        kind: Any = type(x)
        if isinstance(x, Handle):
            place = self.places.setdefault(id(x), len(self.tensors))
            if place == len(self.tensors):
                self.tensors.append(x)
            value = x._value
            self.key += place, value.type, status(value)
        elif kind in PLAIN:
            self.key.append((kind, spelling(x)))  # the type tells 1 from 1.0 and True
        elif self._is_array(x):
            self._add_array(x)
        elif kind.__hash__ is object.__hash__:
            self.add_object(x)
        elif (items := branches(x)) is not None:
            self.key.append((kind, *items))
            for item in items.values():
                self.add(item, in_dataclass or hasattr(kind, "__dataclass_fields__"))
        elif kind.__hash__ is not None:
            self.key.append((kind, spelling(x)))
        elif in_dataclass or hasattr(kind, "__array__"):
            self.add_object(x)
        else:
            raise TypeError(
                f"jit: an argument of type {kind.__name__} is not hashable. Pass tensors and "
                "arrays alone, or in tuples, lists, dicts or dataclasses"
            )

    def add_object(self, x: object) -> None:
        self.objects[id(x)] = x
        self.key.append((type(x), id(x)))

    def _is_array(self, x: object) -> bool:
        if isinstance(x, np.ndarray | np.generic):
            return True
        return self.any_array and hasattr(type(x), "__array__") and not callable(x)

    def _add_array(self, x: Any) -> None:
        place = self.places.setdefault(id(x), len(self.tensors))
        if place == len(self.tensors):
            array = np.asarray(x)
            wide = dtypes.f64 if array.dtype == np.float64 else None
            self.arrays[place] = x
            self.tensors.append(Handle._concrete(array, wide))
        self.key += "array", place, self.tensors[place]._value.type
        if isinstance(x, np.integer):  # whether it fits a tensor's dtype decides the result's
            self.key.append((0 <= x < 2**8, -(2**31) <= x < 2**31))


class Substitution:
    """Copies of the arguments, in which each tensor and array is replaced by `stand_in(place)`."""

    def __init__(self, arguments: Arguments, stand_in: Callable[[int], Handle]) -> None:
        self.arguments = arguments
        self.stand_ins = [stand_in(place) for place in range(len(arguments.tensors))]
        self.leaves: list[object] = []  # all the others
        self.containers: list[tuple[Any, dict[Any, Any]]] = []

    def __call__(self, x: Any) -> Any:
        if (place := self.arguments.places.get(id(x))) is not None:
            return self.stand_ins[place]
        if id(x) in self.arguments.objects or (items := branches(x)) is None:
            self.leaves.append(x)
            return x
        replaced = {key: self(item) for key, item in items.items()}
        if any(map(is_not, items.values(), replaced.values())):
            x = rebuilt(x, replaced)
        self.containers.append((x, replaced))
        return x

    def changed(self) -> Any:
        """A container that the function changed, if there is one. A replay would not do so."""
        for container, before in self.containers:
            now = branches(container) or {}
            # A dataclass may gain an attribute, which is how `cached_property` works.
            grown = len(now) > len(before) and not hasattr(container, "__dataclass_fields__")
            if grown or any(key not in now or now[key] is not x for key, x in before.items()):
                return container
        return None
