"""The name under which a compiled plan is kept: a hash of all that it was made from.

That is the graph, the settings, the context with its target, and the source of our own stages. A
stage of someone else's may depend on anything, so what it has a hand in gets no name.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from uop_ir.dtype import DType
from uop_ir.graph import Graph
from uop_ir.node import IMPORTED_AT, UOp
from uop_ir.ops import Array
from uop_ir.stages import Context
from uop_ir.swap.config import KINDS, Settings
from uop_ir.swap.registry import DEFAULTS
from uop_ir.walk import toposort


class _NoKeyError(Exception):
    """Something is not plain data, so no text can stand for it in another process."""


def plan_key(graph: Graph, context: Context, settings: Settings) -> str | None:
    """The name for the plan of `graph`, or None if that plan is not to be kept."""
    if any(is_foreign(kind, settings) for kind in KINDS):
        return None
    if (our_source := _digest_of_our_source()) is None:
        return None
    # These change no plan. Any other setting counts, so that a new one cannot be forgotten.
    settings = settings._replace(debug=0, cache=None, reloads=0)
    speller = _Speller()
    try:
        whole = speller.spell((graph, context, settings, our_source, sys.version, np.__version__))
    except _NoKeyError:
        return None
    text = "\n".join([*speller.lines, whole])
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:40] + ".plan"


def our_source_was_edited() -> bool:
    """Whether a file is newer than this process, which may then be running either version of it."""
    try:
        return any(os.stat(path).st_ctime > IMPORTED_AT for _, path in _our_files())
    except OSError:
        return True


def is_foreign(kind: str, settings: Settings) -> bool:
    """Whether a stage is swapped, by a setting or by assigning to our name for it."""
    module, _, attribute = DEFAULTS[kind].partition(":")
    found = getattr(sys.modules.get(module), attribute, None)
    # Ours is what a module of ours defines under this very name, and not a variant or a wrapper.
    home = str(getattr(found, "__module__", ""))
    is_ours = (
        home.partition(".")[0] in _packages()
        and getattr(sys.modules.get(home), attribute, None) is found
        and not hasattr(found, "__wrapped__")
    )
    is_assigned = found is not None and not is_ours
    return getattr(settings, kind) != "default" or is_assigned


@functools.cache
def _packages() -> list[str]:
    return sorted({name.partition(":")[0].partition(".")[0] for name in DEFAULTS.values()})


@functools.cache
def _our_files() -> list[tuple[str, str]]:
    """Each file of our stages' packages, by its name and its path. None of them is imported."""

    def files_of(package: str) -> Iterator[tuple[str, str]]:
        spec = importlib.util.find_spec(package)
        for root in (spec and spec.submodule_search_locations) or ():
            for folder, inner, names in os.walk(root, followlinks=True):
                inner[:] = set(inner) - {"__pycache__"}
                paths = [os.path.join(folder, name) for name in names if name[0] != "."]
                yield from ((package + path.removeprefix(root), path) for path in paths)

    found = [sorted(files_of(package)) for package in _packages()]
    # A package with no files is not installed, or is inside an archive.
    return [file for files in found for file in files] if all(found) else []


@functools.cache
def _digest_of_our_source() -> str | None:
    digest = hashlib.sha256()
    try:
        for name, path in _our_files():
            with open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(name) + hashlib.sha256(file.read()).digest())
    except OSError:
        return None
    return digest.hexdigest() if _our_files() and not our_source_was_edited() else None


class _Speller:
    """Writes values as text that is the same in every process. Each node is one of `lines`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[UOp, str] = {}

    def spell(self, value: Any) -> str:
        if value is None or isinstance(value, (int, float, str, DType, np.generic)):
            return repr(value)
        if isinstance(value, UOp):
            return self._name(value)
        if isinstance(value, Array):
            return f"Array({hashlib.sha256(value.data.tobytes()).hexdigest()})"
        if isinstance(value, tuple):
            parts = list(map(self.spell, value))
        elif isinstance(value, frozenset):
            parts = sorted(map(self.spell, value))
        elif dataclasses.is_dataclass(value):
            fields = [field.name for field in dataclasses.fields(value) if field.compare]
            parts = [self.spell(getattr(value, name)) for name in fields]
        else:
            raise _NoKeyError
        return f"{type(value).__name__}({','.join(parts)})"

    def _name(self, root: UOp) -> str:
        names = self._names
        for node in toposort([root], lambda u: () if u in names else u.src):
            if node not in names:
                arg = "" if node.arg is None else self.spell(node.arg)
                operands = "".join([names[x] for x in node.src])
                names[node] = f"%{len(self.lines)}"
                self.lines.append(f"{node.op!s} {operands} {arg} {node.dtype.name} {node.shape}")
        return names[root]
