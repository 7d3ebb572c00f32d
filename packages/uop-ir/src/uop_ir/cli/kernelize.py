"""Print the plan for a .uir program: its buffers, kernels and loops.

The plan computes the buffers' outputs, as `uop render` does. UOP_OPT=0 gives textbook loops.

examples:
    uop kernelize program.uir
    UOP_OPT=0 uop kernelize --checks program.uir
"""

from __future__ import annotations

import argparse
import sys

import uop_ir
from uop_ir.cli.program import add_file_argument, on_program
from uop_ir.text.module import Module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument(
        "--checks", action="store_true", help="include the asserts, and the checks for faults"
    )


@on_program
def run(module: Module, args: argparse.Namespace) -> int:
    tests = [*module.asserts.values(), *module.checks] if args.checks else []
    plan, _, _ = uop_ir.make_plan(module.graph([*tests, *module.outputs]), checks=args.checks)
    sys.stdout.write(uop_ir.format_plan(plan))
    if not plan.kernels and module.asserts and not args.checks:
        print("the program writes no buffer; --checks plans its asserts", file=sys.stderr)
    return 0
