"""Replacing the elementwise ops that a stage does not take, in a graph or in a plan's kernels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from uop_ir.lower import alu
from uop_ir.node import UOp
from uop_ir.ops import EXTRA_ALU_OPS, MATH_OPS
from uop_ir.plan import Plan
from uop_ir.rewrite import rewrite
from uop_ir.stages import Context

LOWERABLE_OPS = EXTRA_ALU_OPS | MATH_OPS


def lower_elementwise(roots: Sequence[UOp], ops: Collection[str], context: Context) -> list[UOp]:
    """`roots` with none of `ops`, which are math ops and elementwise extensions."""

    def step(node: UOp) -> UOp | None:
        if node.op not in ops:
            return None
        if node.op in EXTRA_ALU_OPS:
            return alu.rule.apply(node, context)
        from uop_ir.expander import expand_math  # Most plans need no expander.

        return expand_math(node, context)

    return rewrite(roots, step)


def lower_plan(plan: Plan, ops: Collection[str], context: Context) -> Plan:
    """`plan` with none of `ops` in its kernels. Equal bodies stay equal, and are lowered once."""
    statements = [s for kernel in plan.kernels for s in kernel.body]
    lowered = iter(lower_elementwise(statements, ops, context))
    kernels = [replace(k, body=tuple([next(lowered) for _ in k.body])) for k in plan.kernels]
    return replace(plan, kernels=tuple(kernels))
