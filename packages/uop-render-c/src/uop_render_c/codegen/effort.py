"""Which kernels leave so little to the C compiler that it may skip most of its passes.

A kernel from our schedules is tiled, unrolled and vectorised already, and `body.py` has shared its
subexpressions and stepped its addresses. What remains is to choose instructions and registers,
which takes GCC under half of its usual time. Any other kernel gets all the passes.
"""

from __future__ import annotations

from uop_ir import AxisKind, Kernel, Op, Target, UOp
from uop_render_c.codegen.library import Needs
from uop_render_c.codegen.templates import Name, paragraphs

# Scalar statements run up to twice as slowly without the passes. That is lost in the cost of a call
# if there are this few of them, and lost in the rest of the kernel if they are this small a share.
FEW_STATEMENTS = 512
SMALL_SHARE = 1 / 16

# Only the passes keep a polynomial's constants in registers, which makes exp a fifth faster. On
# this many vector statements, that is about a microsecond.
FEW_WITH_POLYNOMIALS = 4096


def is_scheduled(kernel: Kernel, needs: Needs, target: Target) -> bool:
    if not all(_is_plain(name, target) for name in needs.helpers):
        return False
    scalar, vector = _statements_run(kernel)
    has_polynomial = any(helper.stem == "step_" for helper in needs.helpers)  # Horner's rule
    if has_polynomial and vector > FEW_WITH_POLYNOMIALS:
        return False
    return scalar <= max(FEW_STATEMENTS, SMALL_SHARE * vector)


def _is_plain(helper: Name, target: Target) -> bool:
    """Whether a helper is a few instructions as it stands, with no loop or call to remove."""
    if helper.stem.startswith("exact_"):
        return False
    if helper.lanes == 1:
        # Addresses that may wrap are worked out in u64, lane by lane. The passes rejoin the lanes.
        return helper.text != "u64"
    if helper.stem in ("all_", "fma_", "sqrt_") and helper.text not in paragraphs("gcc.h"):
        return False  # its general definition goes lane by lane
    return helper.element[1:] in ("32", "64") and helper.size <= target.vector_bytes


def _statements_run(kernel: Kernel) -> tuple[int, int]:
    """The most statements that a kernel runs on scalars, and on vectors."""
    scalar = vector = 0
    pending: list[tuple[UOp, int]] = [(statement, 1) for statement in kernel.body]
    while pending:
        statement, times = pending.pop()
        if statement.op is not Op.END:
            scalar += times * (statement.op is not Op.PREFETCH)
            continue
        *inner, axis = statement.src
        if axis.arg.kind is AxisKind.VECTOR:
            vector += times * len(inner)
        else:
            pending += [(each, times * max(axis.src[0].bounds[1], 0)) for each in inner]
    return scalar, vector
