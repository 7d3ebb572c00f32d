"""The table of ops. A definition is a function of tensors, and its signature says the rest.

    @op("Trilu")
    def trilu(x: Tensor, k: int = 0, *, upper: int = 1) -> Tensor:
        return x.triu(k) if upper else x.tril(k)

A node's inputs are passed by position, and its attributes by name. So one definition also serves an
older opset in which an input was still an attribute. An input is converted as it is annotated:

    Tensor, or no annotation       a tensor
    Array, Ints, int or float      its numbers, which must be known while tracing
    Value, or a list               as it comes

A model is refused if it sets an attribute that has no parameter, or gives one a value outside its
`Literal`. Two names are not attributes: `outputs` is how many the node has, and `scope` runs a
graph.
"""

import functools
import inspect
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from uop_onnx.values import Array, Ints, Value, ints, known, number, tensor

Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

_READERS: dict[Any, Function] = {Array: known, Ints: ints, int: number, float: number}


@dataclass(frozen=True, eq=False)
class Operator:
    """One definition, which holds from the opset `since`.

    `fold` is the same in NumPy, for operands that are all known. An op that `reads` looks at its
    operands' numbers to find its result's shape. The inputs at `frozen` are never trained.
    One that `widens` gives its first operand's dtype, and is passed f32 in place of 16-bit floats.
    `lacks` is given a node's attributes, and names a combination of them that we refuse.
    """

    name: str
    function: Function
    since: int = 1
    fold: Function | None = None
    reads: bool = False
    widens: bool = False
    frozen: tuple[int, ...] = ()
    most_outputs: int | None = None
    lacks: Callable[[dict[str, Any]], str | None] = lambda attributes: None

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.name, self.since)

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(inspect.signature(self.function).parameters)

    def kinds(self, parameter: str) -> list[Any]:
        """The types in a parameter's annotation, but for None."""
        return _alternatives(self.parameters[parameter].annotation)

    def choices(self, parameter: str) -> list[Any]:
        """The values that an attribute, or each item of a list, may have; none if any will do."""
        kinds = self.kinds(parameter)
        kinds += [typing.get_args(kind)[0] for kind in kinds if typing.get_origin(kind) is list]
        literals = [kind for kind in kinds if typing.get_origin(kind) is Literal]
        return [choice for literal in literals for choice in typing.get_args(literal)]

    @functools.cache  # noqa: B019  (operators last as long as the process)
    def converters(self, count: int) -> list[Function | None]:
        """What to pass each of `count` inputs through. It is shorter if we take fewer."""
        found: list[Function | None] = []
        for name, parameter in self.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                found += [_converter(self.kinds(name))] * count
            elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                found.append(_converter(self.kinds(name)))
        return found[:count]

    @functools.cache  # noqa: B019
    def known_inputs(self, count: int) -> list[int]:
        """The positions of the inputs whose numbers it needs while tracing."""
        return [k for k, f in enumerate(self.converters(count)) if f not in (None, tensor)]


def _alternatives(annotation: Any) -> list[Any]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else [annotation]
    return [kind for kind in kinds if kind is not type(None)]


def _converter(kinds: list[Any]) -> Function | None:
    if len(kinds) > 1 or kinds[0] in (Any, "Any", list[Value]):
        return None
    return _READERS.get(kinds[0], tensor)


TABLE: dict[str, list[Operator]] = {}


def op(*names: str, **details: Any) -> Callable[[F], F]:
    """Enter a function in the table, under each of `names`. `details` are `Operator`'s fields."""

    def enter(function: F) -> F:
        for name in names:
            TABLE.setdefault(name, []).append(Operator(name, function, **details))
        return function

    return enter


def find(name: str, opset: int) -> Operator | None:
    """The latest definition that is not newer than `opset`."""
    older = [operator for operator in TABLE.get(name, ()) if operator.since <= opset]
    return max(older, key=lambda operator: operator.since, default=None)
