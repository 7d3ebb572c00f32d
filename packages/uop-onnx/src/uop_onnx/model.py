"""`load`, and the `Model` that it gives."""

from __future__ import annotations

import collections
import functools
import inspect
import os
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from uop_onnx.errors import ModelError, UnsupportedError
from uop_onnx.files import read_model
from uop_onnx.graph import Graph, Port, Scope
from uop_onnx.inputs import matched
from uop_onnx.ranges import HalfRanges, Weights
from uop_onnx.reader import read
from uop_onnx.values import dtype_of, tensor
from uop_tensor import JitError, Tensor, jit, pure

# The table has every op from this opset on. The library's step to the next one is not used, since
# it keeps a PRelu as it is, whose slopes then lie along the wrong axis.
_OLDEST_OPSET = 6


def load(source: str | os.PathLike[str] | onnx.ModelProto) -> Model:
    """The model in an `.onnx` file, or in a message that the `onnx` library made."""
    if isinstance(source, onnx.ModelProto):
        return _model_of(source, None)
    try:
        return _model_of(read_model(Path(source)), Path(source))
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{os.fspath(source)}: {error}") from None


def _model_of(proto: onnx.ModelProto, path: Path | None) -> Model:
    try:
        graph, weights = read(proto, path)
    except UnsupportedError:
        if (newer := _converted(proto)) is None:
            raise
        graph, weights = read(newer, path)
    return Model(graph, weights)


def _converted(proto: onnx.ModelProto) -> onnx.ModelProto | None:
    """An old model in a newer opset, if the library can make one."""
    if all(x.version >= _OLDEST_OPSET for x in proto.opset_import if x.domain in ("", "ai.onnx")):
        return None
    try:
        return onnx.version_converter.convert_version(proto, _OLDEST_OPSET)
    except Exception:  # it has no one class of errors
        return None


class Model:
    """A function from tensors or arrays, by position or by name, to a tensor or a tuple of them.

    `weights` has its tensors by their names in the file. `inputs` and `outputs` give the `name`,
    `dtype` and `shape` of each. A call runs as one compiled plan.
    """

    def __init__(self, graph: Graph, weights: dict[str, Tensor]) -> None:
        self.weights, self.inputs, self.outputs = weights, (*graph.inputs,), (*graph.outputs,)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD  # `export` names its arguments after these
        parameters = [inspect.Parameter(name, kind) for name in _tuple_of(self.inputs)._fields]
        self.__signature__ = inspect.Signature(parameters)
        self._call = pure(_Caller(graph).call)

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        return self._call(self.weights, inputs, named)

    def __repr__(self) -> str:
        inputs, outputs = ("; ".join(map(str, ports)) for ports in (self.inputs, self.outputs))
        return f"<Model {inputs} -> {outputs}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (graph_of(self), self.weights)


def graph_of(model: Model) -> Graph:
    """It is held only through a method, where a search for weights does not go."""
    caller: _Caller = inspect.unwrap(model._call).__self__
    return caller.graph


class _Caller:
    """Runs a graph under `jit`, or else eagerly, once it is found to need its data's numbers."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.results, self.eager = graph, _tuple_of(graph.outputs), False
        self.weights: Weights = {}
        self.ranges: HalfRanges | None = None
        self.compiled: dict[Hashable, Callable[..., tuple[Tensor, ...]]] = {}

    def call(self, weights: Weights, inputs: Sequence[Any], named: dict[str, Any]) -> Any:
        ports, tensors = matched(self.graph, inputs, named)
        if not self.eager:
            try:
                results = self._jitted(weights, ports)(*tensors)
            except JitError:
                self.eager = True
        if self.eager:
            results = _evaluate(self.graph, ports, True, (), weights, tensors)
        return results[0] if len(results) == 1 else self.results(*results)

    def _jitted(self, weights: Weights, ports: tuple[Port, ...]) -> Callable[..., Any]:
        if weights is not self.weights or self.ranges is None:
            self.weights, self.ranges, self.compiled = weights, HalfRanges(self.graph, weights), {}
        small = self.ranges.names()
        if (function := self.compiled.get((ports, small))) is None:
            evaluate = pure(functools.partial(_evaluate, self.graph, ports, False, small))
            function = jit(lambda *inputs: evaluate(weights, inputs))
            self.compiled[ports, small] = function
        return function


def _evaluate(
    graph: Graph,
    ports: Sequence[Port],
    eager: bool,
    small: Sequence[str],
    weights: Weights,
    inputs: Sequence[Tensor],
) -> tuple[Tensor, ...]:
    with np.errstate(all="ignore"):  # folded arithmetic wraps and overflows as compiled code does
        scope = Scope(weights, eager, small=[weights[name] for name in small])
        results = scope.run(replace(graph, inputs=list(ports)), inputs)
    for port, x in zip(graph.outputs, results, strict=True):
        if not isinstance(x, Tensor | np.ndarray) or port.dtype not in (None, dtype_of(x)):
            raise ModelError(f"the output {port.name!r} is not the {port.dtype} that it declares")
    # An output may be an input or a weight, which the caller must not be able to assign to.
    outputs = tuple(tensor(x).clone() for x in results)
    if eager:
        Tensor.realize_all(*outputs)
    return outputs


def _tuple_of(ports: Sequence[Port]) -> Any:
    """A named tuple with a field for each port. It can be indexed by the port's name too."""
    places = {port.name: k for k, port in enumerate(ports)}
    words = [re.sub(r"[^A-Za-z0-9]+", "_", port.name).strip("_") for port in ports]

    class Outputs(collections.namedtuple("Outputs", words, rename=True)):  # type: ignore[misc]
        __slots__ = ()

        def __getitem__(self, key: Any) -> Any:
            return super().__getitem__(places[key] if isinstance(key, str) else key)

        def __reduce__(self) -> tuple[Any, ...]:
            return tuple, (tuple(self),)

    return Outputs
