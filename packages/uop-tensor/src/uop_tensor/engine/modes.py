"""Blocks that change a mode of the thread, and restore it however they end: by Ctrl-C too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

from uop_tensor.engine.handle import state
from uop_tensor.engine.interrupts import as_exit

P = ParamSpec("P")
R = TypeVar("R")


class _Exit(property):
    """An `__exit__` that is the block's attribute `_exit`. `with` fetches it before it enters."""

    def __init__(self) -> None:
        super().__init__(attrgetter("_exit"))

    def __call__(self, block: Any, *error: object) -> None:
        """`ExitStack` asks the class and not the block, and so calls this."""
        block._exit()


class TrainingBlock:
    """When it ends, `Tensor.training` is again what it was when this was made."""

    # The mode is already set when `with` looks at these, so neither may run any Python.
    __enter__: Any = "".format
    __exit__: Any = _Exit()

    def __init__(self) -> None:
        self._exit = as_exit(functools.partial(setattr, state, "training", state.training))


class no_grad:  # noqa: N801  (PyTorch's name)
    """In this block or function, on this thread, results keep no history."""

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        self = super().__new__(_NoGradBlock if cls is no_grad else cls)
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
        state.no_grad += [self]  # not `append`, since Ctrl-C can follow any call

    def __exit__(self, *error: object) -> None:
        state.no_grad.pop()


class _NoGradBlock(no_grad):
    """The same, with an exit that Ctrl-C cannot stop."""

    __exit__: Any = _Exit()

    @property
    def _exit(self) -> Callable[..., str]:
        return as_exit(state.no_grad.pop)
