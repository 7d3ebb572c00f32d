"""Inlining calls from the top down, in time that follows the size of the result.

A frame is a body's arguments, already inlined. Each node is rebuilt once for each frame that it is
reached in, so calls nested to any depth cost no more than the graph that they stand for.
"""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir.errors import InvalidGraphError, UopError
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import operands

# Each level of calls can double a graph. At about 500 bytes a node, this many fill a gigabyte.
MAX_NODES = 2_000_000

Frame = tuple[UOp, ...] | None  # None is the outermost, where params stay as they are.


class Inliner:
    """Inlines one root after another, sharing work. It gives up after `budget` nodes.

    `arguments` gathers what each call evaluates before its body, whether the body uses it or not.
    """

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.arguments: list[UOp] = []
        self._frames: dict[Frame, dict[UOp, UOp]] = {None: {}}

    def inline(self, root: UOp) -> UOp | None:
        stack: list[tuple[UOp, Frame]] = [(root, None)]
        while stack and self.budget > 0:
            node, frame = stack[-1]
            done = self._frames[frame]
            if node in done:
                stack.pop()
            elif waiting := [(x, frame) for x in operands(node) if x not in done]:
                stack += reversed(waiting)
            elif node.op is Op.CALL:
                body, inner = node.src[0], tuple([done[x] for x in node.src[1:]])
                if body in self._frames.setdefault(inner, {}):
                    done[node] = self._frames[inner][body]
                else:
                    self.arguments += inner
                    stack.append((body, inner))
            else:
                done[node] = _bound(node, frame) or node.with_src(
                    tuple([done[x] for x in node.src])
                )
                self.budget -= 1
        return self._frames[None].get(root)


def _bound(node: UOp, frame: Frame) -> UOp | None:
    if node.op is not Op.PARAM or frame is None:
        return None
    argument: UOp | None = frame[node.arg] if node.arg < len(frame) else None
    if argument is None or (argument.dtype, argument.shape) != (node.dtype, node.shape):
        raise InvalidGraphError(f"call: expected an argument for {node}, found {argument}")
    return argument


def inline_within(roots: Sequence[UOp], budget: int) -> list[UOp] | None:
    """`roots` with no calls, or None if that takes more than `budget` nodes."""
    inliner = Inliner(budget)
    flat = [node for root in roots if (node := inliner.inline(root)) is not None]
    return flat if len(flat) == len(roots) else None


def inline_keeping_arguments(graph: Graph) -> Graph:
    """Inline every call. An argument `a` is evaluated even if spare, so `assert a a` keeps it."""
    inliner, roots = Inliner(MAX_NODES), list[UOp]()
    for root in graph.roots:
        if (flat := inliner.inline(root)) is None:
            raise UopError(f"inlining the program's calls takes over {MAX_NODES:,} nodes")
        kept = (x for x in dict.fromkeys(inliner.arguments) if x.op is not Op.CONST)
        roots += [*(UOp(Op.ASSERT, (x, x)) for x in kept), flat]
        inliner.arguments.clear()
    return graph.with_roots(roots)
