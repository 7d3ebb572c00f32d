"""From the name of a stage to the stage itself.

A name is "module:attribute", or one that an installed package registers in the entry-point group
`uop.<kind>`. Ours are called "default", and are found without scanning what is installed.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Collection
from functools import reduce
from types import ModuleType
from typing import Any

from uop_ir.dtype import NARROW_INTEGERS
from uop_ir.errors import SettingError, StageError
from uop_ir.ops import Op
from uop_ir.stages import API_VERSION
from uop_ir.swap.config import KINDS, WATCHED, Given, settings

DEFAULTS = {
    "autodiff": "uop_ir.autodiff:autodiff",
    "expander": "uop_ir.expander:expander",
    "simplifier": "uop_ir.simplifier:simplifier",
    "kernelizer": "uop_kernelize:kernelize",
    "scheduler": "uop_kernelize:schedule",
    "renderer": "uop_render_c:render",
    "runtime": "uop_render_c:load",
}

_registered: dict[tuple[str, str], str] = {}


class MissingStageError(StageError):
    """One of our own stages, whose package is not installed."""


def stage(kind: str) -> Any:
    """The stage in use: "autodiff", "expander", "simplifier", "kernelizer", and so on."""
    return load_stage(kind, _choice(kind))


def stage_name(kind: str) -> str:
    """The stage in use, as "module:attribute"."""
    choice = _choice(kind)
    return repr(choice) if isinstance(choice, Given) else _spec(kind, choice)


def is_swapped(kind: str) -> bool:
    """Whether the stage in use is another than ours."""
    choice = _choice(kind)
    if isinstance(choice, str):
        return _spec(kind, choice) != DEFAULTS[kind]
    module, _, attribute = DEFAULTS[kind].partition(":")
    return choice.stage is not getattr(sys.modules.get(module), attribute, None)


def declared_ops(found: Any) -> frozenset[Op]:
    """The ops that a stage says it takes beyond the core."""
    return frozenset(getattr(found, "ops", ()))


def takes_narrow_integers(found: Any) -> bool:
    """Whether a stage says that it takes i8, i16 and u16."""
    listed = getattr(found, "dtypes", ())
    return isinstance(listed, Collection) and NARROW_INTEGERS.issubset(listed)


def offered(kind: str) -> dict[str, str]:
    """The registered stages of a kind: each name, and its "module:attribute"."""
    from importlib.metadata import entry_points  # slow to import

    found = {point.name: point.value for point in entry_points(group=f"uop.{kind}")}
    found.pop("default", None)
    return {"default": DEFAULTS[kind], **dict(sorted(found.items()))}


def load_stage(kind: str, choice: str | Given) -> Any:
    """A stage by its name, once it is seen to be of a kind that the driver can call."""
    name = repr(choice) if isinstance(choice, Given) else _spec(kind, choice)
    found = choice.stage if isinstance(choice, Given) else _import(kind, name)
    if not callable(found):
        raise StageError(f"the {kind} {name} is a {type(found).__name__}, which cannot be called")
    if (version := getattr(found, "api_version", 1)) != API_VERSION:
        raise StageError(
            f"the {kind} {name} was written for version {version!r} of the stage API, and this "
            f"is version {API_VERSION}; upgrade the older of the two"
        )
    ops = getattr(found, "ops", ())
    if not isinstance(ops, set | frozenset | tuple | list) or not all(
        isinstance(op, Op) for op in ops
    ):
        raise StageError(f"the {kind} {name} has ops = {ops!r}; give a set of `uop_ir.Op`")
    return found


def _choice(kind: str) -> str | Given:
    if kind not in KINDS:
        raise SettingError(f"no kind of stage is called {kind!r}; there are {', '.join(KINDS)}")
    choice: str | Given = getattr(settings(), kind)
    return choice


def _spec(kind: str, name: str) -> str:
    if ":" in name:
        return name
    if name == "default":
        return DEFAULTS[kind]
    if (kind, name) not in _registered:
        names = offered(kind)
        if name not in names:
            raise SettingError(
                f"no {kind} is registered as {name!r} (see UOP_{kind.upper()}); "
                f"choose from {', '.join(names)}, or write module:attribute. "
                "A lab is registered by `pip install -e` on its folder"
            )
        _registered[kind, name] = names[name]
    return _registered[kind, name]


def _import_module(name: str, *, is_ours: bool) -> ModuleType:
    """Another's stage leaves no bytecode behind, so that its next edit is sure to take effect.

    Python trusts bytecode if the source has kept its size, and its time to the second.
    """
    if is_ours or name in sys.modules or sys.dont_write_bytecode:
        return importlib.import_module(name)
    sys.dont_write_bytecode = True
    try:
        return importlib.import_module(name)
    finally:
        sys.dont_write_bytecode = False


def _import(kind: str, spec: str) -> Any:
    module_name, _, attribute = spec.partition(":")
    path = attribute.split(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), *path)):
        raise SettingError(f"the {kind} {spec!r} is not of the form module:attribute")
    try:
        module = _import_module(module_name, is_ours=spec == DEFAULTS[kind])
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == module_name
        if absent and spec == DEFAULTS[kind]:
            package = module_name.replace("_", "-")
            raise MissingStageError(
                f"there is no {kind}: install the package {package}, or set UOP_{kind.upper()}"
            ) from None
        hint = "; is it installed, or on PYTHONPATH?" if absent else ""
        reason = f"{type(error).__name__}: {error}{hint}"
        raise StageError(f"the {kind} {spec} cannot be imported: {reason}") from error
    try:
        found = reduce(getattr, path, module)
    except AttributeError as error:
        raise StageError(f"the {kind} {spec} does not exist: {error}") from None
    if spec != DEFAULTS[kind]:
        WATCHED.setdefault((module_name, path[0]), getattr(module, path[0]))
    return found
