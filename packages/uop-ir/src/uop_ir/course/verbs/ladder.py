"""Plot what each step of the scheduler lab gains, on a 1024 x 1024 x 1024 product.

It takes the scheduler's schedule for the product, and times it with the later steps taken off:
threads, then blocks and packing, register tiles, vectors, and last the order of the loops. The last
bar is uop's own scheduler. UOP_THREADS and UOP_NUMERICS (by default `fast`) apply.

examples:
    uop ladder
    uop ladder my_scheduler:schedule --out ladder.svg
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from functools import partial
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

import uop_ir
from uop_ir import Compiled, Graph, Op, UOp, UopError, dtypes, options
from uop_ir.course.grader.speed import STEPS, Scheduler, best_times, cut_down

# Each bar is the best of as many runs as fit in about this many seconds, and of at least one.
_SECONDS, _MOST_RUNS = 1.0, 15
_LARGEST = 4096


class Rung(NamedTuple):
    name: str
    gflops: float
    schedule: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", nargs="?", metavar="MODULE:ATTRIBUTE", help="or a registered name (default: ours)")
    add("--out", type=Path, default=Path("ladder.svg"), metavar="FILE", help="default: ladder.svg")
    add("--size", type=int, default=1024, metavar="N", help="the matrices' side (default: 1024)")


def run(args: argparse.Namespace) -> int:
    if not 2 <= args.size <= _LARGEST:
        raise UopError(f"--size is {args.size}; it must be from 2 to {_LARGEST}")
    if args.out.suffix.lower() != ".svg" or args.out.is_dir() or not args.out.parent.is_dir():
        raise UopError(f"cannot write {args.out}: name an .svg file in a folder that exists")
    sys.path.append(os.getcwd())  # as for `uop check`, the module may be in this folder
    with options(scheduler=args.spec):
        name, theirs = uop_ir.stage_name("scheduler"), uop_ir.stage("scheduler")
    try:
        rungs = climb(theirs, args.size)
    except NotImplementedError as error:
        raise UopError(f"{name} has no schedule for the product yet: {error}") from None
    context = uop_ir.settings().context("fast")
    title = f"{name}: a {args.size}³ product, {context.numerics} numerics"
    title += f", {context.threads} thread{'s' * (context.threads > 1)}"
    args.out.write_text(plot(title, rungs), encoding="utf-8")
    top = max(rung.gflops for rung in rungs)
    for rung in rungs:
        bar = "#" * round(40 * rung.gflops / top)
        print(f"{rung.name:<10} {rung.gflops:7.1f} GFLOP/s  {bar}")
    print(f"\n{name} reaches {rungs[-2].gflops / rungs[-1].gflops:.2f} of ours. Wrote {args.out}")
    return 0


def climb(scheduler: Scheduler, size: int) -> list[Rung]:
    """A rung for each step that changes the schedule, and then one for our scheduler."""
    a, b = (UOp.param(k, dtypes.f32, (size, size)) for k in range(2))
    left, right = a.permute((1, 0)).reshape((size, size, 1)), b.reshape((size, 1, size))
    terms = left.expand((size,) * 3) * right.expand((size,) * 3)
    graph = Graph.of([a, b], [terms.reduce(Op.ADD)])
    arrays = [np.ones(size * size, np.float32) for _ in graph.buffers]

    def compiled(choice: Scheduler | str) -> Compiled:
        with options(scheduler=choice):
            return uop_ir.compile(graph, default_numerics="fast")

    def answering(work: object, context: uop_ir.Context) -> object:
        if (schedule := scheduler(work, context)) is None:
            raise NotImplementedError("it returns None")
        return schedule

    programs: dict[str, Compiled] = {}
    for step in STEPS:
        program = compiled(cut_down(answering, step))
        if all(program.source != earlier.source for earlier in programs.values()):
            programs[step] = program
    programs["ours"] = compiled("default")
    runs = [partial(program.run, arrays) for program in programs.values()]
    seconds = best_times(runs, 1, time.perf_counter)
    for done in range(1, _MOST_RUNS):
        quick = [k for k, best in enumerate(seconds) if best * done < _SECONDS]
        again = best_times([runs[k] for k in quick], 1, time.perf_counter)
        for k, taken in zip(quick, again, strict=True):
            seconds[k] = min(seconds[k], taken)
    return [
        Rung(name, 2 * size**3 / taken / 1e9, program.plan.kernels[0].note.schedules[0])
        for (name, program), taken in zip(programs.items(), seconds, strict=True)
    ]


def plot(title: str, rungs: list[Rung]) -> str:
    """A bar for each rung, as SVG. Pointing at a bar shows its schedule."""
    left, length, top, step = 100, 480, 64, 34
    scale, height = length / max(rung.gflops for rung in rungs), top + step * len(rungs) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 {height}" width="720"'
        ' font-family="sans-serif" font-size="14" role="img">',
        f'<title>{escape(title)}</title><rect width="100%" height="100%" fill="white"/>',
        f'<text x="16" y="26" font-weight="bold">{escape(title)}</text>',
        '<text x="16" y="48" fill="#555">GFLOP/s after each step, and its gain</text>',
    ]
    for k, rung in enumerate(rungs):
        y, width, is_ours = top + k * step, max(rung.gflops * scale, 1), rung.name == "ours"
        gain = f" ({rung.gflops / rungs[k - 1].gflops:.1f}&#215;)" if k and not is_ours else ""
        parts += [
            f'<text x="{left - 8}" y="{y + 17}" text-anchor="end">{rung.name}</text>',
            f'<rect x="{left}" y="{y}" width="{width:.1f}" height="24"'
            f' fill="{"#888" if is_ours else "#2a6fb0"}"><title>{escape(rung.schedule)}</title>',
            f'</rect><text x="{left + width + 6:.1f}" y="{y + 17}">{rung.gflops:.1f}{gain}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
