"""`@jit`: trace a whole step once for each signature, and from then on only run its plan."""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

import uop_ir
from uop_tensor.engine.cache import Cache, spelling
from uop_tensor.engine.handle import Handle, state
from uop_tensor.engine.jit.captures import Reach
from uop_tensor.engine.jit.replay import Replay, map_leaves, status
from uop_tensor.engine.jit.trace import Trace
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings
    from uop_tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 128  # kept for one function
MOST_VARIANTS = 4  # of one signature: with a gradient waiting and without, for instance
ESCAPES_BEFORE_WARNING = 3  # state that is made on the first call escapes once, which is fine


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function of tensors, such as a whole training step, into one plan.

    Tensors and NumPy arrays among the arguments are data, and so are the tensors that the function
    captures, learning rates and the random state. Other arguments must be hashable, and each new
    value traces again. Any other Python value that it reads is frozen when it is traced;
    `UOP_JIT_CHECK=1` traces on every call and raises if that made a difference.
    """
    compiled = _Compiled(function)

    @functools.wraps(function)
    def call(*args: Any, **named: Any) -> Any:
        if state.symbolic:
            return function(*map(_as_data, args), **{k: _as_data(x) for k, x in named.items()})
        return compiled(args, named)

    return call


def _map_tuples(x: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(x, tuple):
        return change(x)
    items = [_map_tuples(item, change) for item in x]
    return type(x)(*items) if hasattr(x, "_fields") else tuple(items)


def _as_data(argument: Any) -> Any:
    return _map_tuples(
        argument, lambda x: Handle._concrete(x) if isinstance(x, np.ndarray | np.generic) else x
    )


def _hashes_by_identity(x: Any) -> bool:
    kind: Any = type(x)
    return kind.__hash__ is object.__hash__


class _Call:
    """A call's arguments, taken apart: its distinct tensors, and a key for all the rest."""

    __slots__ = ("key", "objects", "places", "tensors")

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.places: dict[int, int] = {}
        self.objects: list[object] = []  # those that count by identity
        self.key: list[Hashable] = []

    def add(self, x: Any, is_instance: bool = False) -> None:
        if isinstance(x, Handle):
            k = self.places.setdefault(id(x), len(self.tensors))
            if k == len(self.tensors):
                self.tensors.append(x)  # type: ignore[arg-type]
            self.key.append((k, x._value.type, status(x._value)))
        elif isinstance(x, tuple):
            self.key.append((type(x), len(x)))
            for item in x:
                self.add(item)
        elif is_instance or (x is not None and _hashes_by_identity(x)):
            self.objects.append(x)
            self.key.append(id(x))
        else:
            try:
                hash(x)
            except TypeError:
                raise TypeError(
                    f"jit: an argument of type {type(x).__name__} is not hashable. Pass a tuple, "
                    "a Tensor or a NumPy array"
                ) from None
            self.key.append((type(x), spelling(x)))  # the type tells 1 from 1.0 and True


class _Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "the function")
        self.replays: Cache[tuple[list[Replay], list[object]]] = Cache(MOST_SIGNATURES)
        self.escapes = 0

    def __call__(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        started, settings, call = perf_counter(), uop_ir.settings(), _Call()
        args = tuple([x if isinstance(x, Handle) else _as_data(x) for x in args])
        for k, x in enumerate(args):
            call.add(x, k == 0 and not isinstance(x, Handle) and self._is_method_of(x))
        for name in named:
            named[name] = _as_data(named[name])
            call.add(named[name])
        key = (settings, state.training, not state.no_grad, tuple(named), *call.key)
        entry = self.replays.get(key)
        for replay in entry[0] if entry else ():
            if (tensors := replay.outsiders_for(call.tensors)) is not None:
                if _checking():
                    self._check(replay, self._trace(call, args, named, settings)[0])
                return replay(tensors, settings.debug, started)
        replay, tensors = self._trace(call, args, named, settings)
        if replay.escaped or not replay.routes.hold():
            self._note_escape()
        else:
            valid = [x for x in (entry[0] if entry else ()) if x.routes.hold()]
            self.replays.put(key, ([replay, *valid][:MOST_VARIANTS], self._watch(call, key)))
        return replay(tensors, settings.debug, started)

    def _is_method_of(self, x: object) -> bool:
        return hasattr(getattr(type(x), self.name, None), "__wrapped__")

    def _watch(self, call: _Call, key: Hashable) -> list[object]:
        """A key holds ids, so it must go when their objects do, or else keep those alive."""
        replays = self.replays
        return [
            weakref.ref(x, lambda _: replays.discard(key)) if type(x).__weakrefoffset__ else x
            for x in call.objects
        ]

    def _trace(
        self, call: _Call, args: tuple[Any, ...], named: dict[str, Any], settings: Settings
    ) -> tuple[Replay, list[Tensor]]:
        roots = [self.function, *call.objects]
        roots += [x for x in (*args, *named.values()) if not isinstance(x, Handle | tuple)]
        trace, before = Trace(), Reach(roots)

        def stand_in(x: Any) -> Any:
            return trace.admit(x).stand_in if isinstance(x, Handle) else x  # type: ignore[arg-type]

        given = (*args, *named.values())
        trace.locals["takes numbers"] = any(type(x) in (int, float) for x in given)
        was_training = state.training
        state.trace, state.symbolic = trace, True
        try:
            args = _map_tuples(args, stand_in)
            result = self.function(*args, **{k: _map_tuples(x, stand_in) for k, x in named.items()})
            self._check_result(result)
        finally:
            state.trace, state.symbolic = None, False
        kept = Reach(roots)
        escaped = [x for x in trace.own.values() if x in kept]
        replay = Replay(trace, len(call.tensors), result, escaped, settings)
        if (training := state.training) != was_training:
            replay.effects.append(lambda: setattr(state, "training", training))
        replay.routes = before.routes_to(trace.outsiders[k].tensor for k in trace.captured)
        tensors = [x.grad_of.tensor._grad if x.grad_of else x.tensor for x in trace.outsiders]
        return replay, tensors  # type: ignore[return-value]

    def _check_result(self, result: Any) -> None:
        trace = state.trace
        assert trace is not None

        def check(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                trace.stand_in(leaf)  # type: ignore[arg-type]
            elif any(id(x) in trace.own for x in Reach([leaf]).objects.values()):
                raise JitError(
                    f"jit: {self.name} returned tensors inside a {type(leaf).__name__}. Return "
                    "them in a tuple, a list, a dict or a dataclass"
                )
            return leaf

        map_leaves(result, check)

    def _note_escape(self) -> None:
        """A step that stores a tensor outside, or moves one, does more than a replay could."""
        self.escapes += 1
        if self.escapes == ESCAPES_BEFORE_WARNING:
            warnings.warn(
                f"jit: {self.name} stores a tensor outside itself, so it is traced again on "
                "every call. Return the tensor, or assign() it to one that exists",
                RuntimeWarning,
                stacklevel=4,
            )

    def _check(self, old: Replay, new: Replay) -> None:
        if not old.agrees_with(new):
            raise JitError(
                f"UOP_JIT_CHECK: {self.name} now traces differently, so a Python value that it "
                "reads has changed. Pass that value as an argument, or hold it in a Tensor"
            )


def _checking() -> bool:
    return os.environ.get("UOP_JIT_CHECK", "0") not in ("", "0")
