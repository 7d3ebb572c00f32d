"""A call's arguments, checked against the inputs that the model declares."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from uop_onnx.errors import InputError
from uop_onnx.graph import Graph, Port
from uop_tensor import Tensor


def matched(
    graph: Graph, inputs: Sequence[Any], named: dict[str, Any]
) -> tuple[tuple[Port, ...], list[Tensor]]:
    """The ports that are given a value, and a tensor for each."""
    ports = graph.inputs
    if len(inputs) == 1 and isinstance(inputs[0], dict) and not named:
        named, inputs = inputs[0], []
    if named or len(inputs) != len(ports):
        ports = ports + [port for port in graph.optional if port.name in named]
        inputs = _in_order([port.name for port in ports], inputs, named)
    tensors = [*map(_tensor, ports, inputs)]
    sizes: dict[str, tuple[int, str]] = {}
    for port, x in zip(ports, tensors, strict=True):
        _check_shape(port, x.shape, sizes)
    return tuple(ports), tensors


def _in_order(names: list[str], inputs: Sequence[Any], named: dict[str, Any]) -> list[Any]:
    listed = f"it takes {', '.join(names) or 'none'}"
    if len(inputs) > len(names):
        raise InputError(f"the model is given {len(inputs)} inputs; {listed}")
    given = dict(zip(names, inputs, strict=False))
    for name in named:
        if name not in names:
            raise InputError(f"the model has no input {name!r}; {listed}")
        if name in given:
            raise InputError(f"the input {name!r} is given twice")
    given |= named
    if missing := [name for name in names if name not in given]:
        raise InputError(f"the model is not given {', '.join(map(repr, missing))}; {listed}")
    return [given[name] for name in names]


def _tensor(port: Port, x: Any) -> Tensor:
    """An array or a tensor must have the declared dtype. Python's numbers are converted to it."""
    dtype, what = port.dtype, f"the input {port.name!r}"
    assert dtype is not None
    if isinstance(x, Tensor):
        if x.dtype is not dtype:
            raise InputError(f"{what} must be {dtype}, not {x.dtype}; use .cast(dtypes.{dtype})")
        return x
    try:
        array = np.asarray(x)
        if hasattr(x, "dtype") and array.dtype.newbyteorder("=") != dtype.numpy:
            raise TypeError(f"it is {array.dtype}; use .astype('{dtype.numpy}')")
        if array.dtype.kind == "f" and array.size and not dtype.is_float:
            raise TypeError("it holds floats")
        return Tensor(array, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be {dtype.numpy}: {error}") from None


def _check_shape(port: Port, shape: tuple[int, ...], sizes: dict[str, tuple[int, str]]) -> None:
    """`sizes` has each named size that was met so far, and the input that gave it."""
    if port.shape is None:
        return
    pairs = list(zip(port.shape, shape, strict=False))
    if len(shape) != len(port.shape) or any(type(a) is int and a != b for a, b in pairs):
        raise InputError(f"the input {port.name!r} has shape {shape}, but the model takes {port}")
    for name, size in pairs:
        if isinstance(name, str):
            first, source = sizes.setdefault(name, (size, port.name))
            if size != first:
                raise InputError(f"{name} is {first} in {source!r}, but {size} in {port.name!r}")
