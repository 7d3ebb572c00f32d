"""Looking into Python's objects without running any of their code."""

from __future__ import annotations

import _random
import array
import threading
import weakref
from types import BuiltinFunctionType, CellType, MemberDescriptorType
from typing import Any

import numpy as np

from uop_tensor.engine.jit.guards import MISSING
from uop_tensor.engine.jit.modules import Kind, kind_of

# By module or class, how the names of such functions begin.
_STREAMS: dict[str, tuple[str, ...]] = {
    "time": ("time", "monotonic", "perf_counter", "process_time"),
    "datetime": ("now", "today"),
    "posix": ("urandom",),
    "torch": ("rand", "normal", "bernoulli", "multinomial"),
}


def is_built_in(cls: type) -> bool:
    """Whether a class is written in C, so that its attributes never change."""
    return bool(cls.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


def is_watched_class(cls: type) -> bool:
    # A class that `exec` makes, in globals with no name, claims to be from "builtins".
    watched = cls.__module__ == "builtins" or kind_of(cls.__module__) is Kind.WATCHED
    return watched and not is_built_in(cls)


def find_in_class(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def own_attributes(thing: object) -> dict[str, Any] | None:
    kind = threading.local if issubclass(type(thing), threading.local) else object
    try:
        table = kind.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return table if isinstance(table, dict) else None


def slot_contents(descriptor: MemberDescriptorType, owner: object) -> Any:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return MISSING


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def referent(weak: Any) -> Any:
    """What a weak reference or a proxy stands for, or None if that is gone."""
    if type(weak) not in weakref.ProxyTypes:
        return weakref.ref.__call__(weak)
    try:
        return weak.__sizeof__.__self__  # a proxy gives its object's methods, bound to the object
    except (AttributeError, ReferenceError):
        return None


def is_array(kind: type) -> bool:
    """Whether this is an array whose elements are out of sight: NumPy's, or another library's."""
    if issubclass(kind, np.ndarray | bytearray | memoryview | array.array):
        return True
    convert = find_in_class(kind, "__array__")
    if convert is MISSING or issubclass(kind, np.generic):
        return False
    return kind_of(getattr(convert, "__module__", "numpy")) is not Kind.WATCHED


def is_random_generator(kind: type) -> bool:
    """Whether this is one of Python's or of NumPy's, whose module is too slow to import here."""
    if issubclass(kind, _random.Random):
        return True
    names = ("Generator", "RandomState")
    return any(x.__name__ in names and x.__module__.startswith("numpy.") for x in kind.__mro__)


def is_stream(function: BuiltinFunctionType) -> bool:
    """Whether a function written in C is known to read a clock, or to draw from hidden state."""
    home = function.__module__ or getattr(function.__self__, "__name__", "")
    return function.__name__.startswith(_STREAMS.get(home, ()))
