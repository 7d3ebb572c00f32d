"""The order in which a fold takes its terms.

In fast numerics that order is ours to choose, but a result must not depend on whether its sizes
were known when it was compiled. So the graph decides the order, and no schedule of ours changes it.
It depends only on which axes lie innermost, and on the true lengths, which may be data.

    CHAIN   ((t0 + t1) + t2) + ...                   a contraction, with its totals in registers
    RUNS    (t0 + ... + t7) + (t8 + ... + t15)       the columns of a matrix, a few rows at a time
    LANES   (t0 + t32 + ...) + (t1 + t33 + ...)      the rows of a matrix, in a few vectors

`pieces.py` cuts a long fold into pieces, each of which is folded in one of these ways.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from uop_ir import Op, UOp, band_of

Lengths = tuple[UOp | None, ...]  # for each axis its true length, or None if that is its size


class Way(Enum):
    ANY = auto()  # a maximum, or a fold of integers: no order changes it
    CHAIN = auto()
    RUNS = auto()
    LANES = auto()


class Order(NamedTuple):
    """A way to go through the fold's `axes`, of which the last `joined` count as one.

    With LANES, term k along the last axis goes to partial result `k % (vectors * lanes)`.
    With `fused`, a term that is a product need not be rounded before it is added.
    A fold of one axis that stops at a mask is still cut into pieces as if it had `unmasked` terms.
    """

    way: Way
    axes: tuple[int, ...] = ()
    joined: int = 1
    vectors: int = 1
    lanes: int = 1
    fused: bool = True
    unmasked: UOp | None = None


class Folding(NamedTuple):
    """A REDUCE's argument inside the kernelizer: a `Reduce`, and what else is known of it."""

    op: Op
    pop: int
    lengths: Lengths = ()
    order: Order | None = None

    @property
    def is_static(self) -> bool:
        """Whether the number of terms is known now."""
        return not any(self.lengths[: self.pop])


class Span(NamedTuple):
    """A fold takes just the terms from `start` up to `stop` along `axis`, in runs of `run`.

    The runs of all the axes make boxes. Each box is folded alone, and then joins the total.
    """

    axis: UOp
    start: UOp
    stop: UOp
    run: UOp


def rounded(value: UOp) -> UOp:
    """A float that is rounded by itself, wherever it stands.

    A renderer may fuse `x = x + a * b`. Whether a statement has that form can depend on masks and
    on the reuse of memory, and so on sizes. Multiplying by 1 hides the form, and costs nothing.
    """
    return value * 1


def is_short(size: int) -> bool:
    """Whether an axis is in the lowest band, which is all that an order may ask of its size."""
    return size <= band_of(2)[-1]
