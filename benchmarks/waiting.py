"""How long a user waits, beside the peers: prints each ratio and its bar as a Markdown table.

    python benchmarks/waiting.py                  # every row, in about two minutes
    python benchmarks/waiting.py gpt line -r 5    # some of mlp, call, line and gpt

A ratio is the peer's time divided by ours, within one round. Every round starts on an empty cache,
and the peers take turns. Results must agree between peers, and have the same bits from an empty
cache and a warm one. Leave the machine otherwise idle.
"""

import argparse
import json
import os
import statistics
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from compare import HERE, RIVALS, Runner, print_table


class Row(NamedTuple):
    label: str
    workload: str
    ours: str
    peers: tuple[str, ...]
    bar: float
    key: str = "ms"


ROWS = {
    "mlp": [
        Row("mlp_step", "mlp_step", "uop", RIVALS, 1.5),
        Row("mlp_step without jit", "mlp_step", "uop_plain", RIVALS, 1.0),
    ],
    "call": [Row("a jitted call", "call", "uop", ("jax",), 1.0)],
    "line": [Row("a new line at the prompt", "line", "uop", ("cc",), 0.5)],
    "gpt": [
        Row("the first gpt_step, empty cache", "gpt_step", "uop", ("jax",), 1.6, "first_ms"),
        Row("the same, second process", "gpt_step", "uop_warm", ("jax",), 6.0, "first_ms"),
    ],
}


def measure(runner: Runner, workload: str, label: str) -> np.ndarray:
    """Run one process, note its figures, and give what it computed."""
    peer = label.removesuffix("_warm")
    if workload.endswith("_step"):
        return runner.measure(peer, workload, label)
    output, process = runner.execute(HERE / "fixed_costs.py", peer, workload)
    figures = {"ms": process["wall_ms"]} | json.loads(output.splitlines()[-1])
    runner.results[workload, label].append(figures)
    return np.array(figures.get("losses", []))


def one_round(runner: Runner, rows: list[Row]) -> None:
    runner.empty_cache()
    workload, labels = rows[0].workload, [*(row.ours for row in rows), *rows[0].peers]
    results = {label: measure(runner, workload, label) for label in labels}
    for label, result in results.items():
        tolerance = 0 if label == "uop_warm" else 1e-3
        if not np.allclose(result, results["uop"], rtol=tolerance, atol=0):
            raise SystemExit(f"{workload}: uop and {label} disagree")


def cells(runner: Runner, row: Row) -> list[str | float]:
    times = {peer: runner.median(row.workload, peer, row.key) for peer in row.peers}
    fastest = min(times, key=times.get)
    ratios = runner.ratios(row.workload, row.ours, list(row.peers), row.key)
    return [
        row.label,
        runner.ratio(row.workload, row.ours, list(row.peers), row.key),
        f"{row.bar:.1f}, {'met' if statistics.median(ratios) >= row.bar else 'missed'}",
        runner.median(row.workload, row.ours, row.key),
        f"{times[fastest]:.4g} ({fastest})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measures", nargs="*", default=list(ROWS), metavar="MEASURE")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each steady measurement")
    args = parser.parse_args()
    if unknown := set(args.measures) - set(ROWS):
        parser.error(f"no measure {unknown.pop()}; there are {', '.join(ROWS)}")
    if args.rounds < 1:
        parser.error("there must be at least one round")

    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), args)
        # An installed package has its bytecode, as the peers do. A checkout may not have it yet.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        runner.execute(HERE / "fixed_costs.py", "uop", "line")
        for _ in range(args.rounds):
            for name in args.measures:
                one_round(runner, ROWS[name])
    table = [cells(runner, row) for name in args.measures for row in ROWS[name]]
    print_table(["measure", "ratio", "bar", "uop, ms", "peer, ms"], table)


if __name__ == "__main__":
    main()
