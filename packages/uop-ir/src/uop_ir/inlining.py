"""Inlining calls from the top down, in time that follows the size of the result.

    call (p0 * p0) x        becomes        x * x

A frame is a body's arguments, already inlined. Each node is rebuilt once for each frame that it is
reached in, so calls nested to any depth cost no more than the graph that they stand for.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from uop_ir.errors import InvalidGraphError, UopError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import operands

Frame = tuple[UOp, ...] | None  # None is the outermost, where params stay as they are.


class OverBudgetError(UopError):
    """Inlining would build more nodes than it was allowed."""


def inline_calls(roots: Sequence[UOp]) -> list[UOp]:
    """`roots` with each call replaced by its body, and the body's params by the arguments."""
    return list(map(Inliner().inline, roots))


class Inliner:
    """Inlines one root after another, sharing work. It gives up after `budget` nodes.

    `arguments` gathers what each call evaluates before its body, whether the body uses it or not.
    A body's param that has no argument is left as it is, or with `strict` is an error.
    """

    def __init__(self, budget: float = math.inf, *, strict: bool = False) -> None:
        self.arguments: list[UOp] = []
        self._budget, self._built, self._strict = budget, 0, strict
        self._frames: dict[Frame, dict[UOp, UOp]] = {}

    def inline(self, root: UOp, arguments: Frame = None) -> UOp:
        """`root` with no calls. If it is a body, its params become the `arguments`."""
        inlined = self._frames.setdefault(arguments, {})
        stack = [(root, arguments, inlined)]
        while stack:
            node, frame, done = stack[-1]
            if node in done:
                stack.pop()
            elif waiting := [(x, frame, done) for x in operands(node) if x not in done]:
                stack += reversed(waiting)
            elif node.op is Op.CALL:
                body, inner = node.src[0], tuple([done[x] for x in node.src[1:]])
                done_inside = self._frames.setdefault(inner, {})
                if body in done_inside:
                    done[node] = done_inside[body]
                else:
                    self.arguments += inner
                    stack.append((body, inner, done_inside))
            else:
                self._count_one_node()
                src = tuple([done[x] for x in node.src])
                done[node] = self._argument_for(node, frame) or node.with_src(src)
        return inlined[root]

    def _argument_for(self, node: UOp, frame: Frame) -> UOp | None:
        if node.op is not Op.PARAM or frame is None:
            return None
        found: UOp | None = frame[node.arg] if 0 <= node.arg < len(frame) else None
        if found is not None and (found.dtype, found.shape) == (node.dtype, node.shape):
            return found
        if self._strict:
            raise InvalidGraphError(f"call: expected an argument for {node}, found {found}")
        return None

    def _count_one_node(self) -> None:
        self._built += 1
        if self._built > self._budget:
            raise OverBudgetError(f"inlining the program's calls takes over {self._budget:,} nodes")
