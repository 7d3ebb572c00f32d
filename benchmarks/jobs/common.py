"""What the jobs share. `JOB.py uop|torch` runs one whole, as a user writes it.

It prints a line of JSON with its losses, and the times of its first step and of a steady one.
`../whole_jobs.py` also times the process from outside. Import this first: it sets the threads.
"""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ.update(UOP_THREADS="2", OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import numpy as np

T = Any  # a tensor of either peer
Step = Callable[[], float]
Arrays = dict[str, np.ndarray]


def options(about: str, calls: int, **others: Any) -> argparse.Namespace:
    """The command line: the peer, `--calls`, and a flag for each of `others`, with its default."""
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("peer", choices=["uop", "torch"])
    for name, default in {"calls": calls, **others}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def uniform_weights(shapes: dict[str, tuple[int, ...]], fan: int | None = None) -> Arrays:
    """The same numbers for both peers, in ±1/√fan. By default, that is the size of a row."""
    rng = np.random.default_rng(0)
    return {
        name: (rng.uniform(-1, 1, shape) / (fan or math.prod(shape[1:])) ** 0.5).astype(np.float32)
        for name, shape in shapes.items()
    }


def trained(optimizer: Any, loss: T) -> T:
    """Take one step down `loss`, and give it."""
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def run(step: Step, calls: int) -> None:
    """A steady step is the median of the later half."""
    losses, ms = [], []
    for _ in range(calls):
        start = time.perf_counter()
        losses.append(step())
        ms.append((time.perf_counter() - start) * 1e3)
    steady = statistics.median(ms[calls // 2 :])
    print(json.dumps({"first_ms": ms[0], "ms": steady, "losses": losses}))
