"""The Python state that a function read while it was traced, and what it did to that state.

Everything that a function can get hold of was either made inside it, or came from *outside* through
a chain of reads that starts at its arguments, its globals or its closure. Each such read is of a
*place*, such as one key of a dict or one attribute of an object, and becomes a guard.

An outside object may also go where it cannot be followed: into C code, say. It is then *used*. All
of a used container or array is guarded. Any other used object might turn up again anywhere, so when
an attribute is read of who knows what, it is guarded on every used object that has it.
"""

from __future__ import annotations

import _io
import contextlib
import copy
import gc
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Literal

import numpy as np

from uop_tensor.engine.handle import Handle
from uop_tensor.engine.jit.guards import (
    MISSING,
    PLAIN,
    Guard,
    base_of,
    contents,
    elements,
    has_contents,
    has_elements,
    is_plain,
)
from uop_tensor.engine.jit.lookup import (
    cell_contents,
    find_in_class,
    is_array,
    is_built_in,
    is_random_generator,
    is_stream,
    is_watched_class,
    own_attributes,
    referent,
    slot_contents,
)
from uop_tensor.engine.jit.modules import Kind, kind_of

# What the function did with a place. It may have set it without reading it first, or only have
# added to it, as in `self.calls += 1`. A replay can do those two itself.
Role = Literal["read", "set", "count"]

# These can reach any attribute of the object that they are given.
_REFLECTIVE = {
    *map(id, (getattr, hasattr, setattr, delattr, vars, dir, copy.copy, copy.deepcopy)),
    *map(id, (operator.attrgetter, operator.methodcaller)),
    *map(id, (object.__getattribute__, object.__setattr__)),
}


@dataclass
class Place:
    name: str
    holder: Any
    get: Callable[[], Any]
    put: Callable[[Any], None]
    first: Any  # what it held before the function touched it
    role: Role

    def now(self) -> Any:
        try:
            return self.get()
        except (LookupError, ValueError):  # a list has shrunk, or a cell was emptied
            return MISSING


