"""Schedules: frozen records that say how a nest's loops are to run, and never what they compute.

A schedule names axes as its `Work` does: "i0", "i1"... count outputs, and "k0", "k1"... terms.
These fields mean the same in each:

    lane, lanes   the axis that goes in the vector lanes, and how many lanes: a power of two
    tasks         at most how many parts the outer loops are cut into, for threads to share

A size need not divide its axis. The last vector, tile or block is moved back until it fits, and so
overlaps the one before. `tasks` is ignored where there can be no thread loop.
"""

from __future__ import annotations

from dataclasses import MISSING, dataclass, fields


@dataclass(frozen=True, repr=False)
class Record:
    """Prints as the call that makes it, less the fields that are at their defaults."""

    def __repr__(self) -> str:
        pairs = ((field, getattr(self, field.name)) for field in fields(self))
        shown = (f"{f.name}={x!r}" for f, x in pairs if f.default is MISSING or x != f.default)
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclass(frozen=True, repr=False)
class Loops(Record):
    """A loop for each axis, in `order` from the outermost. It suits any nest.

        for i0:                        Loops(("i0", "k0", "i1"), lane="i1", lanes=8)
            for k0:
                for i1 in steps of 8:
                    vector l: total[i1 + l] += a[i0, k0] * b[k0, i1 + l]

    The lanes hold outputs, and a step of the lane axis takes `vectors` vectors. The loops named in
    `unroll` are written out.
    """

    order: tuple[str, ...]
    lane: str | None = None
    lanes: int = 1
    vectors: int = 1
    unroll: tuple[str, ...] = ()
    tasks: int = 1


@dataclass(frozen=True, repr=False)
class Squares(Record):
    """For a nest with no fold: squares of `lanes` steps along `row` by `lanes` along `lane`.

    An operand that is contiguous along `row` can then be transposed in registers. For a nest that
    updates in place, `lanes` must divide both axes.
    """

    row: str
    lane: str
    lanes: int
    tasks: int = 1


@dataclass(frozen=True, repr=False)
class Passes(Record):
    """For a long fold with outputs in the lanes, such as the sums of a matrix's columns.

    The lane axis is cut into `strips`. Each pass over a strip folds `depth` more terms into it,
    `vectors` vectors at a time, so memory is read nearly in order. Where the fold's order has runs
    of its own, a pass takes one of those. With no `lane`, each output is made alone.
    """

    lane: str | None
    lanes: int
    depth: int
    vectors: int = 1
    strips: int = 1
    tasks: int = 1


@dataclass(frozen=True, repr=False)
class Partials(Record):
    """For a fold with terms in the lanes, such as the sums of a matrix's rows. It reorders them.

    Each output has `vectors` vectors of partial results, which are joined at the end. `rows`
    outputs along the axis `row` are made side by side, and so share their loads.

    `unroll` writes out the loop along the lane axis, with those of the fold's other axes that have
    only two steps. `prefetch` fetches the rows of a later band of outputs.

    Two more fields keep the order of the terms too. With `rolled`, the loop over the vectors is not
    written out. With `across`, it is the `rows` outputs that go in the lanes, and the partial
    results wait in scratch: this suits terms that lie side by side along `row`.
    """

    lane: str
    lanes: int
    vectors: int = 1
    row: str | None = None
    rows: int = 1
    tasks: int = 1
    unroll: bool = False
    prefetch: bool = False
    rolled: bool = False
    across: bool = False


@dataclass(frozen=True, repr=False)
class Tiles(Record):
    """For a contraction: register tiles of `rows` rows by `vectors` vectors along `lane`.

    A task is a block of about `height` by `width` outputs, summed `depth` terms at a time. None
    stands for the whole axis. A panel is the part of the lane side that a column of tiles reads.

    `pack_panel` and `pack_rows` copy operands to dense scratch first; a panel is always packed if
    the block's width leaves its last one part empty. `turn_rows` packs each row's terms side by
    side. With `strips`, one row of tiles is finished before the next is begun. `unroll` writes the
    innermost of several fold loops out. The `prefetch` fields fetch large arrays ahead of use.
    """

    lane: str
    lanes: int
    rows: int = 1
    vectors: int = 1
    height: int | None = None
    width: int | None = None
    depth: int | None = None
    pack_panel: bool = False
    pack_rows: bool = False
    turn_rows: bool = False
    strips: bool = False
    unroll: bool = False
    prefetch_results: bool = False
    prefetch_panel: bool = False
    tasks: int = 1
    prefetch_rows: bool = False


Schedule = Loops | Squares | Passes | Partials | Tiles


@dataclass(frozen=True, repr=False)
class Rows(Record):
    """For a kernel whose nests fusion has grouped by rows: all of them, `height` rows at a time.

    No tile crosses a multiple of `period`. The nest numbered `prefetch` also fetches the memory
    that comes next. Each nest has its own schedule for one tile.
    """

    rows: int
    period: int
    height: int
    prefetch: int | None = None
    tasks: int = 1
