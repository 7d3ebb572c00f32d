"""Hiding nodes from a stage behind params, and putting them back into what it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from uop_ir.dtype import NARROW_INTEGERS, dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.swap.registry import takes_narrow_integers
from uop_ir.swap.verify import broke
from uop_ir.walk import operands, toposort


def is_value(node: UOp) -> bool:
    """Whether a node is neither an effect nor memory."""
    return node.dtype is not dtypes.void and not node.is_memory


def has_unknown_dtype(node: UOp, stage: object) -> bool:
    """Whether a node makes or uses a narrow integer, which `stage` does not take."""
    is_narrow = any(u.dtype in NARROW_INTEGERS for u in (node, *node.src))
    return is_narrow and not takes_narrow_integers(stage)


class View:
    """A graph as a stage is to see it.

    `shown` gives what the stage sees for each node. `hidden` has only those that it sees as params.
    """

    def __init__(self, nodes: Sequence[UOp], hides: Callable[[UOp], bool]) -> None:
        self._count = max((u.arg for u in nodes if u.op is Op.PARAM), default=-1)
        self.hidden: dict[UOp, UOp] = {}
        self.shown: dict[UOp, UOp] = {}
        for node in nodes:
            # Memory and effects have no param to stand for them, so what uses one is hidden too.
            uses_hidden_memory = any(x in self.hidden and not is_value(x) for x in node.src)
            if hides(node) or uses_hidden_memory:
                self.shown[node] = self.hidden[node] = self.new_param(node)
            else:
                self.shown[node] = _rebuilt(node, self.shown)

    def new_param(self, like: UOp) -> UOp:
        """A param that the graph does not have yet, with the type of `like`."""
        self._count += 1
        dtype = dtypes.bool if like.dtype is dtypes.void else like.dtype
        return UOp.param(self._count, dtype, like.shape)


class Restorer:
    """Puts real nodes back for the params in `known`, sharing its work between calls.

    Each of `params` must be known by the time that it is met. If not, the stage `who` has used it
    in a result that cannot depend on it.
    """

    def __init__(self, params: set[UOp], who: str) -> None:
        self.known: dict[UOp, UOp] = {}
        self._params, self._who = params, who

    def __call__(self, root: UOp) -> UOp:
        known = self.known
        for node in toposort([root], lambda u: () if u in known else operands(u)):
            if node in known:
                continue
            if node in self._params:
                raise broke(self._who, "a result depends only on what its root does", node)
            known[node] = _rebuilt(node, known)
        return known[root]


def _rebuilt(node: UOp, new: Mapping[UOp, UOp]) -> UOp:
    """`node` on new operands. A call keeps its body."""
    body = node.src[:1] if node.op is Op.CALL else ()
    return node.with_src((*body, *[new[x] for x in operands(node)]))
