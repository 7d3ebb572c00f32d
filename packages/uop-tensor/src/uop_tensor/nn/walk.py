"""Find what a model holds, and name it by the path that leads there: `blocks.0.norm.weight`.

There is no `Module` to inherit from. The walk follows attributes, lists, tuples and dicts.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from numpy.typing import NDArray

from uop_tensor.engine.jit.wrapper import Jitted
from uop_tensor.nn.weights import Tied, check_is_trained, settle
from uop_tensor.tensor import Tensor

_STATISTICS = ("running_mean", "running_var")  # floats that a layer holds, but no parameters


@dataclass(frozen=True)
class HostValue:
    """State that is not a tensor, such as a step count, and how to make an array of it and back.

    `write` raises `ValueError` for a value that it cannot take. With `sized`, the array's shape
    is the same on every read. An `optional` one is not in older checkpoints, which load without it.
    """

    read: Callable[[], NDArray[Any]]
    write: Callable[[NDArray[Any]], None]
    sized: bool = True
    optional: bool = False


class Stateful:
    """An object that tells the walk what it holds, in place of its attributes."""

    def _state(self) -> Iterable[tuple[object, object]]:
        raise NotImplementedError


def walk(root: object) -> Iterator[tuple[str, Tensor | HostValue]]:
    """Every leaf tensor and host value under `root`, in order, once for each path to it."""
    for name, x in _contents(root):
        if isinstance(x, HostValue) or (isinstance(x, Tensor) and x.is_leaf):
            yield name, x


def holders(root: object) -> Iterator[tuple[str, object]]:
    """Everything else on the way: `root` itself, its layers, lists and settings."""
    return ((name, x) for name, x in _contents(root) if not isinstance(x, Tensor | HostValue))


def named_parameters(obj: object, *, include_frozen: bool = False) -> list[tuple[str, Tensor]]:
    """The tensors under `obj` that are to be trained, in order, each under its first name.

    `include_frozen` adds the floats that have no `requires_grad`, but for running statistics.
    """
    tensors = [(name, x) for name, x in _contents(obj) if isinstance(x, Tensor)]
    held = {id(x) for _, x in tensors}
    found: dict[int, tuple[str, Tensor]] = {}
    for name, x in tensors:
        if not x.is_leaf:
            check_is_trained(x, name, held)
        elif x.requires_grad or (include_frozen and _could_be_trained(name, x)):
            found.setdefault(id(x), (name, x))
    return list(found.values())


def parameters(obj: object, *, include_frozen: bool = False) -> list[Tensor]:
    """`named_parameters` without the names."""
    return [x for _, x in named_parameters(obj, include_frozen=include_frozen)]


def _could_be_trained(name: str, x: Tensor) -> bool:
    return x.dtype.is_float and name.rpartition(".")[2] not in _STATISTICS


def _contents(root: object) -> list[tuple[str, object]]:
    """`jit(layer)` holds what the layer holds. That path counts only if there is no plain one."""
    found = list(_paths(root, unwrapping=False))
    if any(_is_wrapper(value) for _, value in found):
        plain, names = {id(value) for _, value in found}, {name for name, _ in found}
        everything = _paths(root, unwrapping=True)
        found = [(name, x) for name, x in everything if name in names or id(x) not in plain]
    for name, x in found:
        if isinstance(x, Tensor) and not x.is_leaf:
            settle(x, name)
    return found


def _paths(root: object, unwrapping: bool) -> Iterator[tuple[str, object]]:
    stack: list[tuple[tuple[str, ...], Any, tuple[int, ...]]] = [((), root, ())]
    while stack:
        path, value, above = stack.pop()
        if isinstance(value, Tied):
            stack.append((path, value.source, above))
        elif unwrapping and _is_wrapper(value):
            stack.append((path, value.__wrapped__, above))
        elif id(value) not in above:
            yield ".".join(path), value
            if not isinstance(value, Tensor | HostValue) and not _is_wrapper(value):
                children = reversed(list(_children(value)))
                stack += [((*path, str(key)), x, (*above, id(value))) for key, x in children]


def _is_wrapper(value: object) -> bool:
    return isinstance(value, FunctionType | Jitted) and hasattr(value, "__wrapped__")


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Stateful):
        yield from value._state()
    elif not _is_machinery(value):
        if isinstance(value, Mapping):
            yield from value.items()
        elif isinstance(value, list | tuple | deque | ValuesView):
            yield from zip(getattr(value, "_fields", range(len(value))), value, strict=True)
        if not isinstance(value, Mapping) or isinstance(value, dict):
            yield from _attributes(value)


def _is_machinery(value: object) -> bool:
    """Modules, classes, methods and loggers: large webs that hold no model's state."""
    home = type(value).__module__.partition(".")[0]
    return isinstance(value, type | ModuleType | MethodType) or home in ("logging", "threading")


def _attributes(value: object) -> Iterator[tuple[str, object]]:
    yield from getattr(value, "__dict__", {}).items()
    for cls in reversed(type(value).__mro__):
        slots = vars(cls).get("__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(value, name):
                yield name, getattr(value, name)
