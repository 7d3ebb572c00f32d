"""Intervals: for each integer or bool node, bounds that hold whatever the data.

    range 8 -> [0, 7]        (range 8) * 4 + 1 -> [1, 29]        load -> the whole dtype

A result that might wrap is the whole dtype. The bounds of an op that can fault hold on the inputs
where it does not.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from uop_ir.folding import fold_op, quotient
from uop_ir.ops import Op

if TYPE_CHECKING:
    from uop_ir.node import UOp

Interval = tuple[int, int]


def interval_of(node: UOp) -> Interval:
    """A node's bounds, from those of its operands. Floats and effects get an unused (0, 0)."""
    if node.dtype.kind not in ("int", "bool"):
        return 0, 0
    low, high = limits = node.dtype.limits
    found = _unwrapped(node)
    return found if found and low <= found[0] <= found[1] <= high else limits


def may_wrap(node: UOp) -> bool:
    """Whether an integer op's result could differ from the one on unbounded integers."""
    low, high = node.dtype.limits
    found = _unwrapped(node)
    return found is None or found[0] < low or found[1] > high


def _unwrapped(node: UOp) -> Interval | None:
    rule = _RULES.get(node.op)
    return rule(node) if rule else None


def _hull(*values: int) -> Interval:
    return min(values), max(values)


def _union(*nodes: UOp) -> Interval:
    return _hull(*(end for node in nodes for end in node.bounds))


def _corners(f: Callable[[int, int], int]) -> Callable[[UOp], Interval]:
    """The rule for an op whose extremes lie at the ends of its operands' intervals."""

    def rule(node: UOp) -> Interval:
        (a, b), (c, d) = node.src[0].bounds, node.src[1].bounds
        return _hull(f(a, c), f(a, d), f(b, c), f(b, d))

    return rule


def _div(node: UOp) -> Interval | None:
    low, high = node.src[1].bounds
    divisors = [d for d in (low, -1, 1, high) if d and low <= d <= high]
    if not divisors:
        return None
    return _hull(*(quotient(a, d) for a in node.src[0].bounds for d in divisors))


def _mod(node: UOp) -> Interval | None:
    (low, high), (least, most) = node.src[0].bounds, node.src[1].bounds
    if least == most == 0:
        return None
    if least == most and quotient(low, least) == quotient(high, least):
        whole = quotient(low, least) * least
        return low - whole, high - whole
    largest = max(abs(least), abs(most)) - 1
    return max(min(low, 0), -largest), min(max(high, 0), largest)


def _shift(node: UOp) -> Interval:
    last = node.dtype.itemsize * 8 - 1
    amounts = [min(max(n, 0), last) for n in node.src[1].bounds]
    ends = node.src[0].bounds
    return _hull(*(a << n if node.op is Op.SHL else a >> n for a in ends for n in amounts))


def _bitwise(node: UOp) -> Interval | None:
    (a, b), (c, d) = node.src[0].bounds, node.src[1].bounds
    if a == b and c == d:
        value = int(fold_op(node, (a, c)) or 0)
        return value, value
    if node.op is Op.AND and (a >= 0 or c >= 0):
        return 0, min(high for low, high in ((a, b), (c, d)) if low >= 0)
    if a < 0 or c < 0:
        return None
    return max(a, c) if node.op is Op.OR else 0, (1 << max(b, d).bit_length()) - 1


def _compare(node: UOp) -> Interval | None:
    if node.src[0].dtype.is_float:
        return None
    (a, b), (c, d) = node.src[0].bounds, node.src[1].bounds
    if node.op is Op.CMPLT:
        return int(b < c), int(a < d)
    return int(a == b == c == d), int(a <= d and c <= b)


def _cast(node: UOp) -> Interval | None:
    if node.src[0].dtype.is_float:
        return None
    low, high = node.src[0].bounds
    if node.dtype.kind == "bool":
        return int(low > 0 or high < 0), int(low != 0 or high != 0)
    return low, high


def _same(node: UOp) -> Interval:
    return node.src[0].bounds


_RULES: dict[Op, Callable[[UOp], Interval | None]] = {
    Op.CONST: lambda u: (int(u.arg), int(u.arg)),
    Op.RANGE: lambda u: (0, max(u.src[0].bounds[1] - 1, 0)),
    Op.IOTA: lambda u: (0, max(u.shape[0] - 1, 0)),
    Op.ARGSORT: lambda u: (0, max(u.shape[-1] - 1, 0)),
    Op.ADD: _corners(int.__add__),
    Op.MUL: _corners(int.__mul__),
    Op.MAX: _corners(max),
    Op.MIN: _corners(min),
    Op.DIV: _div,
    Op.MOD: _mod,
    Op.CAST: _cast,
    Op.WHERE: lambda u: _union(*u.src[1:]),
    Op.PAD: lambda u: _hull(0, *u.src[0].bounds),
    **dict.fromkeys((Op.SHL, Op.SHR), _shift),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), _bitwise),
    **dict.fromkeys((Op.CMPLT, Op.CMPEQ), _compare),
    **dict.fromkeys((Op.STACK, Op.CAT), lambda u: _union(*u.src)),
    **dict.fromkeys((Op.DETACH, Op.STAGE, Op.GUARD, Op.INDEX, Op.GATHER), _same),
    **dict.fromkeys((Op.RESHAPE, Op.PERMUTE, Op.SHRINK, Op.EXPAND, Op.FLIP, Op.WINDOW), _same),
}
