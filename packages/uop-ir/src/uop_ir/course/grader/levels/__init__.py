"""The steps of the seven labs. Each module has `BRIEF`, the contract in short, and `LEVELS`.

The task sheet and the grader are both made from these, so they cannot drift apart.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence

from uop_ir.course.grader.cases import Level
from uop_ir.errors import UopError


def brief_of(kind: str) -> str:
    return str(importlib.import_module(f"{__name__}.{kind}").BRIEF)


def choose_levels(kind: str, wanted: Sequence[str] | None = None) -> list[tuple[int, Level]]:
    """A stage's levels with their step numbers: all, or those `wanted` by name or by number."""
    levels = list(enumerate(importlib.import_module(f"{__name__}.{kind}").LEVELS, 1))
    for word in wanted or ():
        if not any(word in (str(step), level.name) for step, level in levels):
            names = ", ".join(f"{step} {level.name}" for step, level in levels)
            raise UopError(f"the {kind} has no level `{word}`; it has {names}")
    return [(k, x) for k, x in levels if not wanted or {str(k), x.name}.intersection(wanted)]
