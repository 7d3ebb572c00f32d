"""Settings: what the environment says, overridden by this thread's `options`.

    UOP_OPT=0 python train.py        is        with uop_ir.options(opt=0): train()

`settings()` takes a snapshot of both. It is hashable and cheap, so whoever caches a plan puts it
in the key, and no setting or swapped stage can meet a plan that was made without it.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from time import monotonic
from typing import Any, NamedTuple

from uop_ir.errors import SettingError
from uop_ir.stages import Context, Numerics
from uop_ir.swap.cores import usable_cores

KINDS = ("autodiff", "expander", "simplifier", "kernelizer", "scheduler", "renderer", "runtime")
MAX_THREADS = 1024  # More is surely a slip, and each thread costs a stack.
CORES_KEPT_SECONDS = 0.1  # No result depends on the count of cores, so it may lag this much.

StageChoice = str | Callable[..., Any]


class Given:
    """A stage or hook given as an object. It compares by identity, so it need not be hashable."""

    __slots__ = ("identity", "stage")

    def __init__(self, stage: Any) -> None:
        self.stage = stage
        # `x.method` is a new object each time that it is written, but the same stage.
        self.identity = id(getattr(stage, "__self__", None)), id(getattr(stage, "__func__", stage))

    def __call__(self, *arguments: Any) -> Any:
        return self.stage(*arguments)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Given) and other.identity == self.identity

    def __hash__(self) -> int:
        return hash(self.identity)

    def __repr__(self) -> str:
        named = self.stage if hasattr(self.stage, "__qualname__") else type(self.stage)
        return f"{named.__module__}:{named.__qualname__}"


class Settings(NamedTuple):
    """Everything outside a graph that decides how it is compiled.

    `numerics` is None when nobody chose, which leaves it to the caller's default. `reloads` counts
    the times that a swapped stage was redefined under its name in this process. `explaining` is
    true while any thread is inside `explain`.
    """

    autodiff: str | Given = "default"
    expander: str | Given = "default"
    simplifier: str | Given = "default"
    kernelizer: str | Given = "default"
    renderer: str | Given = "default"
    runtime: str | Given = "default"
    numerics: Numerics | None = None
    opt: int = 1
    threads: int = 1
    debug: int = 0
    cc: str | None = None
    cache: str | None = None
    reloads: int = 0
    detect_anomaly: bool = False
    explaining: bool = False
    scheduler: str | Given = "default"
    fuse_reduce: bool | Given | None = None

    def context(self, default_numerics: Numerics = "exact") -> Context:
        """These settings as a stage is given them, with the default target."""
        numerics = self.numerics or default_numerics
        return Context(numerics, self.opt, threads=self.threads, fuse_reduce=self.fuse_reduce)


def _stage(name: str, value: Any) -> str | Given:
    if callable(value):
        return Given(value)
    if not isinstance(value, str) or not value.strip():
        raise SettingError(f"{name} is {value!r}; give a name, 'module:attribute' or a callable")
    return value.strip()


def _numerics(name: str, value: Any) -> Any:
    if value not in ("exact", "fast"):
        raise SettingError(f"{name} is {value!r}; it must be 'exact' or 'fast'")
    return value


def _whole(low: int, high: int) -> Callable[[str, Any], int]:
    def read(name: str, value: Any) -> int:
        text = str(value)
        if not (text.isascii() and text.isdigit() and len(text) < 10 and low <= int(text) <= high):
            raise SettingError(f"{name} is {value!r}; it must be an integer from {low} to {high}")
        return int(text)

    return read


def _switch(name: str, value: Any) -> bool:
    if value not in (False, True, "0", "1"):
        raise SettingError(f"{name} is {value!r}; it must be 0 or 1")
    return value in (True, "1")


def _switch_or_hook(name: str, value: Any) -> bool | Given:
    if not callable(value) and value not in (False, True, "0", "1"):
        raise SettingError(f"{name} is {value!r}; it must be 0 or 1, or in code a function or None")
    return Given(value) if callable(value) else _switch(name, value)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(KINDS, _stage),
    "numerics": _numerics,
    "opt": _whole(0, 2),
    "threads": _whole(1, MAX_THREADS),
    "debug": _whole(0, 9),
    "detect_anomaly": _switch,
    "fuse_reduce": _switch_or_hook,
}
_VARIABLES = (*(f"UOP_{field.upper()}" for field in _READERS), "UOP_CACHE", "CC", "OPT", "DEBUG")
_ENCODED = tuple(map(os.fsencode, _VARIABLES))


class _Recent:
    """A snapshot, and just enough of what it was made from to tell quickly that it still holds.

    A variable that is added becomes the environment's last key. So while that key is the same
    object, only those of our variables that were set can have changed.
    """

    def __init__(self, environment: dict[bytes, bytes]) -> None:
        self.until = monotonic() + CORES_KEPT_SECONDS
        self.configured, self.items = _configured, _overrides.items
        self.last_key = next(reversed(environment))
        self.variables = [(k, environment[k]) for k in _ENCODED if k in environment]
        self.settings = settings()


class _Overrides(threading.local):
    items: tuple[tuple[str, Any], ...] = ()
    recent: _Recent | None = None


_overrides = _Overrides()
_configured: tuple[tuple[str, Any], ...] = ()

# For each swapped stage that the registry has loaded by name: its module, attribute and object.
WATCHED: dict[tuple[str, str], Any] = {}
_reloads = 0

# The dict inside `os.environ`, where there is one.
_PLAIN = getattr(os.environ, "_data", None) if os.name == "posix" else None

# An entry for each `explain` block that is open, on any thread.
EXPLAINING: list[object] = []


@contextmanager
def options(
    *,
    autodiff: StageChoice | None = None,
    expander: StageChoice | None = None,
    simplifier: StageChoice | None = None,
    kernelizer: StageChoice | None = None,
    scheduler: StageChoice | None = None,
    renderer: StageChoice | None = None,
    runtime: StageChoice | None = None,
    numerics: Numerics | None = None,
    opt: int | None = None,
    threads: int | None = None,
    debug: int | None = None,
    detect_anomaly: bool | None = None,
    fuse_reduce: bool | Callable[..., bool] | None = None,
) -> Iterator[None]:
    """Override settings on this thread, inside a `with` block. None leaves one as it is.

    A stage is a registered name, "module:attribute", or the callable itself.
    """
    stages = (autodiff, expander, simplifier, kernelizer, scheduler, renderer, runtime)
    others = (numerics, opt, threads, debug, detect_anomaly, fuse_reduce)
    given = zip(_READERS, (*stages, *others), strict=True)
    chosen = {k: _READERS[k](f"the option {k}", value) for k, value in given if value is not None}
    outer = _overrides.items
    _overrides.items = tuple((dict(outer) | chosen).items())
    try:
        yield
    finally:
        _overrides.items = outer


def configure(**chosen: Any) -> None:
    """Set options for every thread, from now on. None takes one back.

    They override the environment, and a `with options(...)` block overrides them.
    """
    global _configured
    if unknown := chosen.keys() - _READERS.keys():
        raise SettingError(f"no option is called {min(unknown)}; there are {', '.join(_READERS)}")
    kept = {k: value for k, value in _configured if k not in chosen}
    new = {k: _READERS[k](f"the option {k}", v) for k, v in chosen.items() if v is not None}
    _configured = tuple((kept | new).items())


def settings(*, quick: bool = False) -> Settings:
    """The settings now in force on this thread. Raises `SettingError` for a bad value.

    Counting the cores is a system call. With `quick`, a count from a moment ago will do.
    """
    if quick and _PLAIN and not (WATCHED or EXPLAINING):
        recent = _overrides.recent
        if (
            recent is not None
            and recent.items is _overrides.items
            and recent.configured is _configured
            and recent.last_key is next(reversed(_PLAIN))
            and recent.until > monotonic()
        ):
            for name, value in recent.variables:
                if _PLAIN.get(name) != value:
                    break
            else:
                return recent.settings
        recent = _overrides.recent = _Recent(_PLAIN)
        return recent.settings
    found = _snapshot(
        _environment(), _configured + _overrides.items, usable_cores(), _count_reloads()
    )
    return found._replace(explaining=True) if EXPLAINING else found


def wants_origins() -> bool:
    """Whether a front end should note the line behind each operation.

    It is asked at every operation, so it does not take a snapshot unless the answer may be yes.
    """
    if EXPLAINING:
        return True
    if _overrides.items or _configured:
        for name, value in _overrides.items + _configured:
            if name == "detect_anomaly":
                return bool(value)
    return (_PLAIN is None or b"UOP_DETECT_ANOMALY" in _PLAIN) and settings().detect_anomaly


def _environment() -> tuple[str | bytes | None, ...]:
    return tuple(map(os.environ.get, _VARIABLES) if _PLAIN is None else map(_PLAIN.get, _ENCODED))


def _count_reloads() -> int:
    global _reloads
    if WATCHED:
        for (module, attribute), known in list(WATCHED.items()):
            current = getattr(sys.modules.get(module), attribute, known)
            if current is not known:
                WATCHED[module, attribute] = current
                _reloads += 1
    return _reloads


@lru_cache(maxsize=64)
def _snapshot(
    values: tuple[str | bytes | None, ...],
    overrides: tuple[tuple[str, Any], ...],
    cores: int,
    reloads: int,
) -> Settings:
    env = {k: os.fsdecode(v).strip() for k, v in zip(_VARIABLES, values, strict=True) if v}
    fields: dict[str, Any] = {"threads": min(cores, MAX_THREADS)}
    # Other tools use the short names too, so nothing in them is an error.
    for field, highest in (("opt", 2), ("debug", 9)):
        if (short := env.get(field.upper(), "")) in tuple("0123456789"):
            fields[field] = min(int(short), highest)
    fields |= overrides
    for field, read in _READERS.items():
        name = f"UOP_{field.upper()}"
        if env.get(name) and field not in dict(overrides):
            fields[field] = read(name, env[name])
    return Settings(**fields, cc=env.get("CC"), cache=env.get("UOP_CACHE"), reloads=reloads)
