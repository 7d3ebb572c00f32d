"""Print a .uir program as one file of standard C.

The file defines `void kernel(...)`, which takes a pointer for each buffer, in slot order, and
leaves each holding its output. Asserts are ignored, and the program is assumed not to fault.
A loop with `axis=thread` calls `uir_parallel_for`, which whoever builds the file supplies.

example:
    uop render program.uir > kernel.c && cc -std=c11 -O2 -ffp-contract=off -c kernel.c
"""

from __future__ import annotations

import argparse
import sys

import uop_ir
from uop_ir.cli.program import add_file_argument, on_program
from uop_ir.driver.pipeline import render_plan
from uop_ir.ops import AxisKind, Op
from uop_ir.text.module import Module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)


@on_program
def run(module: Module, args: argparse.Namespace) -> int:
    plan, context, _ = uop_ir.make_plan(module.graph(module.outputs), portable=True, checks=False)
    for loop in module.nodes:
        if loop.op is Op.RANGE and loop.arg.kind in (AxisKind.VECTOR, AxisKind.THREAD):
            reason = f"standard C has a plain loop for `kind={loop.arg.kind}`"
            advice = "; `axis=thread` gives a threaded one" * (loop.arg.kind is AxisKind.THREAD)
            print(f"warning: {module.error_at(loop, reason + advice)}", file=sys.stderr)
    sys.stdout.write(render_plan(plan, context))
    return 0
