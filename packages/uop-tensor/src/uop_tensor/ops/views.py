"""Finding the tensor that a write means.

    x[0].assign(y)        p.data[3] = 0        x.T[1][2] = 5

Each of these writes to a *view*, a rearrangement of another tensor, which nobody holds: it is gone
by the end of the statement. So a view keeps a `Link` to its parent, and such a write goes to the
nearest tensor behind it that somebody does hold. A view that is held is a value of its own.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from uop_tensor.engine.handle import state, value_of, wrap

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

LONGEST_CHAIN = 16  # or `x = x[1:]` in a loop would keep a link for every turn

Move = Callable[["Tensor"], "Tensor"]
How = Literal["assign", "index", "data", "augmented"]


class Link(NamedTuple):
    """A view is `move(parent)`. `earlier` is the parent's own link, which outlives the parent."""

    parent: weakref.ref[Tensor]
    move: Move
    earlier: Link | None
    length: int


def view(x: Tensor, move: Move) -> Tensor:
    """`move(x)`, which only rearranges elements or leaves some out."""
    y, earlier = move(x), x._view
    if earlier is None or earlier.length == LONGEST_CHAIN:
        y._view = Link(weakref.ref(x), move, None, 1)
    else:
        y._view = Link(weakref.ref(x), move, earlier, earlier.length + 1)
    return y


def without_history(x: Tensor) -> Tensor:
    result: Tensor = wrap(value_of(x).alias())
    return result


def trace_back(x: Tensor) -> tuple[Tensor, list[Move]] | None:
    """The nearest held tensor of which `x` is a view, and the moves that lead from it to `x`."""
    link, moves = x._view, list[Move]()
    unheld: Any = wrap(x._value)  # under `jit`, the trace keeps even such a tensor alive
    while link is not None:
        moves.insert(0, link.move)
        parent = link.parent()
        if parent is not None and sys.getrefcount(parent) > sys.getrefcount(unheld):
            return parent, moves
        link = link.earlier
    return None


# How many references a call itself adds differs between versions of Python, and under a debugger.
# So they are counted on the spot, by making the same kind of call on a probe.


class _Probe:
    def assign(self) -> int:
        return sys.getrefcount(self)

    def __setitem__(self, index: int, counts: list[int]) -> None:
        counts.append(sys.getrefcount(self))

    def __iadd__(self, counts: list[int]) -> _Probe:
        counts.append(sys.getrefcount(self))
        return self

    data = property(None, lambda self, counts: counts.append(sys.getrefcount(self)))


def reference_counts(x: Tensor, how: How) -> tuple[int, int]:
    """What a write counts for a tensor that has no holder, and for one that a variable holds."""
    if state.trace is None and sys.gettrace() is None and sys.getprofile() is None:
        return _usual_counts(how)
    unheld, held_once = _probed(how)
    traced = sys.getrefcount(wrap(x._value)) - sys.getrefcount(_Probe()) if state.trace else 0
    return unheld + traced, held_once + traced


def _probed(how: How) -> tuple[int, int]:
    held, counts = _Probe(), list[int]()
    if how == "index":
        _Probe()[0] = held[0] = counts
    elif how == "data":
        _Probe().data = held.data = counts
    elif how == "augmented":  # which always has a variable
        held += counts
        counts *= 2
    else:
        counts = [_Probe().assign(), held.assign()]
    return counts[0], counts[1]


_usual_counts = functools.cache(_probed)  # with no hook, they never change
