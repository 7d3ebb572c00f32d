"""The marking scheme: the levels that every submission meets, and what each is worth."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from uop_ir.course.grader.cases import Case, Level
from uop_ir.course.grader.grading import read_case
from uop_ir.course.grader.judges import our_stages
from uop_ir.course.grader.levels import choose_levels
from uop_ir.errors import UopError


@dataclass(frozen=True)
class Part:
    """A level with its cases made. `step` is its number in the lab, or None if it is hidden."""

    step: int | None
    level: Level
    points: float = 1

    @property
    def is_hidden(self) -> bool:
        return self.step is None


def marking_scheme(
    kind: str,
    wanted: Sequence[str] | None,
    seed: int,
    count: int | None,
    hidden: Path | None,
    points: Sequence[tuple[str, float]],
) -> list[Part]:
    """The lab's `wanted` levels and the `hidden` ones. `points` name a level, or give its step."""
    with our_stages():
        parts = [
            Part(step, replace(level, fixed=level.cases(seed, count), random=None, asks=()))
            for step, level in choose_levels(kind, wanted)
        ]
    parts += [Part(None, level) for level in _hidden_levels(hidden)] if hidden else []
    places = {str(part.step): k for k, part in enumerate(parts) if not part.is_hidden}
    places |= {part.level.name: k for k, part in enumerate(parts)}
    for word, worth in points:
        if word not in places:
            names = ", ".join(part.level.name for part in parts)
            raise UopError(f"--points: no level `{word}` is being graded; there are {names}")
        parts[places[word]] = replace(parts[places[word]], points=worth)
    return parts


def _hidden_levels(folder: Path) -> list[Level]:
    """The level "hidden" has the folder's own files, and "hidden/NAME" has those of a subfolder."""
    levels: dict[str, list[Case]] = defaultdict(list)
    for file in sorted(folder.rglob("*.[uU][iI][rR]")):
        place = file.relative_to(folder)
        if not any(part.startswith(".") for part in place.parts):
            text, asks = read_case(file)
            name = f"hidden/{place.parts[0]}" if len(place.parts) > 1 else "hidden"
            levels[name].append(Case(str(place), (), asks=tuple(asks), source=text))
    if not levels:
        raise UopError(f"--hidden: expected a folder of .uir cases, found none in {folder}")
    return [Level(name, "", levels[name]) for name in sorted(levels)]
