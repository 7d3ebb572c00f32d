"""Where each node came from: an operation, on a line of the user's program.

A node cannot hold that itself, since equal nodes of two programs are one object. So a program has
a table beside it. No pass knows of the table. Every pass rebuilds nodes by `UOp.with_src`, and that
tells enough: the new node stands for the old one, and each new operand for an old operand.

    relu(x * 1 + y)  ->  relu(x + y)        `x + y` gets the line of the sum that it replaces
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Literal, NamedTuple, cast

from uop_ir.node import FOLLOWERS, UOp
from uop_ir.walk import toposort


class Origin(NamedTuple):
    """An operation as the user knows it, such as `relu`. In "backward", it is that op's gradient.

    `lines` are the (file, line number) pairs of the user's calls, the innermost first.
    """

    op: str
    lines: tuple[tuple[str, int], ...] = ()
    phase: Literal["forward", "backward", "update"] = "forward"


class Origins(dict[UOp, Origin | None]):
    """Each node's origin, or None if no operation made it. Of two claims, the first stands."""

    def claim(self, roots: Iterable[UOp], origin: Origin | None) -> None:
        """Give `origin` to each node under `roots` that has no entry yet."""
        for node in self._reached(roots):
            self.setdefault(node, origin if node.src else None)  # a constant is everybody's

    @contextmanager
    def following(self) -> Iterator[Origins]:
        """In a `with` block, the nodes that this thread rebuilds pass their origins on."""
        outer, FOLLOWERS[get_ident()] = Origins.current(), self
        try:
            yield self
        finally:
            if outer is None:
                del FOLLOWERS[get_ident()]
            else:
                FOLLOWERS[get_ident()] = outer

    @staticmethod
    def current() -> Origins | None:
        """The table that this thread is following, if any."""
        return cast("Origins | None", FOLLOWERS.get(get_ident()))

    def __call__(self, old: UOp, new: UOp) -> None:
        """Learn that `new` is `old` on other operands."""
        if old not in self:
            return
        for was, now in zip(old.src, new.src, strict=False):
            if now not in self:
                # What is put around an operand, such as the clamp of an index, serves its user.
                wraps = was in self._reached([now])
                self.claim([now], self[old] if wraps else self.get(was))
        self.setdefault(new, self[old])

    def _reached(self, roots: Iterable[UOp]) -> list[UOp]:
        return toposort(roots, lambda node: () if node in self else node.src)
