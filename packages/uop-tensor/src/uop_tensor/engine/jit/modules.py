"""Whose Python code `jit` watches while it traces."""

from __future__ import annotations

import functools
import sys
from enum import Enum, auto


class Kind(Enum):
    WATCHED = auto()  # the user's code, and our layers
    LENT = auto()  # libraries' mappings and helpers: watched while they work on the user's things
    HANDED = auto()  # code of ours that feeds its numbers in as data, and only looks for tensors
    UNWATCHED = auto()  # the compiler, and libraries whose state is no part of a model


_LENT = {"collections", "_collections_abc", "configparser", "contextlib", "dataclasses"}
_LENT |= {"functools", "os", "queue", "random", "torch", "types", "weakref"}
_LENT |= {"argparse", "threading"}
_HANDED = {"checkpoint", "curves", "optimizer", "overview", "pytorch", "rules", "schedule"}
_HANDED |= {"state", "variables", "walk"}
_OURS = {"uop_data", "uop_ir", "uop_kernelize", "uop_render_c", "uop_tensor"}
_UNWATCHED = {"jax", "ml_dtypes", "numpy", "pandas", "_frozen_importlib", *_OURS}


@functools.lru_cache(maxsize=4096)
def kind_of(module: object) -> Kind:
    """How to treat the code of the module with this name."""
    name = str(module)
    package = name.partition(".")[0]
    if name.startswith("uop_tensor.nn."):
        return Kind.HANDED if name.split(".")[2] in _HANDED else Kind.WATCHED
    if name.startswith(("uop_tensor.train.", "uop_tensor.engine.jit.wrapper")):
        return Kind.WATCHED
    if package in _LENT:
        return Kind.LENT
    if package in _UNWATCHED or (package in sys.stdlib_module_names and not _is_users(package)):
        return Kind.UNWATCHED
    return Kind.WATCHED


def _is_users(package: str) -> bool:
    """Whether a file of the user's, such as `code.py`, hides Python's module of that name."""
    path = getattr(sys.modules.get(package), "__file__", None)
    return bool(path) and not str(path).startswith((sys.base_prefix, sys.base_exec_prefix))
