"""Where a function finds the tensors that it was not given.

A search through closures, globals, attributes and containers. It finds the tensors that a trace
stored outside itself, and gives `export` its names. It also stands in for `watch` where code is not
watched: there, each link on the way to a tensor that the trace read becomes a guard.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from operator import getitem
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from uop_tensor.engine.handle import Handle
from uop_tensor.engine.jit.guards import PLAIN, Guard
from uop_tensor.engine.jit.lookup import is_watched_class, own_attributes

Link = tuple[Callable[[Any, Any], Any], Any, Any, Any]  # get(holder, key) is child

MOST_OBJECTS = 200_000  # the search stops here, nearest first
_LIBRARIES = sys.stdlib_module_names | {"jax", "numpy", "pandas", "torch", "uop_ir"}
_NAMESPACES = ("SimpleNamespace", "Namespace")  # of a library, but filled by the user


class Reach:
    """Everything that can be reached from `roots`, and the links that lead to each thing."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.objects = {id(root): root for root in roots}
        self.incoming: dict[int, list[tuple[int, Link]]] = defaultdict(list)
        todo = deque(self.objects.values())
        while todo and len(self.objects) < MOST_OBJECTS:
            parent = todo.popleft()
            for link in _links(parent):
                if type(child := link[3]) not in PLAIN:
                    self.incoming[id(child)].append((id(parent), link))
                    if id(child) not in self.objects:
                        self.objects[id(child)] = child
                        todo.append(child)

    def __contains__(self, thing: object) -> bool:
        return id(thing) in self.objects

    def routes_to(self, things: Iterable[object]) -> list[Guard]:
        """A guard on each link that leads to `things`, and on the containers' lengths."""
        todo = list({id(thing) for thing in things})
        seen, links = set(todo), []
        for child in todo:
            for parent, link in self.incoming.get(child, ()):
                links.append(link)
                if parent not in seen:
                    seen.add(parent)
                    todo.append(parent)
        lists = [x for x in map(self.objects.get, todo) if isinstance(x, list | dict | deque)]
        fixed = (tuple, MethodType, functools.partial)
        guards = [
            Guard(str(key), functools.partial(get, holder, key), child)
            for get, holder, key, child in links
            if not isinstance(holder, fixed)
        ]
        guards += [Guard("a length", x.__len__, len(x)) for x in lists]
        return guards + [guard for x in todo for guard in _openings(self.objects.get(x))]


def _openings(thing: object) -> Iterator[Guard]:
    """Guards on where a model could gain a layer: a new attribute, a None or an empty container."""
    is_model = is_watched_class(type(thing)) or type(thing).__name__ in _NAMESPACES
    if is_model and not isinstance(thing, Handle | type):
        table = own_attributes(thing) or {}
        yield Guard("the number of attributes", table.__len__, len(table))
        for name, x in table.items():
            if x is None or (type(x) in (list, dict) and not x):
                yield Guard(name, functools.partial(_holds_no_layer, table, name), True)


def _holds_no_layer(table: dict[str, Any], name: str) -> bool:
    x = table[name]
    if type(x) in (list, dict):  # it may have become a log of numbers
        x = next(iter(x.values() if type(x) is dict else x), None)
    return type(x) in PLAIN


def _links(thing: Any) -> Iterator[Link]:
    kind = type(thing)
    if issubclass(kind, Handle):
        return
    if issubclass(kind, dict):
        if not _is_data_set(thing.values()):
            yield from _items(thing)
    elif issubclass(kind, list | tuple | deque):
        if not _is_data_set(thing):
            yield from ((getitem, thing, k, x) for k, x in enumerate(list(thing)))
    elif kind is MethodType:
        yield from _attributes(thing, ("__self__", "__func__"))
    elif kind is functools.partial:
        yield from _attributes(thing, ("func", "args", "keywords"))
    elif kind is FunctionType:
        yield from _function_links(thing)
    elif kind in (staticmethod, classmethod, property):
        yield from _attributes(thing, ("__func__", "fget"))
    elif issubclass(kind, type):
        if not _is_library(thing.__module__):
            yield from _items(vars(thing))
            yield from ((getitem, thing.__bases__, k, x) for k, x in enumerate(thing.__bases__))
    elif kind is not ModuleType and (
        not _is_library(kind.__module__) or kind.__name__ in _NAMESPACES
    ):
        yield getitem, (kind,), 0, kind
        # The link holds the object's dict and not the object, which is thus free to go.
        with contextlib.suppress(AttributeError):
            yield from _items(object.__getattribute__(thing, "__dict__"))
        for base in kind.__mro__:
            slots = vars(base).get("__slots__", ())
            yield from _attributes(thing, [slots] if isinstance(slots, str) else slots)


def _is_data_set(items: Collection[object]) -> bool:
    """Whether a container is too long to be part of a model, and would crowd the search."""
    return len(items) > 4096 and not isinstance(next(iter(items)), Handle)


def _is_library(module: object) -> bool:
    """Whether a module's own code is known to hold none of a user's tensors."""
    name = str(module)
    if name == "uop_tensor.engine.jit.wrapper":
        return False
    return name.partition(".")[0] in _LIBRARIES or name.startswith("uop_tensor.engine")


def _items(mapping: Any, keys: Iterable[Any] | None = None) -> Iterator[Link]:
    for key in list(mapping if keys is None else keys):
        with contextlib.suppress(KeyError):
            yield getitem, mapping, key, mapping[key]


def _attributes(thing: object, names: Iterable[str]) -> Iterator[Link]:
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):
            yield getattr, thing, name, getattr(thing, name)


def _function_links(function: FunctionType) -> Iterator[Link]:
    for cell in function.__closure__ or ():
        yield from _attributes(cell, ["cell_contents"])
    yield from _attributes(function, ("__defaults__", "__kwdefaults__"))
    yield from _items(vars(function))
    module = str(function.__globals__.get("__name__"))
    if _is_library(module) or module.startswith("uop_tensor"):
        return
    codes = [function.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, CodeType)]
    names = {name for code in codes for name in code.co_names}
    for link in _items(function.__globals__, names & function.__globals__.keys()):
        yield link
        if type(inner := link[3]) is ModuleType and not _is_library(inner.__name__):
            yield from _items(vars(inner), names & vars(inner).keys())
