"""A tensor's two variables, its value and its gradient, and the state of each thread.

Values never change; `assign` points a tensor at another. Every read and write of the two variables
goes through this module, so that a `jit` trace can stand in between and learn what a step touches.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar, cast

from uop_tensor.engine.value import Leaf, Value

if TYPE_CHECKING:
    from uop_tensor.engine.jit.trace import Trace
    from uop_tensor.engine.realize import Pending
    from uop_tensor.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")


class _State(threading.local):
    def __init__(self) -> None:
        self.training = False
        self.no_grad = 0  # how many such blocks are open
        self.trace: Trace | None = None
        self.symbolic = False  # whether values may rest on placeholders
        self.pending: list[Pending] = []
        self.assigned: dict[int, tuple[int, int]] = {}  # a tensor's id -> (epoch, count) pending
        self.epoch = 0  # the number of calls of `backward`, which tells one step from the next
        self.loss: Callable[[], Value | None] = lambda: None  # the latest call's, held weakly
        self.tick = (0, 0)  # plans run, and batches of data made: the signs of a loop's turning
        self.last_fault = -1  # `tick[0]` when a plan last failed a check
        self.draws: list[int] = []  # counters taken from the generator since the last run


state = _State()


class no_grad:  # noqa: N801  (PyTorch's name)
    """In this block or function, on this thread, results keep no history."""

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        self = super().__new__(cls)
        return self if function is None else self(function)  # `@no_grad` needs no brackets

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **named: P.kwargs) -> R:
            with self:
                return function(*args, **named)

        @functools.wraps(function)
        def generate(*args: Any, **named: Any) -> Any:
            """A generator runs after its call returns, and takes turns with its caller."""
            inner: Any = function(*args, **named)
            resume, message = inner.send, None
            while True:
                try:
                    with self:
                        item = resume(message)
                except StopIteration as end:
                    return end.value
                try:
                    resume, message = inner.send, (yield item)
                except BaseException as error:
                    resume, message = inner.throw, error

        return generate if inspect.isgeneratorfunction(function) else call

    def __enter__(self) -> None:
        state.no_grad += 1

    def __exit__(self, *error: object) -> None:
        state.no_grad -= 1


class Handle:
    """The part of `Tensor` that the engine knows."""

    __slots__ = ("__weakref__", "_grad", "_value")
    _value: Value
    _grad: Tensor | None
    _concrete: ClassVar[Any]  # `Tensor`, whose module imports this one


def wrap(value: Value) -> Tensor:
    tensor: Tensor = object.__new__(Handle._concrete)
    tensor._value, tensor._grad = value, None
    if (trace := state.trace) is not None:
        trace.own[id(tensor)] = tensor
    return tensor


def stand_in(tensor: Tensor) -> Tensor:
    """The tensor whose variables to use: during a trace, a copy of one from outside."""
    trace = state.trace
    return tensor if trace is None else trace.stand_in(tensor)


def value_of(tensor: Tensor) -> Value:
    trace = state.trace
    return (tensor if trace is None else trace.stand_in(tensor))._value


def grad_of(tensor: Tensor) -> Tensor | None:
    trace = state.trace
    return tensor._grad if trace is None else trace.grad_of(tensor)


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    if (trace := state.trace) is None:
        tensor._grad = grad
    else:
        trace.set_grad(tensor, grad)


def rebind(tensor: Tensor, value: Value, parameter: bool | None = None) -> Value:
    """Point `tensor` at a copy of `value` with no history. By default a parameter stays one."""
    holder = stand_in(tensor)
    old, new = holder._value.leaf, value.alias()
    if parameter or (parameter is None and old is not None):
        new.leaf, new.tracked = Leaf(holder), True
    holder._value = new
    if old is not None:
        old.retire()
    return new


def expect_tensor(thing: object, role: str) -> Tensor:
    if not isinstance(thing, Handle):
        raise TypeError(f"{role} must be a Tensor, not {type(thing).__name__}")
    return cast("Tensor", thing)
