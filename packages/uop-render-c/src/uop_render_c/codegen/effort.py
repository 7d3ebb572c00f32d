"""Which kernels leave so little to the C compiler that it may skip most of its passes.

A kernel from our schedules is tiled, unrolled and vectorised already, and `body.py` has shared its
subexpressions and stepped its addresses. What remains is to choose instructions and registers,
which takes GCC under half of its usual time. Any other kernel gets all the passes.
"""

from __future__ import annotations

import math
from functools import lru_cache

from uop_ir import MATH_OPS, AxisKind, Kernel, Op, Target, UOp, toposort
from uop_render_c.codegen.library import Needs
from uop_render_c.codegen.templates import Name, paragraphs

# Scalar statements run up to twice as slowly without the passes. That is lost in the cost of a call
# if there are this few of them, and lost in the rest of the kernel if they are this small a share.
FEW_STATEMENTS = 512
SMALL_SHARE = 1 / 16

# The passes make a loop around a math function a tenth faster. In a kernel of no more vector
# statements than this, that saves only a microsecond.
FEW_VECTORS = 4096
# In a larger one, it is still lost in a plan that runs this many statements for each one with math.
STATEMENTS_TO_HIDE_MATH = 256

# The passes make a product up to a twentieth faster. That is worth their time for a kernel that has
# this many vector statements, and does this large a share of its plan's work.
MANY_VECTORS = 1 << 20
LARGE_SHARE_OF_PLAN = 1 / 8


def work_of(kernel: Kernel) -> int:
    """The most statements that a kernel runs."""
    return sum(times for _, times, _ in _statements_run(kernel.body))


def work_to_hide_in(kernel: Kernel, needs: Needs, target: Target) -> float:
    """How much work its plan must have for what the passes would save a kernel not to matter.

    That is 0 if it never needs them, and infinity if it always does.
    """
    statements = _statements_run(kernel.body)
    vector = sum(times for _, times, is_vector in statements if is_vector)
    if work_of(kernel) - vector > max(FEW_STATEMENTS, SMALL_SHARE * vector):
        return math.inf
    if not all(_is_plain(name, target) for name in needs.helpers):
        return math.inf
    if vector <= FEW_VECTORS:
        return 0
    with_math = 0
    if any(name.stem == "step_" for name in needs.helpers):  # a step of Horner's rule
        with_math = sum(times for statement, times, _ in statements if _has_math(statement))
    large = vector / LARGE_SHARE_OF_PLAN if vector > MANY_VECTORS else 0
    return max(with_math * STATEMENTS_TO_HIDE_MATH, large)


def _has_math(statement: UOp) -> bool:
    return any(node.op in MATH_OPS for node in toposort([statement]))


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


@lru_cache(maxsize=256)
def _statements_run(body: tuple[UOp, ...]) -> list[tuple[UOp, int, bool]]:
    """Each statement, the most times that it runs, and whether it works on vectors."""
    found: list[tuple[UOp, int, bool]] = []
    pending = [(statement, 1) for statement in body]
    while pending:
        statement, times = pending.pop()
        if statement.op is Op.END:
            *inner, axis = statement.src
            if axis.arg.kind is AxisKind.VECTOR:
                found += [(each, times, True) for each in inner]
            else:
                pending += [(each, times * max(axis.src[0].bounds[1], 0)) for each in inner]
        elif statement.op is not Op.PREFETCH:
            found.append((statement, times, False))
    return found
