"""`@jit`: find a trace that fits the call, or make one; then run its plan.

A trace fits if the call has its signature (`arguments`), and if all the Python state that the
function read is still as it was (`guards`).
"""

from __future__ import annotations

import functools
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Hashable
from time import perf_counter
from types import FunctionType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

import uop_ir
from uop_tensor.engine.cache import Cache
from uop_tensor.engine.handle import Handle, state
from uop_tensor.engine.jit.arguments import Arguments, Substitution
from uop_tensor.engine.jit.captures import Reach
from uop_tensor.engine.jit.guards import Guard, Guards
from uop_tensor.engine.jit.replay import Replay
from uop_tensor.engine.jit.trace import Trace
from uop_tensor.engine.jit.trees import map_leaves
from uop_tensor.engine.jit.watch import Watcher
from uop_tensor.engine.jit.wrapper import Jitted
from uop_tensor.engine.realize import realize
from uop_tensor.engine.value import Value
from uop_tensor.errors import JitError

if TYPE_CHECKING:
    from uop_ir import Settings

P = ParamSpec("P")
R = TypeVar("R")

MOST_SIGNATURES = 1024  # kept for one function. Each new shape is one
MOST_VARIANTS = 4  # of one signature: with a flag on and off, for instance
ESCAPES_BEFORE_WARNING = 3  # state that is made on the first call escapes once, which is fine
RETRACES_BEFORE_WARNING = 100  # in a row. They give the right values, and only cost time

# Each miss in `os.environ` raises inside, so on POSIX its plain dict is asked first.
_ENVIRONMENT = getattr(os.environ, "_data", None) if os.name == "posix" else None


