"""What a front end tells a renderer that is to export a program.

Exporting is an optional part of the renderer's contract: an attribute `export` like `Exporter`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from uop_ir.dtype import DType
from uop_ir.graph import Graph


@dataclass(frozen=True, eq=False)
class Port:
    """What one of a graph's buffers is to the caller of the exported program.

    An "input" is an argument, with an example in `data`. A "weight" stays from call to call, and
    starts as `data`. An "output" is a result, and may have the example's in `data`. A "hidden"
    buffer is written and not returned; once every check has passed, it is copied over the port that
    it `replaces`, if any. A "row" is an i64 that tells a `Variant` which of its cases is run.
    """

    role: Literal["input", "weight", "output", "hidden", "row"]
    name: str
    dtype: DType
    shape: tuple[int, ...]
    data: NDArray[Any] | None = None
    replaces: Port | None = None


@dataclass(frozen=True)
class Variant:
    """A graph, with a port for each buffer. A buffer of larger shape has its port in a corner."""

    graph: Graph
    ports: Sequence[Port]
    shapes: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Sizing:
    """A program that takes sizes. Each combination of their `ranges`, in order, is a case.

    `places` has each case's variant and row. `shapes` has each case's shape for the ports whose
    shape changes; such a port's own is the largest, and its data is for the `example` sizes.
    """

    ranges: Mapping[str, range]
    example: tuple[int, ...]
    variants: Sequence[Variant]
    places: Sequence[tuple[int, int]]
    shapes: Mapping[Port, Sequence[tuple[int, ...]]]


class Exporter(Protocol):
    def __call__(
        self,
        graph: Graph,
        ports: Sequence[Port],
        folder: Path,
        /,
        *,
        name: str,
        target: str,
        threads: int,
        embed: bool,
    ) -> list[Path]:
        """Write `graph`, which has a buffer for each port, as files that need no Python.

        A renderer may also have `export_sized`, which takes a `Sizing` in the place of the graph.
        """
