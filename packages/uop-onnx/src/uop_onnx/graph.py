"""A checked graph, and its evaluation: each node's definition is applied in turn.

Tensors are lazy, so this mostly records work. Where a node needs a tensor's numbers, such as a
condition or a shape that depends on data, the work so far is run first.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from uop_ir import DType
from uop_onnx.errors import ModelError, UnsupportedError
from uop_onnx.ranges import clipped
from uop_onnx.table import Operator
from uop_onnx.values import MOST_FOLDED, Array, dtype_of, tensor, widened
from uop_tensor import JitError, Tensor

_NOT_TRACEABLE = (
    "needs the numbers of a tensor, for a shape or a branch. So this model runs only in a plain "
    "call, and not under jit or export"
)


class Port(NamedTuple):
    """An input or an output as the file declares it. A size is a number, a name or None."""

    name: str
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.name}: {self.dtype or '?'} ({', '.join(map(str, sizes))})"


@dataclass(slots=True)
class Node:
    """The name of an input or an output that is left out is empty."""

    label: str
    op: Operator
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    alike: Sequence[tuple[int, int]] = ()  # pairs of inputs that must have one dtype
    last_uses: Sequence[str] = ()  # the values that no later node needs

    @property
    def graphs(self) -> list[Graph]:
        return [x for x in self.attributes.values() if isinstance(x, Graph)]

    @property
    def uses(self) -> list[str]:
        """Its inputs, and what its graphs take from around them."""
        return [*filter(None, self.inputs), *(name for x in self.graphs for name in x.captures)]


@dataclass(eq=False)
class Graph:
    inputs: list[Port]
    outputs: list[Port]
    nodes: list[Node]
    optional: list[Port] = field(default_factory=list)  # inputs that have a stored value
    constants: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # a name here -> that in the model
    captures: list[str] = field(default_factory=list)  # the outer graphs' values that it uses
    needs: set[str] = field(default_factory=set)  # those of them that shapes depend on


@dataclass(frozen=True)
class Scope:
    """What a graph can see. `eager` is whether tensors may be computed along the way.

    The `small` weights use only half of their range: see `ranges`.
    """

    weights: Mapping[str, Tensor]
    eager: bool
    values: Mapping[str, Any] = field(default_factory=dict)
    small: Sequence[Tensor] = ()

    def run(self, graph: Graph, inputs: Sequence[Any] = ()) -> list[Any]:
        if len(inputs) != len(graph.inputs):
            raise ValueError(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
        values: dict[str, Any] = {"": None, **graph.constants}
        values |= {name: self.values[name] for name in graph.captures}
        values |= {name: self.weights[key] for name, key in graph.weights.items()}
        values |= {port.name: x for port, x in zip(graph.inputs, inputs, strict=True)}
        inner, unrounded = replace(self, values=values), dict[str, Tensor]()
        for node in graph.nodes:
            operands = [values[name] for name in node.inputs]
            if self.eager and _must_wait(node, operands):
                # All that is still wanted is computed now, so that none of it is computed twice.
                Tensor.realize_all(*(x for x in values.values() if isinstance(x, Tensor)))
                unrounded.clear()
            try:
                results = inner._apply(node, operands, unrounded)
            except (ValueError, TypeError, LookupError, ArithmeticError) as error:
                raise ModelError(f"{node.label}: {error}") from error
            except UnsupportedError as error:
                raise UnsupportedError(f"{node.label}: {error}") from None
            except JitError as error:
                raise JitError(f"{node.label} {_NOT_TRACEABLE}") from error
            values.update(zip(node.outputs, results, strict=False))
            values[""] = None
            for name in node.last_uses:
                del values[name]
        return [values[port.name] for port in graph.outputs]

    def _apply(self, node: Node, operands: list[Any], unrounded: dict[str, Tensor]) -> list[Any]:
        """A chain of arithmetic on 16-bit floats is computed in f32: `unrounded` has its values."""
        op, attributes = node.op, node.attributes
        for j, k in node.alike:
            _check_alike(operands[j], operands[k])
        if op.fold and all(type(x) is np.ndarray for x in operands):
            return [_tidied(op.fold(*operands, **attributes))]
        for k, convert in enumerate(op.converters(len(operands))):
            if convert and operands[k] is not None:
                operands[k] = convert(operands[k])
        if self.small:
            operands = clipped(node, operands, self.small)
        if op.widens and (dtype := operands[0].dtype).is_storage:
            pairs = zip(node.inputs, operands, strict=True)
            wide = [unrounded.get(k, widened(x)) if isinstance(x, Tensor) else x for k, x in pairs]
            y = unrounded[node.outputs[0]] = op.function(*wide, **attributes)
            return [y.cast(dtype)]
        if "scope" in op.parameters:
            attributes = attributes | {"scope": self}
        results = op.function(*operands, **attributes)
        results = results if isinstance(results, tuple) else (results,)
        if any(node.outputs[len(results) :]):
            raise ValueError(f"it has {len(results)} outputs, not {len(node.outputs)}")
        return [*map(_tidied, results)]


def _must_wait(node: Node, operands: list[Any]) -> bool:
    read = [operands[k] for k in node.op.known_inputs(len(operands))]
    return any(isinstance(x, Tensor) for x in (operands if node.op.reads else read))


def _check_alike(a: Any, b: Any) -> None:
    are_values = isinstance(a, Tensor | np.ndarray) and isinstance(b, Tensor | np.ndarray)
    if are_values and dtype_of(a) is not dtype_of(b):
        raise TypeError(f"its inputs must have one type, not {dtype_of(a)} and {dtype_of(b)}")


def _tidied(x: Any) -> Any:
    """NumPy gives a scalar of its own for an array with no axes. A large array is not folded."""
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x) if x.size <= MOST_FOLDED else tensor(np.asarray(x))
    return x
