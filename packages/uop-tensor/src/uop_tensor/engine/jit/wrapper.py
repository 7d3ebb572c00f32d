"""What `jit` gives for a model, or for any other callable that is not a plain function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Jitted:
    """Calling it is compiled. Its attributes are the model's own, and a copy copies the model."""

    __slots__ = ("__weakref__", "__wrapped__", "_call", "_jit")

    def __init__(self, model: Any, call: Callable[..., Any], jit: Callable[[Any], Any]) -> None:
        for name, value in (("__wrapped__", model), ("_call", call), ("_jit", jit)):
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        return self._call(*args, **named)

    def __getattr__(self, name: str) -> Any:
        if name in ("__deepcopy__", "__getstate__", "__setstate__"):  # `__reduce__` does these
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)

    def __getitem__(self, key: Any) -> Any:
        return self.__wrapped__[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return self._jit, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"jit({self.__wrapped__!r})"
