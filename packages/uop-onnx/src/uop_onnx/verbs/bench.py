"""Time an ONNX model: each of its kernels, and whole calls.

UOP_OPT, UOP_THREADS and UOP_NUMERICS apply.

example:
    uop bench model.onnx --size batch=16 --size sequence=128
"""

from __future__ import annotations

import argparse
import statistics
import time

import uop_ir
from uop_ir import UopError
from uop_onnx.model import Model
from uop_onnx.verbs.common import Arrays, add_model_arguments, on_model, outputs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--repeats", type=int, default=10, metavar="N", help="runs (default: 10)")


@on_model
def run(model: Model, inputs: Arrays, args: argparse.Namespace) -> int:
    def seconds() -> float:
        start = time.perf_counter()
        outputs_of(model, inputs)
        return time.perf_counter() - start

    if args.repeats < 1:
        raise UopError(f"--repeats is {args.repeats}; it must be 1 or more")
    first, call = seconds(), statistics.median(seconds() for _ in range(args.repeats))
    with uop_ir.profiling(args.repeats) as timings:
        outputs_of(model, inputs)
    for number, timing in enumerate(timings):
        print(f"{number:4} {timing}")
    total = sum(timing.seconds for timing in timings)
    gflops = sum(timing.gflops * timing.seconds for timing in timings) / total if total else 0.0
    print(f"{'total':<29} {total * 1e3:9.3f} ms {gflops:8.2f} GFLOP/s")
    print(f"{len(timings)} kernels, best of {args.repeats}")
    print(f"a call takes {call * 1e3:.3f} ms (median); the first took {first:.2f} s")
    return 0
