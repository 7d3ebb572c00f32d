"""Noting which line asked for each operation, for `explain` and for finding a NaN.

While either is on, what is recorded is a copy of the recipe that holds its `Origin`. Recipes
compare by identity, so no cache can give one line the gradient or the plan that names another.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from types import FrameType
from typing import Any

from uop_ir import Origin, Origins, UOp, substitute, wants_origins
from uop_tensor.engine.cache import Cache
from uop_tensor.engine.value import Recipe

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_UPDATES = ("step", "updates", "clip_grad_norm")

_located: Cache[Recipe] = Cache(16384)


def located(recipe: Recipe) -> Recipe:
    """`recipe`, as used by the line that is now running."""
    key = recipe, _origin(inspect.currentframe())
    if (found := _located.get(key)) is None:
        found = copy.copy(recipe)
        found.origin = key[1]
        _located.put(key, found)
    return found


def following() -> contextlib.AbstractContextManager[Origins | None]:
    """A block that gathers the origins of the nodes made in it, if anybody wants them."""
    return Origins().following() if wants_origins() else contextlib.nullcontext()


def gradient_of(node: UOp, rule: UOp, arguments: dict[UOp, UOp]) -> UOp:
    """A user's own `rule` on its `arguments`, noted as the gradient of whatever made `node`."""
    with Origins().following():  # in the rule, a param does not mean what it does outside
        (share,) = substitute([rule], arguments)
    if (origins := Origins.current()) and (origin := origins.get(node)):
        origins.claim([share], origin._replace(phase="backward"))
    return share


def _origin(frame: FrameType | None) -> Origin:
    """Our frames on top of the stack name the operation, and the others give the lines."""
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = None if frame.f_code.co_name == "<module>" else frame.f_back
    depth = next((k for k, f in enumerate(stack) if not _is_ours(f)), len(stack))
    places = [(f.f_code.co_filename, f.f_lineno) for f in stack if not _is_ours(f)]
    lines = tuple([place for place in places if not _is_installed(place[0])] or places[:1])
    origin = Origin(_name(stack[:depth]), lines)
    if any(_module(f) == "uop_tensor.engine.backward" for f in stack):
        return origin._replace(phase="backward")
    if any(_in(f, "nn") and f.f_code.co_name in _UPDATES for f in stack):
        return origin._replace(phase="update")
    return origin


def _name(frames: list[FrameType]) -> str:
    """The outermost operation and the innermost layer, such as `softmax in MultiheadAttention`."""
    public = [f for f in frames if _has_a_public_name(f)]
    ops = [f.f_code.co_name for f in public if _in(f, "ops")][-1:]
    owners: list[Any] = [f.f_locals.get("self") for f in frames if _in(f, "nn")]
    layers = [type(owner).__name__ for owner in owners if owner is not None][:1]
    functions = [f.f_locals.get("cls") for f in frames if _module(f) == "uop_tensor.autograd"]
    layers = layers or [function.__name__ for function in functions if function][:1]
    if ops and layers and ops[0].replace("_", "") == layers[0].lower():
        return layers[0]
    return " in ".join(ops + layers) or (public or frames)[-1].f_code.co_name


def _has_a_public_name(frame: FrameType) -> bool:
    """A function inside another is a wrapper, unless it was given an op's name afterwards."""
    name = frame.f_code.co_name
    return name[0] not in "_<" and not frame.f_code.co_qualname.endswith(f"<locals>.{name}")


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _in(frame: FrameType, package: str) -> bool:
    return _module(frame).startswith(f"uop_tensor.{package}.")


def _is_ours(frame: FrameType) -> bool:
    """The models of `uop train` count as a user's."""
    package = _module(frame).partition(".")[0]
    return package in ("uop_ir", "uop_tensor", "contextlib") and not _in(frame, "train")


def _is_installed(file: str) -> bool:
    return file.startswith((_STANDARD_LIBRARY, "<frozen")) or f"-packages{os.sep}" in file
