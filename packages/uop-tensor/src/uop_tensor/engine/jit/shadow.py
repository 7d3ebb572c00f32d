"""Following the values on one frame's stack.

Python does not show a debugger the values on its stack. So a `Shadow` repeats the simple
instructions on a stack of its own:

    self.cfg["scale"] * x      self -> self.cfg -> self.cfg, "scale" -> 2.0 -> 2.0, x -> UNKNOWN

It thus knows that this line read the attribute `cfg` of that object and the key "scale" of that
dict, and nothing else. A value that it cannot work out is UNKNOWN. Where it cannot follow a value,
it tells `Reads` that the value is used, which errs on the side of guarding more.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
import re
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from uop_tensor.engine.handle import Handle
from uop_tensor.engine.jit.bytecode import actions_of
from uop_tensor.engine.jit.guards import MISSING, PLAIN, base_of, is_plain
from uop_tensor.engine.jit.lookup import find_in_class, own_attributes
from uop_tensor.engine.jit.modules import Kind, kind_of
from uop_tensor.engine.jit.reads import Reads, Role

UNKNOWN = MISSING
_LAYOUT = ("shape", "ndim", "dtype", "size")  # what an array can be asked with no element read
_GROWING = ("append", "appendleft", "extend")
_PACKS_ARGUMENTS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class Method(NamedTuple):
    """On a shadow's stack, `owner.name`, where the class has `function` under that name."""

    owner: Any
    name: str
    function: Any