def jit(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function of tensors, such as a whole training step, into one plan.

    Tensors and arrays among the arguments are data, and so are the tensors that the function
    captures, learning rates and the random state. A new value of another argument traces again. So
    does a change in any Python state that the function read: an attribute, a global, a helper.
    """
    compiled = _Compiled(function)

    def call(*args: Any, **named: Any) -> Any:
        if state.symbolic:
            return _call_inline(function, args, named)
        return compiled.call(args, named)

    if isinstance(function, FunctionType):
        return functools.wraps(function)(call)
    return Jitted(function, call, jit)


def _call_inline(function: Callable[..., Any], args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """One jitted function inside another is part of the outer one's trace."""

    def as_data(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(as_data, x))
        if not isinstance(x, np.ndarray | np.generic):
            return x
        tensor = Handle._concrete(x, uop_ir.dtypes.f64 if x.dtype == np.float64 else None)
        if isinstance(state.trace, Trace):
            return state.trace.precision.argument(tensor, x)
        return Handle._concrete(x)

    return function(*map(as_data, args), **{name: as_data(x) for name, x in named.items()})


class _Compiled:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.replays: Cache[list[Replay]] = Cache(MOST_SIGNATURES)
        self.untraceable: Cache[bool] = Cache(MOST_SIGNATURES)  # where data decides a shape
        self.any_array = True  # until the function turns out to need such an object as it is
        self.escapes = self.retraces = 0

    def call(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        settings = uop_ir.settings(quick=True)
        started = perf_counter() if settings.debug else 0.0
        key: list[Any] = [settings, state.training, not state.no_grad]
        # Most calls have only tensors, by position. They need no `Arguments`.
        places: dict[Handle, int] = {}
        only_tensors = not named
        for x in args:
            if not isinstance(x, Handle):
                only_tensors = False
                break
            value = x._value
            key.append(places.setdefault(x, len(places)))
            key.append(value.type)
            key.append(2 if value.leaf else value.tracked)
        if only_tensors:
            given, arguments = None, [*places]
        else:
            given = self._take_apart(args, named)
            key[3:], arguments = given.key, given.tensors
        signature = tuple(key)
        for replay in self.replays.young.get(signature) or self.replays.get(signature) or ():
            if (tensors := replay.outsiders_for(arguments)) is not None:
                if (_ENVIRONMENT is None or b"UOP_JIT_CHECK" in _ENVIRONMENT) and _checking():
                    return self._check(replay, args, named, settings)
                self.retraces = 0
                return replay.run(tensors, settings.debug, started, replay.stores)
        if self.untraceable.get(signature):
            return self._call_plainly(args, named)
        given = given or self._take_apart(args, named)
        try:
            replay, tensors, streams = self._trace(given, args, named, settings)
        except (JitError, AttributeError, TypeError) as error:
            if all(isinstance(x, np.ndarray | np.generic) for x in given.arrays.values()):
                raise
            return self._call_with_objects(args, named, error)
        if streams is not None:
            self._keep(signature, given, replay, streams)
        elif not given.arrays:
            self.untraceable.put(signature, True)
        return replay.run(tensors, settings.debug, started, ())

    def _call_plainly(self, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """A trace that serves only one call is slower than none."""
        result, values = self.function(*args, **named), list[Value]()
        map_leaves(result, lambda x: values.append(x._value) if isinstance(x, Handle) else x)
        realize(values)
        return result

    def _call_with_objects(
        self, args: tuple[Any, ...], named: dict[str, Any], error: Exception
    ) -> Any:
        """The function may need another library's array as it is: for a table's columns, say."""
        self.any_array = False
        try:
            return self.call(args, named)
        except (JitError, AttributeError, TypeError):
            self.any_array = True
            raise error from None

    def _take_apart(self, args: tuple[Any, ...], named: dict[str, Any]) -> Arguments:
        given = Arguments(tuple(named), self.any_array)
        for k, x in enumerate((*args, *named.values())):
            if k == 0 and args and not isinstance(x, Handle) and self._is_method_of(x):
                given.add_object(x)
            else:
                given.add(x)
        return given

    def _is_method_of(self, x: object) -> bool:
        return hasattr(getattr(type(x), self.name, None), "__wrapped__")

    def _trace(
        self, given: Arguments, args: tuple[Any, ...], named: dict[str, Any], settings: Settings
    ) -> tuple[Replay, list[Handle], list[str] | None]:
        """Also gives the outsiders, and the names of the streams that it drew from.

        Those are None if data decided a shape, so that the trace holds for this call alone.
        """
        trace, was_training = Trace(may_peek=True), state.training

        def stand_in(place: int) -> Handle:
            tensor: Handle = trace.admit(given.tensors[place]).stand_in
            if place in given.arrays:
                return trace.precision.argument(tensor, given.arrays[place])
            return tensor

        try:
            state.trace, state.symbolic = trace, True
            substitute = Substitution(given, stand_in)
            args, named = tuple(map(substitute, args)), {k: substitute(x) for k, x in named.items()}
            trace.locals["takes numbers"] = any(type(x) in (int, float) for x in substitute.leaves)
            watcher = Watcher((type(x).__name__, x) for x in substitute.leaves)
            trace.assume = watcher.reads.assume
            result = watcher.run(self.function, *args, **named)
            self._check_arguments(substitute)
            self._check_result(trace, result)
        finally:
            state.trace, state.symbolic = None, False
        reach = Reach([self.function, *substitute.leaves, *watcher.reads.stored()])
        escaped = [x for x in trace.own.values() if x in reach]
        replay = Replay(trace, len(given.tensors), result, escaped, settings)
        if (training := state.training) != was_training:
            replay.effects.append(functools.partial(setattr, state, "training", training))
        if trace.has_peeked:
            return replay, trace.tensors(), None
        guards, replay.stores = watcher.reads.outcome()
        replay.guards = Guards([*guards, *_unwatched_routes(trace, watcher, reach)])
        return replay, trace.tensors(), watcher.reads.streams

    def _check_arguments(self, substitute: Substitution) -> None:
        if (container := substitute.changed()) is not None:
            raise JitError(
                f"jit: {self.name} changes a {type(container).__name__} among its arguments, "
                "which the caller would not see. Change a copy of it, and return what is needed"
            )

    def _check_result(self, trace: Trace, result: Any) -> None:
        def check(leaf: Any) -> Any:
            if isinstance(leaf, Handle):
                trace.stand_in(leaf)
            elif any(id(x) in trace.own for x in Reach([leaf]).objects.values()):
                raise JitError(
                    f"jit: {self.name} returned tensors inside a {type(leaf).__name__}. Return "
                    "them in a tuple, a list, a dict or a dataclass"
                )
            return leaf

        map_leaves(result, check)

    def _keep(self, key: Hashable, given: Arguments, replay: Replay, streams: list[str]) -> None:
        """Keep a new trace if it can be used again, and say so if none ever can."""
        older = [(x, x.guards.broken()) for x in self.replays.get(key) or ()]
        # A flag may come back. A layer or a tensor that was replaced would only be kept alive.
        variants = [x for x, broken in older if all(guard.is_on_plain_values for guard in broken)]
        # A function that changes what it has read does something else on its next call.
        changed = replay.guards.broken()
        if not (replay.escaped or changed or streams):
            variants.insert(0, replay)
            # A key holds ids, so it must go when their objects do, or else keep those alive.
            forget = functools.partial(_forget, self.replays, key)
            replay.arguments = [
                weakref.ref(x, forget) if type(x).__weakrefoffset__ else x
                for x in given.objects.values()
            ]
        self.replays.put(key, variants[:MOST_VARIANTS])

        causes = changed or [x for _, broken in older[:1] for x in broken if x.is_on_plain_values]
        if replay.escaped or any(isinstance(x, Handle) for g in changed for x in g.subjects):
            self.escapes += 1
            if self.escapes == ESCAPES_BEFORE_WARNING:
                advice = "Return the tensor, or assign() it to one that exists"
                self._warn("stores a tensor outside itself", advice)
        elif names := streams or [guard.name for guard in causes]:
            self.retraces += 1
            if self.retraces == RETRACES_BEFORE_WARNING:
                advice = "Pass what changes in a Tensor, or move that code out of the function"
                self._warn(f"reads {names[0]}, which keeps changing", advice)

    def _warn(self, cause: str, advice: str) -> None:
        level, frame = 1, sys._getframe()
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            level, frame = level + 1, frame.f_back
        message = f"jit: {self.name} {cause}, so it is traced again on every call. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=level)

    def _check(
        self,
        old: Replay,
        args: tuple[Any, ...],
        named: dict[str, Any],
        settings: Settings,
    ) -> Any:
        new, tensors, _ = self._trace(self._take_apart(args, named), args, named, settings)
        if not old.agrees_with(new):
            raise JitError(
                f"UOP_JIT_CHECK: {self.name} now traces differently, so it reads something that "
                "cannot be guarded, such as a file. Pass that as an argument"
            )
        return new.run(tensors, settings.debug, perf_counter(), ())


def _unwatched_routes(trace: Trace, watcher: Watcher, reach: Reach) -> list[Guard]:
    """Guards on the way to each tensor that was found by an optimizer, or other unwatched code."""
    reads = watcher.reads
    captured = [trace.outsiders[k].tensor for k in trace.captured]
    handed = Reach(reads.handed.values())
    strays = [x for x in captured if id(x) not in reads.outside and x not in handed]
    return [*handed.routes_to(captured), *reach.routes_to(strays)]


def _forget(replays: Cache[Any], key: Hashable, _: object) -> None:
    replays.discard(key)


def _checking() -> bool:
    return os.environ.get("UOP_JIT_CHECK", "0") not in ("", "0")
