"""Print a simpler .uir program with the same %out.

The result has the same type and the same bits on every input where the first does not fault.

example:
    printf '%%x = param 0 dtype=i32\\n%%out = add %%x 0\\n' | uop simplify -
"""

from __future__ import annotations

import argparse
import sys

import uop_ir
from uop_ir.cli.program import add_file_argument, named_value, on_program
from uop_ir.graph import Graph
from uop_ir.loops import lower_loops
from uop_ir.text.module import Module
from uop_ir.text.printer import format_uir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)


@on_program
def run(module: Module, args: argparse.Namespace) -> int:
    named_value(module, "out")  # raises unless there is such a value
    # `mul %i 0` may be all that keeps a line in its loop, so loops are made kernels first.
    graph = lower_loops(Graph(module.buffers, (module["out"],)), others=module.nodes)
    with uop_ir.options(numerics="exact"):
        [out] = uop_ir.simplify(graph.roots, uop_ir.settings().context("exact"))
    sys.stdout.write(format_uir(out, module.data))
    return 0
