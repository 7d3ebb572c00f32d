"""Which kernels leave so little to the C compiler that it may skip most of its passes.

A kernel from our schedules is tiled, unrolled and vectorised already, and `body.py` has shared its
subexpressions and stepped its addresses. What remains is to choose instructions and registers,
which takes GCC under half of its usual time. Any other kernel gets all the passes.
"""

from __future__ import annotations

from collections import Counter

from uop_ir import AxisKind, Kernel, Op, Plan, Target, UOp
from uop_render_c.codegen.library import Needs
from uop_render_c.codegen.templates import Name, paragraphs

# Scalar statements run up to twice as slowly without the passes. That is lost in the cost of a call
# if there are this few of them, and lost in the rest of the kernel if they are this small a share.
FEW_STATEMENTS = 512
SMALL_SHARE = 1 / 16

# Only the passes keep a polynomial's constants in registers, which makes exp a fifth faster. That
# is about a microsecond on this many vector statements, and is lost in so small a share of a plan.
FEW_WITH_POLYNOMIALS = 4096
SMALL_SHARE_OF_PLAN = 1 / 50

# The passes make a convolution up to an eighth faster. That is worth their time for a kernel that
# runs for about a millisecond, and does this large a share of its plan's work.
MANY_STATEMENTS = 1 << 20
LARGE_SHARE_OF_PLAN = 1 / 8

# Few kernels can have a large share, so one whose plan is not known yet is taken to have this one.
LIKELY_SHARE = 1 / 16


class Effort:
    """Judges the kernels of one plan. With no plan yet, it guesses that each has a modest share."""

    def __init__(self, plan: Plan | None, target: Target) -> None:
        self._target = target
        self._uses = Counter(kernel.body for kernel in plan.kernels) if plan else Counter()
        self._statements = {body: _statements_run(body) for body in self._uses}
        self._total = sum(n * sum(self._statements[body]) for body, n in self._uses.items())

    def is_scheduled(self, kernel: Kernel, needs: Needs) -> bool:
        if not all(_is_plain(name, self._target) for name in needs.helpers):
            return False
        scalar, vector = self._statements.get(kernel.body) or _statements_run(kernel.body)
        runs = vector * self._uses.get(kernel.body, 1)
        total = self._total or runs / LIKELY_SHARE
        if vector > MANY_STATEMENTS and runs > LARGE_SHARE_OF_PLAN * total:
            return False
        if any(helper.stem == "step_" for helper in needs.helpers):  # a step of Horner's rule
            negligible = max(FEW_WITH_POLYNOMIALS, SMALL_SHARE_OF_PLAN * total)
            if runs > negligible:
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


def _statements_run(body: tuple[UOp, ...]) -> tuple[int, int]:
    """The most statements that a kernel runs on scalars, and on vectors."""
    scalar = vector = 0
    pending: list[tuple[UOp, int]] = [(statement, 1) for statement in body]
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
