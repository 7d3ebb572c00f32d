"""Compile a .uir program, and time each of its kernels.

It computes the buffers' outputs, from fresh buffers each time, and keeps each kernel's best time.
UOP_OPT, UOP_THREADS and UOP_NUMERICS apply.

example:
    uop bench --repeats 20 program.uir
"""

from __future__ import annotations

import argparse
import time

import uop_ir
from uop_ir.cli.program import add_file_argument, on_program
from uop_ir.errors import UopError
from uop_ir.text.module import Module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument("--repeats", type=int, default=10, metavar="N", help="runs (default: 10)")


@on_program
def run(module: Module, args: argparse.Namespace) -> int:
    if args.repeats < 1:
        raise UopError(f"--repeats is {args.repeats}; it must be 1 or more")
    if not module.outputs:
        raise UopError(f"{module.file} writes no buffer, so it has no kernels to time")
    start = time.perf_counter()
    compiled = uop_ir.compile(module.graph())
    compile_seconds = time.perf_counter() - start

    runs = [compiled.profile(module.arrays()) for _ in range(args.repeats)]
    best = [min(times, key=lambda t: t.seconds) for times in zip(*runs, strict=True)]
    for number, timing in enumerate(best):
        print(f"{number:4} {timing}")
    seconds = sum(timing.seconds for timing in best)
    gflops = sum(timing.kernel.note.flops for timing in best) / seconds / 1e9 if seconds else 0.0
    print(f"{'total':<29} {seconds * 1e3:9.3f} ms {gflops:8.2f} GFLOP/s")
    print(f"{len(best)} kernels, best of {args.repeats}; compiled in {compile_seconds:.2f} s")
    return 0
