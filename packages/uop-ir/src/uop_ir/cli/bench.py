"""Compile a .uir program, and time each of its kernels.

It computes the buffers' outputs, from fresh buffers each time, and keeps each kernel's best time.
UOP_OPT, UOP_THREADS and UOP_NUMERICS apply.

example:
    uop bench --repeats 20 program.uir
"""

from __future__ import annotations

import argparse
import time
from dataclasses import replace

import numpy as np

import uop_ir
from uop_ir import Compiled, Kernel, KernelTime, Op, Plan, Storage, UOp, dtypes
from uop_ir.cli.program import add_file_argument, on_program
from uop_ir.driver.pipeline import render_plan
from uop_ir.errors import UopError
from uop_ir.statements import map_statements
from uop_ir.swap.boundary import call_stage
from uop_ir.text.module import Module
from uop_ir.work import count_flops, flops_by_loop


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
    best = []
    for times, flops in zip(zip(*runs, strict=True), _flops(compiled, module), strict=True):
        kernel = replace(times[0].kernel, note=replace(times[0].kernel.note, flops=flops))
        best.append(KernelTime(kernel, min(timing.seconds for timing in times)))
    for number, timing in enumerate(best):
        print(f"{number:4} {timing}")
    seconds = sum(timing.seconds for timing in best)
    gflops = sum(timing.kernel.note.flops for timing in best) / seconds / 1e9 if seconds else 0.0
    print(f"{'total':<29} {seconds * 1e3:9.3f} ms {gflops:8.2f} GFLOP/s")
    print(f"{len(best)} kernels, best of {args.repeats}; compiled in {compile_seconds:.2f} s")
    return 0


def _flops(compiled: Compiled, module: Module) -> list[int]:
    """Each kernel's float ops. Where data sets a loop's count, they are counted in one more run."""
    plan = compiled.plan
    known = [kernel.note.flops or count_flops(kernel.body) for kernel in plan.kernels]
    tally = np.array([flops or 0 for flops in known], np.int64)
    if None in known:
        # The tally is a new first buffer, so every other one moves up a place.
        moved = [s if s.slot is None else replace(s, slot=s.slot + 1) for s in plan.buffers]
        kernels = [replace(k, args=tuple(arg + 1 for arg in k.args)) for k in plan.kernels]
        for k in (k for k, flops in enumerate(known) if flops is None):
            kernels[k] = _counting(kernels[k], k, tally.size)
        plan = Plan((Storage(dtypes.i64, tally.size, 0), *moved), tuple(kernels))
        program = call_stage("runtime", plan, render_plan(plan, compiled.context), compiled.context)
        program.run([tally, *module.arrays(), *compiled.constants])
    return [int(flops) for flops in tally]


def _counting(kernel: Kernel, number: int, size: int) -> Kernel:
    """The kernel in plain loops, each of which adds its float ops to an element of the tally."""
    tally, flops = UOp.buffer(len(kernel.params), dtypes.i64, size), flops_by_loop(kernel.body)

    def add(end: UOp | None) -> UOp:
        return tally.at(number).store(tally.at(number).load() + flops.get(end, 0))

    def plain(node: UOp) -> UOp | None:
        return UOp.range(node.src[0], node.arg.id) if node.op is Op.RANGE else None

    body = map_statements(
        kernel.body, lambda s, inside: [s.src[-1].end(*inside, add(s)) if inside else s]
    )
    body = tuple(uop_ir.transform([*body, add(None)], plain))
    return Kernel(kernel.name, (*kernel.params, tally), body, (*kernel.args, 0))
