"""Arguments and results: tensors in any nesting of tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

from uop_tensor.engine.handle import Handle


def branches(tree: Any) -> dict[Any, Any] | None:
    """What `tree` holds, by index, key or name. None if it is a leaf."""
    if isinstance(tree, Handle):
        return None
    if isinstance(tree, tuple | list):
        return dict(enumerate(tree))
    if isinstance(tree, dict | UserDict):
        return dict(tree)
    if hasattr(type(tree), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        return {name: getattr(tree, name) for name in names} | getattr(tree, "__dict__", {})
    return None


def rebuilt(tree: Any, items: dict[Any, Any]) -> Any:
    """A copy of `tree` that holds `items`."""
    if isinstance(tree, tuple):
        kind: Any = type(tree)
        return kind(*items.values()) if hasattr(tree, "_fields") else kind(items.values())
    made = copy.copy(tree)
    for key, item in items.items():
        if isinstance(tree, list | dict | UserDict):
            made[key] = item
        else:
            object.__setattr__(made, key, item)  # it may be frozen
    return made


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of `tree`, with each leaf changed."""
    items = branches(tree)
    if items is None:
        return change(tree)
    return rebuilt(tree, {key: map_leaves(x, change) for key, x in items.items()})
