"""Check a .uir program and evaluate its asserts.

Exits with 0 if every assert passes, 1 at the first that fails, and 2 if the program is invalid or
faults.

examples:
    uop run program.uir
    uop run --compiled --print %loss program.uir
    echo '%t = assert 1 2' | uop run --explain -
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import uop_ir
from uop_ir.cli.program import add_file_argument, named_value, on_program
from uop_ir.dtype import DType
from uop_ir.errors import FaultError
from uop_ir.hazards import may_fault
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.text.module import Module
from uop_ir.walk import toposort


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_file_argument(parser)
    parser.add_argument(
        "--compiled", action="store_true", help="run compiled C instead of the interpreter"
    )
    parser.add_argument(
        "--print",
        action="append",
        default=[],
        metavar="%NAME",
        help="show a value, or the contents of memory; may be repeated",
    )
    parser.add_argument(
        "--explain", action="store_true", help="after a failed assert, show the first difference"
    )


@on_program
def run(module: Module, args: argparse.Namespace) -> int:
    shown = [named_value(module, name) for name in args.print]
    asserts = module.asserts
    roots = [*asserts.values(), *module.checks]
    try:
        values = _execute(module, roots, shown, args.compiled)
    except FaultError as fault:
        if fault.kind != "assert" or _is_declared(module, fault):
            raise _located(module, [*roots, *shown], fault, args.compiled) from None
        name = list(asserts)[fault.code or 0]
        print(f"assert failed: %{name}", file=sys.stderr)
        _after_failure(module, asserts[name], shown, args)
        return 1
    _print_values(args.print, shown, values)
    return 0


def _execute(
    module: Module, roots: Sequence[UOp], results: Sequence[UOp], compiled: bool
) -> list[NDArray[Any]]:
    """Reach `roots`, and then return the values of `results`."""
    if not roots and not results:
        return []
    graph = module.graph(roots, results)
    outputs = [np.zeros(x.shape, x.dtype.numpy) for x in results]
    arrays = [*module.arrays(), *(array.reshape(-1) for array in outputs)]
    with uop_ir.options(numerics="exact"):  # a verdict must not depend on the environment
        if compiled:
            uop_ir.compile(graph).run(arrays)
        else:
            uop_ir.interpret(graph, arrays, uop_ir.settings().context("exact"))
    return outputs


def _is_declared(module: Module, fault: FaultError) -> bool:
    """Whether a `guard` or `check` of the file has this fault's kind and message."""
    bodies = [s for u in module.nodes if u.op is Op.KERNEL for s in u.arg.body]
    nodes = [*module.nodes, *toposort(bodies)]
    hazards = [*module.hazards, *(u.arg for u in nodes if u.op is Op.GUARD)]
    return (fault.kind, str(fault)) in hazards


def _located(module: Module, roots: list[UOp], fault: FaultError, compiled: bool) -> Exception:
    """The fault as an error at its line: the first that faults, found by halving the suspects."""
    suspects = [u for u in toposort(roots) if _is_suspect(u) and not module.in_a_loop(u)]
    while len(suspects) > 1:
        half = suspects[: len(suspects) // 2]
        probes = [u if u.is_memory or u.op is Op.CHECK else UOp(Op.ASSERT, (u, u)) for u in half]
        try:
            _execute(module, probes, [], compiled)
            suspects = suspects[len(half) :]
        except FaultError as earlier:
            suspects, fault = half, earlier
    if not suspects:
        return fault
    if suspects[0].op is Op.AFTER:
        return module.error_at(suspects[0].src[1], f"fault in this loop: {fault}")
    return module.error_at(suspects[0], f"fault: {fault}")


def _is_suspect(node: UOp) -> bool:
    if node.op is Op.AFTER:
        return node.src[1].op is not Op.STORE
    return may_fault(node)


def _after_failure(module: Module, failed: UOp, shown: list[UOp], args: argparse.Namespace) -> None:
    """Show what was asked for. It takes runs of its own, which cannot change the verdict."""
    if args.explain:
        left, right = _execute(module, [], failed.src, args.compiled)
        print(_first_difference(left, right, failed.src[0].dtype), file=sys.stderr)
    try:
        _print_values(args.print, shown, _execute(module, [], shown, args.compiled))
    except FaultError as fault:
        print(f"nothing to print: {fault}", file=sys.stderr)


def _print_values(names: list[str], nodes: list[UOp], values: list[NDArray[Any]]) -> None:
    for name, node, value in zip(names, nodes, values, strict=True):
        head = f"%{name.removeprefix('%')}: {node.dtype}{list(node.shape) or ''} = ".replace(
            ",", ""
        )
        print(head + _format_array(value, node.dtype, head))


def _format_array(array: NDArray[Any], dtype: DType, prefix: str = "") -> str:
    """Every element, spelled as a literal, with a line for each row."""
    from uop_ir.text.printer import format_literal

    formatter: Any = {"all": lambda x: format_literal(x.item(), dtype)}
    return np.array2string(
        array.astype(float) if dtype.is_float else array,
        max_line_width=100,
        prefix=prefix,
        formatter=formatter,
        threshold=sys.maxsize,
    )


def _first_difference(left: NDArray[Any], right: NDArray[Any], dtype: DType) -> str:
    differs = ~((left == right) | ((left != left) & (right != right)))
    at = np.unravel_index(np.argmax(differs), left.shape)
    where = f"first at [{' '.join(map(str, at))}]" if at else "a scalar"
    lines = [f"  {np.count_nonzero(differs)} of {left.size} elements differ, {where}"]
    for side, array in (("left", left), ("right", right)):
        element = np.array(array[at])
        bits = f"0x{int(element.view(f'u{dtype.itemsize}')):0{2 * dtype.itemsize}x}"
        lines.append(f"  {side + ':':<6} {_format_array(element, dtype):<16} {bits}")
    return "\n".join(lines)
