"""Names for an exported function's tensors, taken from the Python that holds them."""

from __future__ import annotations

import dataclasses
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

from uop_tensor.engine.jit.captures import Reach

# Links that say nothing, and those by which an optimizer reaches what its model names better.
_SILENT = ("func", "function", "args", "keywords", "self", "defaults")
_LAST_RESORT = ("params", "param_groups")


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *map(str, range(len(names), count))][:count]


def leaves(tree: Any, name: str) -> Iterator[tuple[str, Any]]:
    """What nested tuples, lists, dicts and dataclasses hold, each with its dotted path."""
    items: Any
    if isinstance(tree, tuple | list):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif isinstance(tree, dict):
        items = tree.items()
    elif dataclasses.is_dataclass(type(tree)):
        items = [(field.name, getattr(tree, field.name)) for field in dataclasses.fields(tree)]
    else:
        yield name, tree
        return
    for key, item in items:
        yield from leaves(item, f"{name}.{key}")


def paths(reach: Reach, roots: Sequence[object]) -> dict[int, str]:
    """By id, a short dotted path to each thing in reach: `model.conv1.weight`."""
    variables = {
        id(cell): name
        for f in reach.objects.values()
        if isinstance(f, FunctionType)
        for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True)
    }
    children: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for child, links in reach.incoming.items():
        for parent, (_, holder, key, _) in links:
            word = variables.get(id(holder), str(key) if isinstance(key, str | int) else "")
            children[parent].append(("" if word in _SILENT or word[:2] == "__" else word, child))
    found: dict[int, str] = {}
    todo, later = deque((id(root), "") for root in roots), deque[tuple[int, str]]()
    while todo or later:
        thing, path = (todo or later).popleft()
        if thing not in found:
            found[thing] = path
            for word, child in children[thing]:
                (later if word in _LAST_RESORT else todo).append((child, f"{path}.{word}"))
    return found
