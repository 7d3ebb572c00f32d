"""A tensor's two variables, its value and its gradient, and the state of each thread.

Values never change; `assign` points a tensor at another. Every read and write of the two variables
goes through this module, so that a `jit` trace can stand in between and learn what a step touches.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

from uop_ir import DType
from uop_tensor.engine.value import Leaf, Value

# A caller's own kind of handle, which in practice is `Tensor`.
H = TypeVar("H", bound="Handle")


class Handle:
    """The part of `Tensor` that the engine knows."""

    __slots__ = ("__weakref__", "_grad", "_value")
    _value: Value
    _grad: Any  # another handle, or None
    _concrete: ClassVar[Any]  # the class to make handles of: `Tensor` puts itself here


class Pending(NamedTuple):
    """An assignment that has not been computed: `target` was `old`, and is now the lazy `new`.

    Its kind says what becomes of it if the step fails. A "state" update, such as a running mean,
    is taken back. The user's "assign" is taken back only if it cannot be computed. "soon" changed
    no value, and only asks that one be computed with the next plan.
    """

    target: weakref.ref[Handle]
    old: Value
    new: Value
    kind: Literal["assign", "state", "soon"]
    step: int


class Tracer(Protocol):
    """What the engine tells a `jit` trace while there is one. See `jit.trace.Trace`."""

    own: dict[int, Handle]
    wanted: list[Value]
    effects: list[Callable[[], None]]
    exchanges: list[Any]
    locals: dict[Any, Any]
    precision: Any
    assume: Callable[[Callable[[], Any]], Any]

    def stand_in(self, tensor: H) -> H: ...
    def grad_of(self, tensor: H) -> H | None: ...
    def set_grad(self, tensor: Handle, grad: Handle | None) -> None: ...
    def host_input(self, read: Callable[[], Any], dtype: DType) -> Value: ...
    def check_gradient_stops(self, reached: Iterable[Value], targets: Container[Value]) -> None: ...
    def peek(self, value: Value) -> Any: ...


class _State(threading.local):
    def __init__(self) -> None:
        # Modes.
        self.training = False
        self.no_grad: list[object] = []  # an entry for each such block that is open
        self.trace: Tracer | None = None
        self.symbolic = False  # whether values may rest on placeholders
        self.watching = False  # whether `jit` is following the Python that runs

        # The step under way. The engine cannot see the user's loop, so it takes each call of
        # `backward` for a new step.
        self.step = 0
        self.loss: Callable[[], Value | None] = lambda: None  # that call's loss, held weakly
        self.pending: list[Pending] = []
        self.assigned: dict[int, tuple[int, int]] = {}  # a tensor's id -> its step, and how often
        self.to_store: deque[weakref.ref[Handle]] = deque(maxlen=1024)  # see `store_when_computed`
        self.draws: list[int] = []  # the range of counters that it took from the generator
        self.effects: list[Callable[[], None]] | None = None  # collected by `take_step`

        # The clock advances at each sign that the loop has turned: a plan ran, or a batch was made.
        self.clock = 0
        self.last_run = 0  # the clock just after the latest plan
        self.last_fault = 0  # the same, for the latest plan that failed a check


state = _State()


def unwatched(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, at full speed, and with no `jit` trace depending on what it reads."""
    if not state.watching:
        return function(*args)
    watcher = sys.gettrace() if sys.version_info < (3, 12) else None  # see `jit.events`
    try:
        state.watching = False
        if watcher:
            sys.settrace(None)
        return function(*args)
    finally:
        state.watching = True
        if watcher:
            sys.settrace(watcher)


def wrap(value: Value) -> Any:
    """A new tensor. Its class is `Tensor`, which the engine cannot name."""
    tensor: Handle = object.__new__(Handle._concrete)
    tensor._value, tensor._grad = value, None
    if (trace := state.trace) is not None:
        trace.own[id(tensor)] = tensor
    return tensor


def stand_in(tensor: H) -> H:
    """The tensor whose variables to use: during a trace, a copy of one from outside."""
    trace = state.trace
    return tensor if trace is None else trace.stand_in(tensor)


def value_of(tensor: Handle) -> Value:
    trace = state.trace
    return (tensor if trace is None else trace.stand_in(tensor))._value


def grad_of(tensor: H) -> H | None:
    trace = state.trace
    return tensor._grad if trace is None else trace.grad_of(tensor)


def set_grad(tensor: Handle, grad: Handle | None) -> None:
    if (trace := state.trace) is None:
        tensor._grad = grad
    else:
        trace.set_grad(tensor, grad)


def rebind(tensor: Handle, value: Value, parameter: bool | None = None) -> Value:
    """Point `tensor` at a copy of `value` with no history. By default a parameter stays one."""
    return point(stand_in(tensor), value.alias(), parameter)


def point(tensor: Handle, new: Value, parameter: bool | None = None) -> Value:
    """Give `tensor` a value that no other tensor has, and retire its old one."""
    old = tensor._value.leaf
    if parameter or (parameter is None and old is not None):
        new.leaf, new.tracked = Leaf(tensor), True
    tensor._value = new
    if old is not None:
        old.retired = True  # no call lies between the two stores, so Ctrl-C cannot either
        if old.readers:
            old.release_readers()
    return new


def expect_tensor(thing: H, role: str) -> H:
    if not isinstance(thing, Handle):
        raise TypeError(f"{role} must be a Tensor, not {type(thing).__name__}")
    return thing
