"""Loops that take each of a fold's terms exactly once, a run and then a slice at a time.

    |------------- run -------------|------------- run -------------|
    start                                                      stop        extent
    |-- slice --|-- slice --|- slice|-- slice --|-- slice --|--|. . . . . . |

Runs belong to the fold's order. Slices only serve the caches, and their terms continue the run's
total. A slice lies in a *window* of a fixed size, which can be copied whole without leaving memory.
"""

from __future__ import annotations

from typing import NamedTuple

from uop_ir import UOp
from uop_kernelize.cpu.boxes import box_shape
from uop_kernelize.cpu.writer import Writer
from uop_kernelize.nests.cost import ceil_div
from uop_kernelize.nests.nest import ZERO, Nest, extent, least, steps_for, tidied


class Slices(NamedTuple):
    """`runs` count the runs, and `outer` the slices of one. `inner` walk a slice's window.

    `origin` gives the fold's axes in terms of all those. `steps` are loops over just the slice's
    terms, and `at_step` gives `inner` in terms of them.
    """

    runs: list[UOp]
    outer: list[UOp]
    inner: list[UOp]
    origin: dict[UOp, UOp]
    steps: list[UOp]
    at_step: dict[UOp, UOp]


def slices_of(nest: Nest, depth: int | None, writer: Writer, multiple: int = 1) -> Slices:
    """Slices of about `depth` terms, or else one for each run."""
    spans = [nest.span(axis) for axis in nest.fold_axes]
    widths = [min(span.run.bounds[1], extent(span.axis)) for span in spans]
    cut, part = box_shape(widths, depth, multiple) if depth else (-1, 1)
    found = Slices([], [], [], {}, [], {})

    def loop(loops: list[UOp], count: UOp, most: int) -> UOp:
        """A range that counts to `count`. Where that is at most 1, the steps inside it stop."""
        count = least(count, most)
        if count.bounds[1] <= 1:
            return ZERO
        loops.append(writer.axis(count))
        return loops[-1]

    for k, ((axis, start, stop, run), width) in enumerate(zip(spans, widths, strict=True)):
        size = 1 if k < cut else part if k == cut else width
        stop = least(stop, writer.limits.get(axis, stop))
        most_runs = ceil_div(extent(axis), max(run.bounds[0], 1))
        first = tidied(start + loop(found.runs, steps_for(stop - start, run), most_runs) * run)
        left = least(stop - first, run)
        done = loop(found.outer, steps_for(left, size), ceil_div(width, size)) * size
        first, left = tidied(first + done), least(left - done, size)

        corner = least(first, extent(axis) - size)
        inside = axis if size == extent(axis) else writer.axis(size)
        if inside is not axis:
            found.origin[axis] = tidied(corner + inside)
        if inside is ZERO:
            continue
        if stop.bounds[0] < extent(axis):
            writer.limit(inside, stop - corner)
        skipped = tidied(first - corner)
        whole = skipped is ZERO and left.bounds[0] == size
        step = inside if whole else writer.axis(left)
        found.inner.append(inside)
        found.steps.append(step)
        if not whole:
            found.at_step[inside] = tidied(skipped + step)
    return found if found.inner else found._replace(inner=[ZERO], steps=[ZERO])
