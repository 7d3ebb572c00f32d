"""Fit the constants of the model that chooses a contraction's tiles to this machine.

    python benchmarks/fit_tiles.py                 time every case, and fit
    python benchmarks/fit_tiles.py --times FILE    keep the timings there, and reuse those it has

Each case is compiled with the model's favourite blockings and some random rivals, which are timed
in turn on one thread. The fit seeks constants that predict the times, and above all pick a fast
blocking. Put the line that it prints into `FITTED` in `uop_kernelize/cpu/choose/tile_cost.py`.
"""

import argparse
import json
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import uop_ir
from uop_ir import Graph, Op, toposort
from uop_kernelize.cpu.choose import tiles
from uop_kernelize.cpu.choose.tile_cost import Blocking, Costs, Model
from uop_tensor import Tensor

FAVOURITES, RIVALS, ROUNDS = 3, 17, 15
MOST_SLOWER = 2  # a rival is one that the model takes to be up to this many times slower
REGRET_WEIGHT = 3  # a slow choice counts this many times as much as a wrong prediction
LEAST_COST = 0.05  # where a constant of 0 starts, since no factor would move it
ANCHOR_WEIGHT = 0.002  # it holds a constant in place if the timings say nothing of it


def randn(*shape: int) -> Tensor:
    return Tensor(np.random.default_rng(0).standard_normal(shape, np.float32), requires_grad=True)


def product(m: int, k: int, n: int, turned: str = "") -> Tensor:
    a = randn(k, m).T if "a" in turned else randn(m, k)
    return a @ (randn(n, k).T if "b" in turned else randn(k, n))


