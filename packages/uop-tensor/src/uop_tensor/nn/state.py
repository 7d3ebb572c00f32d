"""State dicts: everything that a model, an optimizer or a schedule needs to go on, by name."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from uop_ir import UopError
from uop_tensor.errors import warn
from uop_tensor.foreign import array_of, is_pytorchs
from uop_tensor.internal import adopt, commit, peek, random_state, set_random_state, tracing
from uop_tensor.nn.layers import Linear
from uop_tensor.nn.walk import HostValue, holders, walk
from uop_tensor.tensor import Tensor


class CheckpointError(UopError, ValueError):
    """A file that is not a checkpoint, or a state dict that does not fit."""


class Unmatched(NamedTuple):
    """What a load left out: the names that got no value, and the values that had no place."""

    missing_keys: list[str]
    unexpected_keys: list[str]


# By id, the tensors that `load` has read from files that PyTorch wrote.
FROM_PYTORCH: WeakValueDictionary[int, Tensor] = WeakValueDictionary()


def json_to_bytes(value: object) -> NDArray[np.uint8]:
    """For state that no dtype can hold, such as a generator's 128-bit integers."""
    return np.frombuffer(bytearray(json.dumps(value).encode()), np.uint8)


RANDOM_STATE = HostValue(
    lambda: json_to_bytes(random_state()),
    lambda array: set_random_state(json.loads(array.tobytes())),
    sized=False,
)


def host_attribute(owner: object, name: str) -> HostValue | None:
    """An attribute as a host value, if it is a number or a list of numbers."""
    value = getattr(owner, name)
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, int | float) for item in items):
        return None
    return HostValue(
        lambda: np.array(getattr(owner, name)), lambda array: setattr(owner, name, array.tolist())
    )


def state_dict(obj: object) -> dict[str, Tensor]:
    """The tensors under `obj` by dotted name, as they are now: training on does not change them.

    An optimizer gives its moments, step counts and hyper-parameters, and the random state; so
    `state_dict({"model": model, "opt": opt, "schedule": schedule})` is all that a run needs.
    """
    return {
        name: entry.detach() if isinstance(entry, Tensor) else adopt(entry.read())
        for name, entry in _entries(obj).items()
    }


def load_state_dict(obj: object, d: Mapping[str, Any], *, strict: bool = True) -> Unmatched:
    """Give what is under `obj` the values in `d`, which are tensors or arrays.

    Floats are converted to the type that they replace. A tied tensor needs only one of its names.
    Raises `CheckpointError`, naming all that does not fit, and then has changed nothing. Without
    `strict`, missing and extra names are let be, and returned.
    """
    check_is_dict(d)
    if tracing():
        raise RuntimeError("load a state dict outside the jitted function, between its calls")
    entries = _entries(obj)
    given = {name: as_array(d[name]) for name in entries if name in d}
    covered = {id(entries[name]) for name in given}
    covered |= {id(x) for x in entries.values() if isinstance(x, HostValue) and x.optional}
    unmatched = Unmatched(
        [name for name, entry in entries.items() if id(entry) not in covered],
        [name for name in d if name not in entries],
    )
    problems = _misfits(entries, given)
    if strict:
        problems += [f"missing: {name}" for name in unmatched.missing_keys]
        problems += [f"extra: {name}" for name in unmatched.unexpected_keys]
    if any(problem.endswith("transposed?") for problem in problems) and _from_pytorch(obj, d):
        problems.append("For PyTorch's weights, use nn.load_torch_state_dict")
    if problems:
        raise CheckpointError("\n  ".join(["the state dict does not fit:", *problems]))
    _check_layout(obj, d)
    with ExitStack() as undo:
        updates = {}
        for name, array in given.items():
            entry = entries[name]
            if isinstance(entry, Tensor):
                updates[id(entry)] = entry, _replacement(entry, d[name], array)
            else:
                undo.callback(entry.write, entry.read())
                _write(name, entry, array)
        commit(updates.values())
        undo.pop_all()
    return unmatched