class Reads:
    def __init__(self) -> None:
        self.outside: dict[int, object] = {}
        self.places: dict[tuple[int, Hashable], Place] = {}
        self.facts: dict[tuple[int, Hashable], Guard] = {}  # guards on more than one place
        self.used: dict[int, object] = {}
        self.logs: dict[int, Any] = {}  # by id, the lists that were appended to
        self.streams: list[str] = []  # the names of what gives something new each time
        self.files: dict[int, object] = {}
        self.handed: dict[int, object] = {}  # what was given to an optimizer and its like
        self._before: dict[int, list[Any]] = {}  # by id, what a container held at first
        self._names: dict[int, str] = {}
        self._cells: dict[tuple[CodeType, str], list[CellType]] = defaultdict(list)
        self._searched: dict[tuple[str, bool], int] = {}  # how many of `used`, for each name
        self._classes: set[int] = set()  # by id, those whose special methods are guarded
        self._codes: set[int] = set()  # by id, the code whose closures are known
        self._reflective = False

    # ---- Objects

    def see(self, thing: Any, name: str) -> Any:
        """Note that `thing` comes from outside, where it goes by `name`."""
        kind = type(thing)
        if kind in PLAIN or thing is MISSING or id(thing) in self.outside:
            return thing
        self._names[id(thing)] = name
        if issubclass(kind, _io._IOBase):  # writing is a side effect, and `shadow` notes reading
            self.files[id(thing)] = thing
            return thing
        self.outside[id(thing)] = thing
        if kind is FunctionType:
            self._see_function(thing, name)
        elif kind is MethodType:
            self.see(thing.__func__, name)
            watched = kind_of(getattr(thing, "__module__", "")) is Kind.WATCHED
            (self.see if watched else self.see_and_use)(thing.__self__, "self")
        elif is_random_generator(kind):
            self.streams.append(name)
        elif not issubclass(kind, type) and is_watched_class(kind):
            self.fact(thing, "class", partial(type, thing))
        return thing

    def see_callable(self, thing: Any, name: str) -> None:
        """`thing` is about to be called, by code that is not watched."""
        kind = type(self.see(thing, name))
        if is_built_in(kind) and kind not in (FunctionType, MethodType):
            self.use(thing)
        else:
            self.methods(kind)

    def _see_function(self, function: FunctionType, name: str) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if kind_of(function.__globals__.get("__name__")) is not Kind.WATCHED:
            for cell in cells.values():  # a decorator's wrapper, which calls what is in its closure
                if callable(inner := cell_contents(cell)):
                    self.see_callable(inner, name)
            return
        codes = [function.__code__]
        for code in codes:
            codes += [x for x in code.co_consts if isinstance(x, CodeType)]
            self._codes.add(id(code))
            for variable in cells.keys() & code.co_freevars:
                self._cells[code, variable].append(cells[variable])
        for part in ("__code__", "__defaults__"):  # a notebook's autoreload swaps these
            if getattr(function, part):
                self.fact(function, part, partial(getattr, function, part))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self.see(default, f"a default of {name}")

    def enter(self, code: CodeType) -> None:
        """`code` begins to run. A closure that came through unwatched code must be searched for."""
        if id(code) not in self._codes and set(code.co_freevars) - {"__class__"}:
            for holder in gc.get_referrers(code):
                if type(holder) is FunctionType:
                    self.see(holder, code.co_name)
        self._codes.update(map(id, (code, *code.co_consts)))  # what it defines is its own

    def is_outside(self, thing: object) -> bool:
        return id(thing) in self.outside or issubclass(type(thing), type | ModuleType)

    def name_of(self, thing: Any) -> str:
        return self._names.get(id(thing)) or str(getattr(thing, "__name__", "an object"))

    def see_and_use(self, thing: Any, name: str) -> None:
        self.use(self.see(thing, name))

    def use(self, thing: Any) -> None:
        """`thing` goes to code that is not watched, which may read all that is in it."""
        if id(thing) in _REFLECTIVE or type(thing) in (operator.attrgetter, operator.methodcaller):
            self.reflect()
        todo = [thing] if type(thing) not in PLAIN and self.is_outside(thing) else []
        while todo:
            if id(thing := todo.pop()) not in self.used and not issubclass(type(thing), Handle):
                self.used[id(thing)], name = thing, self.name_of(thing)
                inside = [x for x in self._guard_inside(thing, name) if type(x) not in PLAIN]
                todo += [self.see(x, name) for x in inside]

    def _guard_inside(self, thing: Any, name: str) -> list[Any]:
        """Guard what C code could read of `thing`. Gives the objects that it could find there."""
        kind = type(thing)
        self.methods(thing if issubclass(kind, type) else kind)
        if kind_of(kind.__module__) is Kind.HANDED:
            self.handed[id(thing)] = thing
            return []
        inside = []
        if self._reflective and not issubclass(kind, ModuleType | type | FunctionType):
            inside = self._all_attributes(thing)
        if base := base_of(thing):
            if base not in (tuple, frozenset):
                self.whole(thing)
            return inside + self._first_contents(thing)
        if is_array(kind):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it does not convert
                if not (kind is np.ndarray and thing.base is None and not thing.flags.writeable):
                    saved = elements(thing).copy()
                    self.fact(thing, "contents", partial(has_elements, thing, saved))
        elif issubclass(kind, (weakref.ref, *weakref.ProxyTypes)):
            inside.append(referent(thing))
        elif not is_built_in(kind):
            pass  # its methods are Python, and are watched when they run
        elif hasattr(kind, "__next__") or (kind is BuiltinFunctionType and is_stream(thing)):
            self.streams.append(name)
        elif kind is ContextVar:
            inside.append(self.fact(thing, "value", partial(thing.get, MISSING)))
        elif kind is BuiltinFunctionType:
            inside += [] if isinstance(thing.__self__, ModuleType) else [thing.__self__]
        elif kind not in (type, FunctionType, MethodType, ModuleType, SimpleNamespace):
            inside += gc.get_referents(thing)  # a partial, a property, a view of a dict, ...
        return inside

    def whole(self, container: Any) -> None:
        self.facts[id(container), "contents"] = self._unchanged(container)

    def _first_contents(self, container: Any) -> list[Any]:
        """This is also called before each change, since the whole may be read afterwards."""
        if id(container) not in self._before:
            self._before[id(container)] = contents(base_of(container), container)
        return self._before[id(container)]

    def _unchanged(self, container: Any) -> Guard:
        items = self._first_contents(container)
        read = partial(has_contents, base_of(container), container, items)
        return Guard(self.name_of(container), read, True, items)

    def grow(self, log: Any) -> None:
        """`log` is appended to. Unless it is also read, that is a side effect like `print`."""
        self._first_contents(log)
        self.logs[id(log)] = log

    def methods(self, cls: type) -> None:
        """Guard the methods that Python calls without naming them, such as `__call__`."""
        for base in cls.__mro__:
            if id(base) not in self._classes and is_watched_class(base):
                self._classes.add(id(base))
                for name, method in list(vars(base).items()):
                    if name.startswith("__") and isinstance(method, FunctionType):
                        self.class_attribute(base, name)

    def reflect(self) -> None:
        """From now on, any attribute of any used object may be read."""
        if not self._reflective:
            self._reflective, used, self.used = True, self.used, {}
            for thing in used.values():
                self.use(thing)

    def _all_attributes(self, thing: object) -> list[Any]:
        classes = [x for x in type(thing).__mro__ if is_watched_class(x)]
        names = [name for cls in classes for name in vars(cls) if not name.startswith("__")]
        return [own_attributes(thing), *[self.attribute(thing, name)[0] for name in names]]

    # ---- Places

    def fact(self, thing: object, about: Hashable, read: Callable[[], Any]) -> Any:
        """Guard that `read()`, which says something about `thing`, stays as it is."""
        if (id(thing), about) not in self.facts:
            self.facts[id(thing), about] = Guard(self.name_of(thing), read, read())
        return self.facts[id(thing), about].expected

    def assume(self, read: Callable[[], Any]) -> Any:
        """The same, for code that is not watched and so says for itself what it depends on."""
        name = "a setting of the optimizer"
        return self.see(self.fact(self.see(read, name), "answer", read), name)

    def _touch(
        self, holder: Any, key: Any, name: str, get: Callable[[], Any], put: Any, role: Role
    ) -> Any:
        value = get()
        if role == "count" and type(value) is not int:
            role = "read"
        if role != "read" and base_of(holder):
            self._first_contents(holder)
        place = self.places.get((id(holder), key))
        if place is None:
            self.places[id(holder), key] = Place(name, holder, get, put, value, role)
        elif place.role == "count" and role != "count":
            place.role = "read"
        elif place.role == "set" and role != "set":
            return value  # the function's own work, and so not from outside
        return value if role == "set" else self.see(value, name)

    def entry(self, table: dict[Any, Any], key: Any, name: str, role: Role = "read") -> Any:
        get, put = partial(dict.get, table, key, MISSING), partial(dict.__setitem__, table, key)
        return self._touch(table, key, name, get, put, role)

    def element(self, items: list[Any], index: int, role: Role) -> Any:
        get, put = partial(list.__getitem__, items, index), partial(list.__setitem__, items, index)
        if index < 0:  # so that one element is never two places
            self.fact(items, len, partial(list.__len__, items))
        name = f"{self.name_of(items)}[{index}]"
        return self._touch(items, index % len(items), name, get, put, role)

    def enclosed(self, code: CodeType, name: str, value: Any, role: Role) -> None:
        """A running frame does not give its cells, so they are found by what they hold."""
        cells = {id(x): x for x in self._cells.get((code, name), ()) if cell_contents(x) is value}
        for cell in cells.values():
            get, put = (partial(f, cell, "cell_contents") for f in (getattr, setattr))
            get = partial(cell_contents, cell) if value is MISSING else get
            self._touch(cell, name, name, get, put, role if len(cells) == 1 else "read")

    def class_attribute(self, cls: type, name: str, role: Role = "read") -> Any:
        """What `cls` or its bases hold under `name`. Each class that is asked is guarded."""
        for base in cls.__mro__:
            value = vars(base).get(name, MISSING)
            if not is_built_in(base):
                get, put = partial(vars(base).get, name, MISSING), partial(setattr, base, name)
                asked = role if base is cls else "read"
                self._touch(base, name, f"{base.__name__}.{name}", get, put, asked)
            if value is not MISSING or role == "set":
                return value
        return MISSING

    def attribute(self, owner: Any, name: str, role: Role = "read") -> tuple[Any, bool]:
        """Look up `owner.name` as Python does, but run no code of the user's.

        Gives what was found, and whether that was on a class, where it may be a descriptor.
        """
        kind, outside = type(owner), self.is_outside(owner)
        inherited = find_in_class(kind, name)
        is_data_descriptor = hasattr(type(inherited), "__set__")
        if issubclass(kind, type) and not is_data_descriptor:
            value = self.class_attribute(owner, name, role)
            return self.class_attribute(kind, name) if value is MISSING else value, True
        label = f"{self.name_of(owner)}.{name}" if outside else name
        if type(inherited) is MemberDescriptorType and not is_built_in(kind):  # a slot
            get, put = partial(slot_contents, inherited, owner), partial(inherited.__set__, owner)
            return self._touch(owner, name, label, get, put, role) if outside else get(), False
        table = own_attributes(owner)
        if is_data_descriptor or table is None:
            return self.class_attribute(kind, name), True
        if outside and issubclass(kind, threading.local):  # each thread has a table of its own
            get = partial(getattr, owner, name, MISSING)
            self._touch(owner, name, label, get, partial(setattr, owner, name), role)
        elif outside and not (issubclass(kind, Handle) and inherited is not MISSING):
            self.entry(table, name, label, role)
        if name in table or role == "set":
            return table.get(name, MISSING), False
        return self.class_attribute(kind, name), True

    def attribute_of_any(self, name: str, changing: bool = False) -> None:
        """An attribute is read or changed on an unknown object. It may be any that was used."""
        candidates = list(self.used.values())[self._searched.get((name, changing), 0) :]
        self._searched[name, changing] = len(self.used)
        if find_in_class(Handle._concrete, name) is not MISSING:
            self.class_attribute(Handle._concrete, name)
        for owner in candidates:
            cls: Any = owner if issubclass(type(owner), type) else type(owner)
            found = [base for base in cls.__mro__ if name in vars(base)]
            if found or changing or name in (own_attributes(owner) or ()):
                if name == "__dict__":
                    self.see_and_use(own_attributes(owner), self.name_of(owner))
                self.use(self.attribute(owner, name)[0])
                for base in found:  # `super()` may skip to any of them
                    self.use(self.class_attribute(base, name))

    # ---- The outcome

    def outcome(self) -> tuple[list[Guard], list[Callable[[], Callable[[], None]]]]:
        """The guards, and the stores that a replay must make. Each is prepared, and then made."""
        read = {holder for holder, _ in (*self.facts, *self.places)}
        guards = [self._unchanged(log) for holder, log in self.logs.items() if holder in read]
        guards += [guard for (holder, _), guard in self.facts.items() if holder not in self.logs]
        stores: list[Callable[[], Callable[[], None]]] = []
        for place in [x for x in self.places.values() if id(x.holder) not in self.logs]:
            guard, last = Guard(place.name, place.get, place.first), place.now()
            if place.role == "count" and type(last) is int:
                stores.append(partial(_counted, place.get, place.put, last - place.first))
            elif place.role != "set":
                guards.append(guard)
            elif is_plain(last) or self.is_outside(last):
                stores.append(partial(partial, place.put, last))
            else:  # a new object, which a replay could not make; it may only leave it there
                guards.append(guard._replace(expected=last))
        return guards, stores

    def stored(self) -> list[Any]:
        """The objects that the function has left outside itself, as far as that was seen."""
        found = [x for place in self.places.values() if (x := place.now()) is not place.first]
        for holder, log in self.logs.items():
            found += contents(base_of(log), log)[len(self._before[holder]) :]
        return found


def _counted(get: Callable[[], Any], put: Callable[[Any], None], amount: int) -> Callable[[], None]:
    return partial(put, get() + amount)