class Shadow:
    """The top of one frame's stack. Whatever lies below is UNKNOWN."""

    def __init__(self, reads: Reads, frame: FrameType) -> None:
        self.reads = reads
        self.actions = actions_of(frame.f_code)
        self.stack: list[Any] = []
        self.role: Role = "read"  # of the next load
        self.counts = 0  # how many `+=` have loaded a count, and not yet stored it

    def step(self, frame: FrameType) -> None:
        for action, operand in self.actions.get(frame.f_lasti, ()):
            getattr(self, action)(frame, operand)
        self.role = "read"

    def raised(self, frame: FrameType) -> None:
        self.anything(frame, None)
        self.counts = 0

    def pop(self) -> Any:
        return self.stack.pop() if self.stack else UNKNOWN

    def pop_many(self, count: int) -> list[Any]:
        return [self.pop() for _ in range(count)][::-1]

    def use(self, *values: Any) -> Any:
        for value in values:
            if type(value) is Method:
                self.reads.use(value.owner)
                self.reads.use(value.function)
            elif type(value) not in PLAIN and value is not UNKNOWN:
                self.reads.use(value)
        return UNKNOWN

    # ---- The stack

    def anything(self, frame: FrameType, _: None) -> None:
        self.use(*self.stack)
        self.stack.clear()

    def constant(self, frame: FrameType, value: Any) -> None:
        self.stack.append(value)

    def drop(self, frame: FrameType, _: Any) -> None:
        if type(value := self.pop()) is Method:  # `add = log.append`: the variable hides its owner
            self.use(value)

    def copy(self, frame: FrameType, depth: int) -> None:
        self.stack.append(self.stack[-depth] if depth <= len(self.stack) else UNKNOWN)

    def swap(self, frame: FrameType, depth: int) -> None:
        items = self.pop_many(depth)
        items[0], items[-1] = items[-1], items[0]
        self.stack += items

    def compute(self, frame: FrameType, how: tuple[Any, int]) -> None:
        function, count = how
        self.stack.append(self.computed(function, self.pop_many(count)))

    def computed(self, function: Any, operands: list[Any]) -> Any:
        if function and all(map(is_plain, operands)):
            with contextlib.suppress(TypeError, ValueError, ArithmeticError, LookupError):
                return function(*operands)
        for x in operands:
            if type(x) is SimpleNamespace:  # it compares and prints its attributes in C
                self.use(self.attribute_of(x, "__dict__"))
        return self.use(*operands)

    def build_tuple(self, frame: FrameType, count: int) -> None:
        self.compute(frame, (lambda *items: items, count))

    def build_slice(self, frame: FrameType, count: int) -> None:
        self.compute(frame, (slice, count))

    def build_string(self, frame: FrameType, count: int) -> None:
        self.compute(frame, (lambda *parts: "".join(parts), count))

    # ---- Variables

    def counting(self, frame: FrameType, _: None) -> None:
        self.role = "count"

    def loaded(self, value: Any) -> None:
        """Push what a load gave. A count stays UNKNOWN, since nothing may depend on it."""
        if self.role == "count" and type(value) is int:
            self.counts, value = self.counts + 1, UNKNOWN
        self.stack.append(value)

    def storing(self) -> Role:
        role: Role = "count" if self.counts else "set"
        self.counts = 0
        return role

    def variable(self, frame: FrameType, name: str) -> None:
        self.stack.append(frame.f_locals.get(name, UNKNOWN))

    def name(self, frame: FrameType, name: str) -> None:
        is_local = frame.f_locals is not frame.f_globals and name in frame.f_locals
        (self.variable if is_local else self.global_)(frame, name)

    def enclosed(self, frame: FrameType, name: str) -> None:
        value = frame.f_locals.get(name, MISSING)
        self.reads.enclosed(frame.f_code, name, value, self.role)
        self.loaded(value)

    def set_enclosed(self, frame: FrameType, name: str) -> None:
        self.use(self.pop())
        self.reads.enclosed(frame.f_code, name, frame.f_locals.get(name, MISSING), self.storing())

    def global_(self, frame: FrameType, name: str) -> None:
        value = self.reads.entry(frame.f_globals, name, name, self.role)
        if value is MISSING and (value := frame.f_builtins.get(name, MISSING)) is super:
            # What follows looks for an attribute of the first argument, further up its classes.
            self.use(*[frame.f_locals.get(x) for x in frame.f_code.co_varnames[:1]])
        self.loaded(value)

    def set_global(self, frame: FrameType, name: str) -> None:
        self.use(self.pop())
        self.reads.entry(frame.f_globals, name, name, self.storing())

    def import_(self, frame: FrameType, name: str) -> None:
        self.anything(frame, None)
        self.use(
            sys.modules.get(name), sys.modules.get(f"{frame.f_globals.get('__package__')}.{name}")
        )

    # ---- Attributes

    def attribute(self, frame: FrameType, name: str) -> None:
        self.loaded(self.attribute_of(self.pop(), name, self.role))

    def attribute_of(self, owner: Any, name: str, role: Role = "read") -> Any:
        kind, reads = type(owner), self.reads
        if owner is UNKNOWN or kind is Method or kind in weakref.ProxyTypes:
            self.use(owner)
            reads.attribute_of_any(name)
            return UNKNOWN
        if name in _LAYOUT and kind is np.ndarray and reads.is_outside(owner):
            return reads.fact(owner, name, partial(getattr, owner, name))
        if name in _LAYOUT and name != "size" and issubclass(kind, Handle):
            return getattr(owner, name)  # a tensor's never changes
        if kind is str and name == "format" and re.search(r"{\w*\.", owner):  # as in "{0.rate}"
            reads.reflect()
        if id(owner) in reads.files and name.startswith("read"):
            reads.streams.append(reads.name_of(owner))
        if name == "__dict__" and (table := own_attributes(owner)) is not None:
            return reads.see(table, reads.name_of(owner)) if reads.is_outside(owner) else table
        hooked = type(find_in_class(kind, "__getattribute__")) is FunctionType
        value, on_class = reads.attribute(owner, name, "read" if hooked else role)
        if hooked or value is MISSING:  # a method of the class will run
            reads.methods(kind)
            return self.use(value, owner if kind is not ModuleType else None)
        if not on_class or not hasattr(type(value), "__get__"):
            return value
        if issubclass(kind, type):
            return value if type(value) is FunctionType else self.use(value, owner)
        if type(value) is FunctionType or (callable(value) and base_of(owner)):
            return Method(owner, name, value)
        # Some other descriptor. If it runs Python that is watched, the owner is not lost to sight.
        getter = value.fget if type(value) is property else find_in_class(type(value), "__get__")
        return self.use(value, None if _is_watched(getter) else owner)

    def reflect(self, frame: FrameType, _: None) -> None:
        self.reads.reflect()

    def set_attribute(self, frame: FrameType, name: str) -> None:
        value, owner = self.pop_many(2)
        self.use(value)
        self.change_attribute(owner, name, self.storing())

    def delete_attribute(self, frame: FrameType, name: str) -> None:
        self.change_attribute(self.pop(), name, "read")

    def change_attribute(self, owner: Any, name: str, role: Role) -> None:
        if owner is UNKNOWN:
            self.reads.attribute_of_any(name, changing=True)
            return
        # Where a method of the class does the storing, a replay could not do the same.
        if type(find_in_class(type(owner), "__setattr__")) is FunctionType:
            self.reads.methods(type(owner))
            role = "read"
        found, on_class = self.reads.attribute(owner, name, role)
        if on_class and hasattr(type(found), "__set__"):
            self.use(found)

    # ---- Items

    def item(self, frame: FrameType, _: None) -> None:
        holder, key = self.pop_many(2)
        self.loaded(self.item_of(holder, key, "__getitem__", self.role))

    def set_item(self, frame: FrameType, _: None) -> None:
        value, holder, key = self.pop_many(3)
        self.use(value)
        self.item_of(holder, key, "__setitem__", self.storing())

    def contains(self, frame: FrameType, _: Any) -> None:
        key, holder = self.pop_many(2)
        if base_of(holder) and issubclass(type(holder), dict):
            self.item_of(holder, key, "__contains__", "read")
        else:
            self.use(key, holder)
        self.stack.append(UNKNOWN)

    def item_of(self, holder: Any, key: Any, method: str, role: Role) -> Any:
        kind, reads = type(holder), self.reads
        if _is_watched(find_in_class(kind, method)):
            reads.methods(kind)
            return self.use(key)
        if is_plain(holder):
            return self.computed(operator.getitem, [holder, key])
        if (
            not (is_plain(key) and reads.is_outside(holder))
            or kind_of(kind.__module__) is Kind.HANDED
        ):
            return self.use(holder, key)
        name = f"{reads.name_of(holder)}[{key!r}]"
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if issubclass(kind, dict):
                # An ordered dict keeps a list beside its table, which a plain store would miss.
                value = reads.entry(
                    holder, key, name, "read" if issubclass(kind, OrderedDict) else role
                )
                if value is MISSING and method == "__getitem__" and hasattr(kind, "__missing__"):
                    return self.use(holder)
                return value
            if issubclass(kind, list) and type(key) is int:
                return reads.element(holder, key, role)
            if issubclass(kind, tuple) and type(key) is int:
                return reads.see(holder[key], name)
            if kind in (np.ndarray, np.memmap) and method == "__getitem__":
                if isinstance(piece := holder[key], np.ndarray) and piece.base is not None:
                    return reads.see(piece, name)  # a view, so it changes with the whole
                if isinstance(piece, np.number):
                    return reads.fact(holder, repr(key), partial(holder.__getitem__, key))
        return self.use(holder)

    def truth(self, frame: FrameType, _: Any) -> None:
        self.measure(self.pop(), bool)
        self.stack.append(UNKNOWN)

    def measure(self, value: Any, function: Callable[[Any], Any]) -> Any:
        """`len` or `bool` of a container or an array, which reads none of its items."""
        kind = type(value)
        is_array = kind is np.ndarray and function is len and value.ndim
        has_length = is_array or kind in (list, dict, deque, set)
        if kind is tuple or kind in PLAIN:
            with contextlib.suppress(TypeError):
                return function(value)
        elif has_length and self.reads.is_outside(value):
            return self.reads.fact(value, function, partial(function, value))
        return self.use(value)

    # ---- Calls

    def call(self, frame: FrameType, count: int) -> None:
        callee, *args = self.pop_many(count + 1)
        self.stack.append(self.result_of(frame, callee, args))

    def result_of(self, frame: FrameType, callee: Any, args: list[Any]) -> Any:
        first = args[0] if args else UNKNOWN
        if (callee is getattr or callee is hasattr) and args[1:] and type(args[1]) is str:
            value = self.attribute_of(first, args[1])
            self.use(*args[2:])
            return value if callee is getattr else UNKNOWN
        if callee is setattr and args[1:] and type(args[1]) is str:
            self.change_attribute(first, args[1], "set")
            return self.use(*args[2:])
        if callee is vars and first is not UNKNOWN:
            return self.attribute_of(first, "__dict__")
        if callee is globals:
            return self.reads.see(frame.f_globals, "globals()")
        if callee is next and id(first) in self.reads.files:
            self.reads.streams.append(self.reads.name_of(first))
        if callee is importlib.import_module and type(first) is str:
            return sys.modules.get(first, UNKNOWN)
        if callee is dict:
            self.read_table(first)
        if callee is len:
            return self.measure(first, len)
        if callee is str:
            return self.computed(str, args)
        if callee is isinstance or callee is callable or callee is id:
            return UNKNOWN
        if type(callee) is Method and type(callee.function) is not FunctionType:
            return self.result_of_container(callee, args)
        function = callee.function if type(callee) is Method else callee
        if type(function) is MethodType:
            function = function.__func__
        elif type(function) is not FunctionType and callee is not UNKNOWN:
            self.reads.methods(type(callee))
            function = find_in_class(type(callee), "__call__")
        if not _is_watched(function):
            return self.use(callee, *args)
        # The callee has a shadow of its own, which will find these among its variables.
        packed = function.__code__.co_flags & _PACKS_ARGUMENTS
        return self.use(*[x for x in args if packed or type(x) is Method])

    def result_of_container(self, method: Method, args: list[Any]) -> Any:
        owner, name, _ = method
        if name in _GROWING and self.reads.is_outside(owner):
            self.reads.grow(owner)
            return self.use(*args)
        if name == "get" and args and issubclass(type(owner), dict):
            self.use(*args[1:])
            return self.item_of(owner, args[0], "get", "read")
        self.read_table(owner)
        return self.use(owner, *args)

    def read_table(self, table: Any) -> None:
        """C reads all of a dict. Using it would not guard an optimizer's, whose rates are data."""
        if issubclass(type(table), dict) and self.reads.is_outside(table):
            self.reads.whole(table)


def _is_watched(function: Any) -> bool:
    if type(function) is not FunctionType:
        return False
    return kind_of(function.__globals__.get("__name__")) is Kind.WATCHED
