"""Rewriting by tables of rules. A rule is a pattern, and a function that gives the replacement.

    rule, x, c = Rules(), var("x"), const("c")

    @rule(x // c)
    def drop_small_quotient(x: UOp, c: int) -> UOp | None:
        '''x // c is 0 when x is provably in [0, c).'''
        return x.like(0) if 0 <= x.bounds[0] and x.bounds[1] < c else None

    (y,) = rule.rewrite([y])

The function's parameters say what it wants: the names in the pattern, `node` for the whole match,
and `context`. It returns None to decline. A commutative op matches its operands in either order.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from uop_ir.dtype import Scalar
from uop_ir.errors import StageError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.stages import Context

__all__ = ["Rules", "const", "pattern", "record_rewrites", "var"]

COMMUTATIVE_OPS = frozenset((Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.XOR, Op.AND, Op.OR, Op.CMPEQ))

# Rules that go on making new nodes out of one node this many times will never stop.
MAX_STEPS = 1000

Action = TypeVar("Action", bound=Callable[..., UOp | None])


def splat(node: UOp) -> Any:
    """The value of a constant, or of a constant expanded to some shape. Otherwise None."""
    if node.op is Op.EXPAND:
        node = node.src[0]
    return node.arg if node.op is Op.CONST else None


@dataclass(frozen=True)
class Pattern:
    """Matches a node with one of `ops` (any, if None) whose operands match `src` (any, if None).

    A `constant` pattern matches a splat, and binds its value in place of the node. A name that is
    used twice must match the same node twice. A Python number matches a splat of equal value.
    """

    ops: frozenset[Op] | None = None
    src: tuple[Pattern, ...] | None = None
    name: str | None = None
    constant: bool = False
    value: Scalar | None = None

    def named(self, name: str) -> Pattern:
        return replace(self, name=name)

    def __add__(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.ADD, self, other)

    def __mul__(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.MUL, self, other)

    def __neg__(self) -> Pattern:
        return self * -1

    def __floordiv__(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.DIV, self, other)

    def __mod__(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.MOD, self, other)

    def __xor__(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.XOR, self, other)

    def lt(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.CMPLT, self, other)

    def maximum(self, other: Pattern | Scalar) -> Pattern:
        return pattern(Op.MAX, self, other)

    def where(self, a: Pattern | Scalar, b: Pattern | Scalar) -> Pattern:
        return pattern(Op.WHERE, self, a, b)


def var(name: str) -> Pattern:
    """Matches any node."""
    return Pattern(name=name)


def const(name: str | None = None, value: Scalar | None = None) -> Pattern:
    """Matches a constant, expanded or not, and binds its Python value."""
    return Pattern(frozenset((Op.CONST, Op.EXPAND)), None, name, True, value)


def pattern(ops: Op | Iterable[Op], *src: Pattern | Scalar) -> Pattern:
    """Matches one of `ops` on these operands, or on any if none is given."""
    operands = tuple(x if isinstance(x, Pattern) else const(value=x) for x in src)
    return Pattern(frozenset([ops] if isinstance(ops, Op) else ops), operands or None)


class Firing(NamedTuple):
    """One use of a rule: its name, the first line of its docstring, and what it did."""

    rule: str
    reason: str
    before: UOp
    after: UOp


class Repeatable(Firing):
    """A firing whose rule can be tried on another node, to learn what the rule depends on."""

    again: Callable[[UOp], UOp | None]


class _Log(threading.local):
    firings: list[Firing] | None = None


_log = _Log()


@contextmanager
def record_rewrites(*, private: bool = False) -> Iterator[list[Firing]]:
    """Collect every rule that fires on this thread inside a `with` block, in order.

    A block around this one hears of them too, unless they are `private`: part of a mere trial.
    """
    outer, firings = _log.firings, list[Firing]()
    _log.firings = firings
    try:
        yield firings
    finally:
        _log.firings = outer
        if not private:
            report(firings)


def is_recording() -> bool:
    return _log.firings is not None


def report(firings: Iterable[Firing]) -> None:
    if _log.firings is not None:
        _log.firings += firings


class _Rule(NamedTuple):
    pattern: Pattern
    action: Callable[..., UOp | None]
    wants: tuple[str, ...]

    def apply(self, node: UOp, context: Context) -> UOp | None:
        bound: dict[str, Any] = {"node": node, "context": context}
        if not _match(self.pattern, node, bound):
            return None
        return self.action(*[bound[name] for name in self.wants])


class Rules:
    """A table of rules, tried in order. Calling it with patterns makes a decorator that adds one.

    Any tables that it is made from come first.
    """

    def __init__(self, *tables: Rules) -> None:
        self._rules: list[_Rule] = [rule for table in tables for rule in table._rules]
        self._by_ops: dict[tuple[Op, ...], list[_Rule]] = {}

    def __call__(self, *patterns: Pattern) -> Callable[[Action], Action]:
        def add(action: Action) -> Action:
            wants = action.__code__.co_varnames[: action.__code__.co_argcount]
            self._rules += [_Rule(q, action, wants) for p in patterns for q in _orderings(p)]
            self._by_ops.clear()
            return action

        return add

    def apply(self, node: UOp, context: Context) -> UOp | None:
        """What the first rule that changes `node` makes of it."""
        ops = (node.op, *[x.op for x in node.src[:4]])
        if (rules := self._by_ops.get(ops)) is None:
            rooted = [r for r in self._rules if r.pattern.ops is None or node.op in r.pattern.ops]
            rules = self._by_ops[ops] = [r for r in rooted if _may_match(r.pattern, ops)]
        for rule in rules:
            result, action = rule.apply(node, context), rule.action
            if result is None or result is node:
                continue
            if result.dtype is not node.dtype or result.shape != node.shape:
                raise StageError(f"the rule {action.__name__} turned {node} into {result}")
            if _log.firings is not None:
                reason = (action.__doc__ or "").partition("\n")[0]
                firing = Repeatable(action.__name__, reason, node, result)
                firing.again = partial(rule.apply, context=context)
                _log.firings.append(firing)
            return result
        return None

    def rewrite(self, roots: Sequence[UOp], context: Context | None = None) -> list[UOp]:
        """`roots`, rewritten from the leaves up until no rule applies. Call bodies are included."""
        settled = context or Context()
        return rewrite(roots, lambda node: self.apply(node, settled))


def rewrite(roots: Sequence[UOp], step: Callable[[UOp], UOp | None]) -> list[UOp]:
    """Replace each node by what `step` makes of it, and so on, until `step` gives None for all."""
    final: dict[UOp, UOp] = {}
    becomes: dict[UOp, UOp] = {}
    stack = [(root, 0) for root in reversed(roots)]
    while stack:
        node, steps = stack[-1]
        if node in final:
            stack.pop()
        elif waiting := [(x, steps) for x in node.src if x not in final]:
            stack += reversed(waiting)
        else:
            if (new := becomes.get(node)) is None:
                new = node.with_src(tuple([final[x] for x in node.src]))
                new = becomes[node] = (step(node) or node) if new is node else new
            if new is node or new in final:
                final[node] = final.get(new, node)
                stack.pop()
            elif steps < MAX_STEPS:
                stack.append((new, steps + 1))
            else:
                raise StageError(
                    f"the rules never finish rewriting {node}; do two undo each other?"
                )
    return [final[root] for root in roots]


def _orderings(shape: Pattern) -> list[Pattern]:
    """The pattern with the operands of its commutative ops in every order."""
    if shape.src is None:
        return [shape]
    orders = list(itertools.product(*map(_orderings, shape.src)))
    if shape.ops is not None and shape.ops <= COMMUTATIVE_OPS:
        orders += [order[::-1] for order in orders]
    return [replace(shape, src=order) for order in dict.fromkeys(orders)]


def _may_match(shape: Pattern, ops: tuple[Op, ...]) -> bool:
    parts = zip((shape, *(shape.src or ())), ops, strict=False)
    return all(part.ops is None or op in part.ops for part, op in parts)


def _match(shape: Pattern, node: UOp, bound: dict[str, Any]) -> bool:
    pairs = [(shape, node)]
    for part, u in pairs:
        found: Any = u
        if part.constant:
            found = splat(u)
            if found is None or (part.value is not None and found != part.value):
                return False
        elif part.ops is not None and u.op not in part.ops:
            return False
        if part.name is not None:
            known = bound.setdefault(part.name, found)
            if known is not found and known != found:
                return False
        if part.src is not None:
            if len(part.src) != len(u.src):
                return False
            pairs += zip(part.src, u.src, strict=True)
    return True
