"""Open ranges: the loops whose counters a node depends on.

%i = range 3              open: i
%x = mul 2 3              none
%s = store %v %i          open: i
%e = end %s %i            closes i, so none again
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from uop_ir.node import UOp
from uop_ir.ops import Op

NO_RANGES: frozenset[UOp] = frozenset()


def open_ranges(nodes: Iterable[UOp]) -> Iterator[tuple[UOp, frozenset[UOp]]]:
    """Each node that has open ranges, with those ranges. `nodes` come after their operands."""
    found: dict[UOp, frozenset[UOp]] = {}
    opens, closes = Op.RANGE, Op.END  # Python 3.11 is slow to find an enum's member
    for node in nodes:
        ranges = frozenset((node,)) if node.op is opens else NO_RANGES
        for x in node.src if found else ():
            if more := found.get(x):
                ranges = more if ranges <= more else ranges | more
        if node.op is closes:
            ranges -= {node.src[-1]}
        if ranges:
            found[node] = ranges
            yield node, ranges