def check_is_dict(d: object) -> None:
    if not isinstance(d, Mapping):
        raise TypeError(f"expected a dict, such as nn.load(path) gives; got a {type(d).__name__}")


def linear_weights(obj: object) -> dict[str, Tensor]:
    """By name, the weights that PyTorch keeps transposed.

    A `Tied` weight is listed as its source is, and so is transposed only if that is.
    """
    layers = [layer for _, layer in holders(obj) if isinstance(layer, Linear)]
    weights = {id(vars(layer)["weight"]) for layer in layers}
    return {name: x for name, x in walk(obj) if isinstance(x, Tensor) and id(x) in weights}


def _from_pytorch(obj: object, d: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those of `linear_weights` whose values in `d` are as PyTorch made them."""

    def untouched(value: Any) -> bool:
        return id(value) in FROM_PYTORCH or (is_pytorchs(value) and value.is_contiguous())

    names = {name for name in d if untouched(d[name])}
    return {name: x for name, x in linear_weights(obj).items() if name in names} if names else {}


def _check_layout(obj: object, d: Mapping[str, Any]) -> None:
    """A square weight fits either way round. An oblong one that fits shows the layout is ours."""
    weights = _from_pytorch(obj, d)
    names = [name for name, x in weights.items() if x.numel() > 1]
    if names and all(x.shape == x.shape[::-1] for x in weights.values()):
        warn(
            f"{', '.join(names)}: PyTorch keeps a Linear's weight transposed, and this loads it "
            "as it is. Use nn.load_torch_state_dict; or pass arrays, if the layout is right"
        )


def _entries(obj: object) -> dict[str, Tensor | HostValue]:
    entries: dict[str, Tensor | HostValue] = {}
    for name, entry in walk(obj):
        if entries.setdefault(name, entry) is not entry:
            raise CheckpointError(f"two different tensors are both named {name!r}")
    return entries


def as_array(value: object) -> NDArray[Any]:
    return peek(value) if isinstance(value, Tensor) else array_of(value)


def _misfits(entries: dict[str, Tensor | HostValue], given: dict[str, NDArray[Any]]) -> list[str]:
    problems: list[str] = []
    first_names: dict[int, str] = {}
    for name, array in given.items():
        entry = entries[name]
        if isinstance(entry, Tensor):
            shape, dtype = entry.shape, entry.dtype.numpy
        else:
            now = entry.read()  # a lone number may start as 0 and go on as a float
            shape = now.shape if entry.sized else array.shape
            dtype = now.dtype if now.ndim else np.dtype(float)
        first = first_names.setdefault(id(entry), name)
        if array.shape != shape:
            hint = "; transposed?" if array.shape[::-1] == shape else ""
            problems.append(f"misshapen: {name} is {array.shape}, expected {shape}{hint}")
        elif not _converts(array, dtype):
            problems.append(f"mistyped: {name} is {array.dtype}, and does not fit in {dtype}")
        elif first != name and array.tobytes() != given[first].tobytes():
            problems.append(f"in conflict: {first} and {name} are tied, but their values differ")
    return problems


def _converts(array: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    """Any number becomes a float; only an integer that keeps its value becomes an integer."""
    if dtype.kind in "biu":
        return array.dtype.kind in "biu" and bool((array.astype(dtype) == array).all())
    return array.dtype.kind in "biuf" or array.dtype.name == "bfloat16"


def _replacement(old: Tensor, value: object, array: NDArray[Any]) -> Tensor:
    if isinstance(value, Tensor) and value.dtype is old.dtype:
        return value.detach()
    return adopt(np.array(array, old.dtype.numpy, order="C"))


def _write(name: str, entry: HostValue, array: NDArray[Any]) -> None:
    try:
        entry.write(array)
    except ValueError as error:
        raise CheckpointError(f"the state dict does not fit: {name}: {error}") from None