def conv(n: int, c: int, size: int, out: int, taps: int = 3, gradient: bool = False) -> Tensor:
    x, w = randn(n, c, size, size), randn(out, c, taps, taps)
    y = x.conv2d(w, padding=taps // 2)
    if not gradient:
        return y
    (y * randn(*y.shape).detach()).sum().backward()
    assert w.grad is not None
    return w.grad


CASES: dict[str, Callable[[], Tensor]] = {
    "square": lambda: product(1024, 1024, 1024),
    "small": lambda: product(128, 784, 128),
    "primes": lambda: product(509, 521, 503),
    "tall": lambda: product(8191, 67, 31),
    "outer": lambda: product(1031, 13, 1033),
    "deep": lambda: product(100, 2000, 90),
    "layer": lambda: product(2048, 128, 512, "b"),
    "layer_gradient": lambda: product(512, 2048, 128, "a"),
    "wide_gradient": lambda: product(128, 2048, 512, "a"),
    "odd_gradient": lambda: product(384, 2048, 128, "a"),
    "scores": lambda: product(512, 64, 512, "b"),
    "at_b": lambda: product(512, 1024, 768, "a"),
    "at_skinny": lambda: product(16, 4096, 1024, "a"),
    "a_bt": lambda: product(512, 1024, 768, "b"),
    "8_rows": lambda: product(8, 2048, 4096),
    "16_rows": lambda: product(16, 1536, 384),
    "32_rows": lambda: product(32, 2048, 4096),
    "24_rows_bt": lambda: product(24, 1024, 3000, "b"),
    "conv": lambda: conv(16, 16, 28, 32),
    "conv_rgb": lambda: conv(2, 3, 224, 16),
    "conv_single": lambda: conv(1, 64, 56, 64),
    "conv_deep": lambda: conv(1, 512, 7, 512),
    "conv_middle": lambda: conv(16, 32, 14, 64),
    "conv_primes": lambda: conv(5, 17, 31, 37),
    "widen": lambda: conv(4, 24, 56, 144, 1),
    "narrow": lambda: conv(4, 144, 56, 24, 1),
    "widen_small": lambda: conv(1, 160, 7, 960, 1),
    "conv_gradient": lambda: conv(4, 64, 16, 64, gradient=True),
    "conv_gradient_batch": lambda: conv(64, 32, 14, 64, gradient=True),
    "conv_gradient_wide": lambda: conv(2, 48, 64, 16, gradient=True),
    "conv_gradient_deep": lambda: conv(16, 256, 8, 128, gradient=True),
    "widen_gradient": lambda: conv(4, 24, 56, 144, 1, gradient=True),
}


class Sample(NamedTuple):
    model: Model
    blocking: Blocking
    seconds: float


class Case:
    """A graph, and a model of its first contraction for each axis that could be in the lanes."""

    def __init__(self, y: Tensor) -> None:
        (value,) = uop_ir.inline_calls([y.uop])
        inputs = [node for node in toposort([value]) if node.op is Op.ARRAY]
        self.graph = Graph.of(inputs, [value])
        self.buffers = [aligned(x.arg.data) for x in inputs] + [aligned(y.numpy())]
        works: list[Any] = []
        with uop_ir.options(scheduler=lambda work, _: works.append(work)):
            uop_ir.make_plan(self.graph, default_numerics="fast")
        self.work = next(work for work in works if work.columns)
        lanes = (lane for side in self.work.product.sides for lane in side.axes)
        self.models = {self.work.name(lane): Model(self.work, lane) for lane in lanes}

    def choices(self) -> list[tuple[str, Blocking]]:
        cycles = {
            (lane, blocking): model.estimate(blocking).time(0)
            for lane, model in self.models.items()
            for blocking in tiles.blockings(model)
        }
        ranked = sorted(cycles, key=cycles.__getitem__)
        near = [x for x in ranked[FAVOURITES:] if cycles[x] < MOST_SLOWER * cycles[ranked[0]]]
        weights = [(cycles[ranked[0]] / cycles[x]) ** 8 for x in near]
        rivals = random.Random(0).choices(near, weights, k=RIVALS) if near else []
        return list(dict.fromkeys(ranked[:FAVOURITES] + rivals))

    def timer(self, lane: str, blocking: Blocking) -> Callable[[], float]:
        schedule = tiles.schedule_for(self.models[lane], blocking)
        pin = {str(self.work): schedule}
        with uop_ir.options(scheduler=lambda work, _: pin.get(str(work)), threads=1):
            compiled = uop_ir.compile(self.graph, default_numerics="fast")
        notes = ["".join(kernel.note.schedules) for kernel in compiled.plan.kernels]
        k = next(k for k, note in enumerate(notes) if str(schedule) in note)

        def seconds() -> float:
            compiled.run(self.buffers)
            start = time.thread_time()
            compiled.program.run(self.buffers, k, k + 1)
            return time.thread_time() - start

        return seconds


def aligned(array: np.ndarray) -> np.ndarray:
    raw = np.empty(array.size + 16, np.float32)
    start = -raw.ctypes.data % 64 // 4
    raw[start : start + array.size] = array.ravel()
    return raw[start : start + array.size]


def samples_of(case: Case, known: list[Any]) -> list[Sample]:
    """The `known` timings, to which those of today's choices are added."""
    seen = {(lane, Blocking(*blocking)) for lane, blocking, _ in known}
    timers = {x: case.timer(*x) for x in case.choices() if x not in seen}
    rounds = [[timer() for timer in timers.values()] for _ in range(ROUNDS)]
    known += [[*x, min(times)] for x, *times in zip(timers, *rounds, strict=True)]
    return [Sample(case.models[lane], Blocking(*blocking), t) for lane, blocking, t in known]


def judge(costs: Costs, cases: Sequence[list[Sample]]) -> tuple[float, list[float]]:
    """The mean error of the times in a case, and how much slower than the best each pick is."""
    errors, regrets = [], []
    for samples in cases:
        for sample in samples:
            sample.model.costs = costs
        cycles = [x.model.estimate(x.blocking).time(0) for x in samples]
        logs = [math.log(x.seconds / n) for x, n in zip(samples, cycles, strict=True)]
        middle = statistics.median(logs)
        errors += [abs(log - middle) for log in logs]
        regrets.append(samples[np.argmin(cycles)].seconds / min(x.seconds for x in samples))
    return statistics.fmean(errors), regrets


def fit(start: Costs, cases: Sequence[list[Sample]]) -> Costs:
    """Scale one constant at a time, by ever smaller factors, for as long as that helps."""

    def loss(costs: Costs) -> float:
        error, regrets = judge(costs, cases)
        moved = sum(abs(math.log(a / b)) for a, b in zip(costs, start, strict=True))
        return error + REGRET_WEIGHT * (statistics.fmean(regrets) - 1) + ANCHOR_WEIGHT * moved

    best = start = Costs(*(max(x, LEAST_COST) for x in start))
    for factor in (4, 2, 1.4, 1.15):
        while True:
            scaled = [(k, x * f) for k, x in best._asdict().items() for f in (factor, 1 / factor)]
            rival = min((best._replace(**{k: float(f"{x:.2g}")}) for k, x in scaled), key=loss)
            if loss(rival) >= loss(best):
                break
            best = rival
    return best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help=" ".join(CASES))
    parser.add_argument("--times", type=Path, help="a JSON file of timings from this machine")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    names = args.cases or list(CASES)
    times = json.loads(args.times.read_text()) if args.times and args.times.exists() else {}
    cases = [samples_of(Case(CASES[name]()), times.setdefault(name, [])) for name in names]
    if args.times:
        args.times.write_text(json.dumps(times))

    model = cases[0][0].model
    fitted = fit(today := model.costs, cases)
    (error, before), (new_error, after) = judge(today, cases), judge(fitted, cases)
    print("| case | pick / best, today | fitted |\n| --- | --- | --- |")
    for name, a, b in zip(names, before, after, strict=True):
        print(f"| {name} | {a:.2f} | {b:.2f} |")
    print(f"| mean | {statistics.fmean(before):.2f} | {statistics.fmean(after):.2f} |")
    print(f"\nThe mean error of a predicted time is {error:.0%} today, and {new_error:.0%} fitted.")
    print(f"{model.target.vector_bytes}: {fitted},")


if __name__ == "__main__":
    main()
