"""Whole jobs beside PyTorch: prints three ratios for each, with their bars, as a Markdown table.

    python benchmarks/whole_jobs.py                    # every job
    python benchmarks/whole_jobs.py lstm unet -r 5     # some of them, five rounds

A ratio is PyTorch's time divided by ours, within one round: for the whole process on an empty
cache, for a second process, and for a steady step. Losses must agree with PyTorch's, and have the
same bits in both of our processes. Leave the machine otherwise idle.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from compare import HERE, Runner, print_table


class Job(NamedTuple):
    """A file of `jobs/` with its flags, and a bar or None for each of the three ratios."""

    command: str
    bars: tuple[float | None, float | None, float | None]


JOBS = {
    "lengths": Job("lengths.py", (1.0, 2.0, 2.0)),
    "lstm": Job("lstm.py --model layer", (1.0, 3.0, 1.0)),
    "lstm_loop": Job("lstm.py --model loop", (1.0, 3.0, 1.0)),
    "experts": Job("experts.py", (0.5, 1.0, 0.5)),
    "mobilenet": Job("mobilenet.py", (None, None, 2.0)),
    "unet": Job("unet.py", (1.0, 3.0, 1.6)),
}
# Each ratio's title, the process of ours that it is about, and the figure that it compares.
RATIOS = [
    ("process, empty cache", "uop", "wall_ms"),
    ("process, warm", "uop_warm", "wall_ms"),
    ("steady step", "uop_warm", "ms"),
]


def one_round(runner: Runner, name: str) -> None:
    runner.empty_cache()
    file, *flags = JOBS[name].command.split()
    for label in ("uop", "uop_warm", "torch"):
        output, process = runner.execute(HERE / "jobs" / file, label.removesuffix("_warm"), *flags)
        runner.results[name, label].append(process | json.loads(output.splitlines()[-1]))
        losses, first = (runner.results[name, each][-1]["losses"] for each in (label, "uop"))
        if not np.allclose(losses, first, rtol=1e-3 if label == "torch" else 0, atol=0):
            raise SystemExit(f"{name}: uop and {label} disagree")


def rows_for(runner: Runner, name: str) -> list[list[str | float]]:
    rows: list[list[str | float]] = []
    for (title, ours, key), bar in zip(RATIOS, JOBS[name].bars, strict=True):
        ratio = statistics.median(runner.ratios(name, ours, ["torch"], key))
        verdict = "" if bar is None else f"{bar:.1f}, {'met' if ratio >= bar else 'missed'}"
        times = (runner.median(name, label, key) for label in (ours, "torch"))
        rows.append([name, title, runner.ratio(name, ours, ["torch"], key), verdict, *times])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=list(JOBS), metavar="JOB")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no job {unknown.pop()}; there are {', '.join(JOBS)}")
    if args.rounds < 1:
        parser.error("there must be at least one round")

    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), args)
        # An installed package has its bytecode, as PyTorch does. A checkout may not have it yet.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        runner.execute(HERE / "jobs" / "lstm.py", "uop", "--steps=2", "--calls=1")
        if "lengths" in args.jobs:  # so that no timed process downloads the model
            runner.execute(HERE / "jobs" / "lengths.py", "torch", "--calls=1")
        for _ in range(args.rounds):
            for name in args.jobs:
                one_round(runner, name)
    table = [row for name in args.jobs for row in rows_for(runner, name)]
    print_table(["job", "what is timed", "ratio", "bar", "uop, ms", "PyTorch, ms"], table)


if __name__ == "__main__":
    main()
