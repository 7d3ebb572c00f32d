"""What must still be true for a trace to be used again, and how that is checked on each call.

A guard is a function of no arguments, and the object that it gave when the step was traced:

    partial(vars(model).get, "scale", MISSING)      2.0

Nearly all of these functions are C, so that checking a guard takes some tens of nanoseconds.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from functools import partial
from operator import is_
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MISSING: Any = object()  # what a place holds when it holds nothing
PLAIN = frozenset((int, float, complex, bool, str, bytes, range, type(None), type(...)))
CONTAINERS = (OrderedDict, dict, list, deque, set, tuple, frozenset)
SMALLEST_BATCH = 8  # fewer guards are checked sooner one by one


class Guard(NamedTuple):
    name: str  # for messages
    read: Callable[[], Any]
    expected: Any
    items: Sequence[Any] = ()  # for a guard on all of a container, what that held

    @property
    def subjects(self) -> Sequence[Any]:
        return self.items or [self.expected]

    @property
    def is_on_plain_values(self) -> bool:
        return all(x is MISSING or is_plain(x) for x in self.subjects)

    def holds(self) -> bool:
        try:
            return same(self.read(), self.expected)
        except (LookupError, AttributeError, ValueError):  # the last is an emptied closure cell
            return False


class Guards:
    """A model has thousands, and its kernels push them out of the cache between calls.

    So many partials of one function are checked as a batch: one `map` over columns of arguments.
    """

    def __init__(self, guards: Iterable[Guard] = ()) -> None:
        self.guards = list(guards)
        alike: dict[tuple[int, int] | None, list[Any]] = defaultdict(list)
        for guard in self.guards:
            read: Any = guard.read
            has_columns = type(read) is partial and read.args and not read.keywords
            alike[(id(read.func), len(read.args)) if has_columns else None].append(guard)
        self.checks: list[list[Any]] = []
        self.batches: list[tuple[Callable[..., Any], list[tuple[Any, ...]], list[Any]]] = []
        for key, some in alike.items():
            if key and len(some) >= SMALLEST_BATCH:
                columns = [*zip(*[guard.read.args for guard in some], strict=True)]
                self.batches.append((some[0].read.func, columns, [x.expected for x in some]))
            else:
                self.checks += [[guard.read, guard.expected] for guard in some]

    def hold(self) -> bool:
        try:
            for function, columns, expected in self.batches:
                if not all(map(is_, map(function, *columns), expected)):
                    if not all(map(same, now := [*map(function, *columns)], expected)):
                        return False
                    expected[:] = now
            for check in self.checks:
                if (found := check[0]()) is not check[1]:
                    if not same(found, check[1]):
                        return False
                    check[1] = found  # equal, but a new object: the next call can be quick again
        except (LookupError, AttributeError, ValueError):
            return False
        return True

    def broken(self) -> list[Guard]:
        return [guard for guard in self.guards if not guard.holds()]


def is_plain(x: Any) -> bool:
    """Whether `x` is a value that cannot change, such as a number or a tuple of strings."""
    kind = type(x)
    if kind is slice:
        return is_plain((x.start, x.stop, x.step))
    if kind is tuple:
        return all(map(is_plain, x))
    return kind in PLAIN or issubclass(kind, np.number | np.bool_ | Enum)


def same(a: Any, b: Any) -> bool:
    """Whether no trace could tell `a` from `b`. So 1 is not 1.0, nor 0.0 the same as -0.0."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind is tuple:
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if issubclass(kind, float | complex | np.number):
        return repr(a) == repr(b)
    return (kind in PLAIN or kind is MethodType or issubclass(kind, np.dtype)) and bool(a == b)


def base_of(thing: object) -> Any:
    """The built-in container that `thing` is an instance of, or None."""
    kind = type(thing)
    if not issubclass(kind, CONTAINERS):
        return None
    return next(base for base in CONTAINERS if issubclass(kind, base))


def contents(base: Any, container: Any) -> list[Any]:
    """What is in a container, past any methods of a subclass. A dict's keys come first."""
    if issubclass(base, dict):
        return [*base.keys(container), *base.values(container)]
    return [*base.__iter__(container)]


def has_contents(base: Any, container: Any, expected: list[Any]) -> bool:
    found = contents(base, container)
    if len(found) != len(expected):
        return False
    return all(map(is_, found, expected)) or all(map(same, found, expected))


def elements(source: Any) -> NDArray[Any]:
    """An array, or anything that converts to one. A PyTorch parameter must be detached first."""
    return np.ascontiguousarray(source.detach() if hasattr(type(source), "detach") else source)


def has_elements(source: Any, expected: NDArray[Any]) -> bool:
    """Whether an array still has the `expected` bits."""
    found = elements(source)
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    if found.nbytes < 1 << 16 or found.dtype.hasobject:
        return found.tobytes() == expected.tobytes()
    word = np.dtype(f"u{found.itemsize}" if found.itemsize in (2, 4, 8) else "u1")
    return bool((found.view(word) == expected.view(word)).all())
