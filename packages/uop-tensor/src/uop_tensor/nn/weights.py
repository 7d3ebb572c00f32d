"""Weights that were computed from a parameter.

A tensor is a value, so `embed.weight.T` is the transpose of today's table and will not follow it
through training. When a layer or a model turns out to hold such a tensor, there are two cases:

    layer.weight = layer.weight * 0.1    Nobody holds the old parameter, so this takes its place.
    head.weight = embed.weight.T         It warns if it is used after the parameter has changed.

`Tied` is the way to follow a parameter. A weight that is computed afresh for each forward pass is
never used stale, and an activation that a model keeps is no weight, so both are left alone.
"""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Container
from typing import Any, Generic, TypeVar

from uop_ir import DType
from uop_tensor.engine.handle import Handle, point, state
from uop_tensor.engine.realize import realize_soon
from uop_tensor.engine.value import Leaf, Shape, Value, Walk
from uop_tensor.errors import warn
from uop_tensor.nn.quantized import Quantized, Transposed
from uop_tensor.tensor import Tensor

T = TypeVar("T", bound=Tensor | None)

# The attribute by which a weight that a layer has given up refers, weakly, to the new one.
SUCCESSOR = "_successor"
_ADVICE = (
    "To change a parameter's value, use weight.assign(...). To share one, give a layer "
    "nn.Tied(parameter), which transposes it, or compute the weight in each forward pass"
)


class Tied:
    """A layer's weight that is always `view(source)`: `head.weight = nn.Tied(embed.weight)`.

    Gradients reach `source`, and state dicts list `source` under the weight's name.
    """

    def __init__(
        self, source: Tensor | Quantized, view: Callable[[Tensor], Tensor] = Tensor.t
    ) -> None:
        if not (isinstance(source, Quantized) or (isinstance(source, Tensor) and source.is_leaf)):
            raise TypeError("Tied takes the parameter itself, as in Tied(embed.weight, Tensor.t)")
        self.source, self.view = source, view


class Weight(Generic[T]):
    """An attribute of a layer that holds one of its weights, a `Tied` or a `Quantized`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: object, owner: type) -> T:
        if layer is None:
            return self  # type: ignore[return-value]
        if self.name not in layer.__dict__:
            raise AttributeError(f"{owner.__name__} has no {self.name} yet")
        held = layer.__dict__[self.name]
        if isinstance(held, Tied):
            source = held.source
            held = held.view(source.float() if isinstance(source, Quantized) else source)
        elif isinstance(held, Quantized):
            held = held.float()
        elif isinstance(held, Transposed):
            held = held.T.float().T
        return held  # type: ignore[no-any-return]

    def __set__(self, layer: object, new: T | Tied | Quantized) -> None:
        old = layer.__dict__.get(self.name)
        layer.__dict__[self.name] = new
        if state.symbolic or not isinstance(new, Tensor) or not isinstance(old, Tensor):
            return
        if old is new or not old.is_leaf:  # the second is a weight that each pass computes anew
            return
        if _is_changed_without_history(new, old):
            _make_parameter(new)
        vars(new).pop(SUCCESSOR, None)
        vars(old)[SUCCESSOR] = weakref.ref(new)
        del old  # so that `settle` sees whether anybody else holds it
        if not new.is_leaf:
            settle(new, f"{type(layer).__name__}.{self.name}")

    def __delete__(self, layer: object) -> None:
        del layer.__dict__[self.name]


def settle(tensor: Tensor, name: str) -> None:
    """Deal with a tensor that has a history, and that a model holds under `name`."""
    leaves = _sources_of_weight(tensor)
    owners = [owner for leaf in leaves if (owner := leaf.owner()) is not None]
    if leaves and not owners:
        _make_parameter(tensor)
    # A scalar that is met in the middle of a step is a term of its loss, to be logged afterwards.
    elif leaves and (tensor.shape or all(owner._grad is None for owner in owners)):
        _Derived.watch(tensor, name, leaves)


def check_is_trained(tensor: Tensor, name: str, parameters: Container[int]) -> None:
    """Warn of a weight that rests on parameters, none of whose ids is among the model's."""
    leaves = _sources_of_weight(tensor)
    if leaves and not any(id(leaf.owner()) in parameters for leaf in leaves):
        warn(
            f"{name} is not a parameter: it was computed from one that the model does not hold, "
            f"so it would not be trained. Call requires_grad_() on it. {_ADVICE}"
        )


def _sources_of_weight(tensor: Tensor) -> list[Leaf]:
    """The present parameters that a weight was computed from; for an activation, none.

    A weight rests on parameters alone, or has the size of its only one, as when that is masked.
    """
    if state.symbolic:
        return []
    value = _value_unchecked(tensor)
    inputs = Walk([value], lambda x: x.leaf is not None or not x.tracked or not x.src).inputs
    sources = [x for x in inputs if x.leaf is not None]
    sizes = [math.prod(x.type[1]) for x in sources]
    if len(sources) < len(inputs) and sizes != [math.prod(value.type[1])]:
        return []
    leaves = [x.leaf for x in sources if x.leaf is not None]
    return [] if any(leaf.retired for leaf in leaves) else leaves


def _is_changed_without_history(new: Tensor, old: Tensor) -> bool:
    """Whether `new` was computed under `no_grad` from the parameter `old`, and from no other."""
    value = _value_unchecked(new)
    if value.tracked or not new.dtype.is_float or isinstance(value.op, int):  # as from `detach`
        return False
    inputs = Walk([value], lambda x: x.leaf is not None or not x.src).inputs
    return [x for x in inputs if x.leaf is not None] == [old._value]


def _make_parameter(tensor: Tensor) -> None:
    """It keeps its very value, so that a loss which is already built has a gradient for it."""
    point(tensor, _value_unchecked(tensor), parameter=True)
    realize_soon(tensor)


def _value_unchecked(tensor: Tensor) -> Value:
    value: Value = vars(Handle)["_value"].__get__(tensor)
    return value


class _Derived(Tensor):
    """A tensor that warns if its value is read after a parameter that it came from has changed.

    A tensor is given this class for as long as it is watched, so that no other pays for the check.
    """

    _name: str
    _leaves: list[Leaf]

    @staticmethod
    def watch(tensor: Tensor, name: str, leaves: list[Leaf]) -> None:
        if type(tensor) is Tensor:
            vars(tensor).update(_name=name, _leaves=leaves)
            tensor.__class__ = _Derived

    @property
    def _value(self) -> Value:
        if any(leaf.retired for leaf in self._leaves):
            self._stop_watching()
            warn(
                f"{self._name} was computed from a parameter that has changed since, and has "
                f"not followed it. {_ADVICE}"
            )
        return _value_unchecked(self)

    @_value.setter
    def _value(self, value: Value) -> None:
        self._stop_watching()
        self._value = value

    def _stop_watching(self) -> None:
        self.__class__ = Tensor  # type: ignore[assignment]

    # These stay true of a stale weight.

    @property
    def is_leaf(self) -> bool:
        return False

    @property
    def dtype(self) -> DType:
        return _value_unchecked(self).type[0]

    @property
    def shape(self) -> Shape:
        return _value_unchecked(self).type[1]

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """The copy is no more able to follow the copies of the parameters."""
        twin = Tensor(self.numpy(), self.dtype)
        owners = [copy.deepcopy(leaf.owner(), memo) for leaf in self._leaves]
        leaves = [p._value.leaf for p in owners if p is not None and p._value.leaf is not None]
        _Derived.watch(twin, self._name, leaves)
        return twin
