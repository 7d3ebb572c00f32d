"""`pure`: a function that `jit` need not watch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar

from uop_tensor.engine.handle import unwatched

P = ParamSpec("P")
R = TypeVar("R")


def pure(function: Callable[P, R]) -> Callable[P, R]:
    """Promise that a function depends on its arguments alone, and stores no tensor anywhere.

    `jit` then traces it at Python's full speed, and guards only what it is passed.
    """
    return _Pure(function)


class _Pure:
    """It is not a closure, since `jit` searches those for tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return unwatched(functools.partial(self.__wrapped__, *args, **named))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
