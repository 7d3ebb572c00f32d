"""A value that a loop fills part by part, without the chain of updates.

    x.update(a, 0).update(b, 1).update(c, 2)        becomes        cat(a, b, c)
    x.update(a, 0).update(b, 1)[0]                  becomes        a

So no version in between has to be kept for those who read it, as the gradient does with each. The
steps that make the parts can then be rolled up, like those whose results are stacked. The gradient
of such a read adds a padded part to the whole, and that counts as an update too.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from uop_ir.hazards import may_fault
from uop_ir.lower.slices import FEWEST_PARTS
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import rebuilt, toposort


class _Change(NamedTuple):
    """`part` is written over, or added to, one *slot* of `whole`. Slots cut an axis evenly."""

    whole: UOp
    part: UOp
    axis: int
    slot: int


class _Chain:
    """Changes in a row. Version k of the value is `nodes[k]`."""

    def __init__(self, first: _Change) -> None:
        self.nodes, self.axis, self.shape = [first.whole], first.axis, first.part.shape
        self.width = self.shape[self.axis]
        self.writers: dict[int, list[int]] = defaultdict(list)  # the versions that change each slot
        self.contents: dict[int, UOp] = {}  # what each version puts in its slot
        self.last_sums = [0]  # for each version, the latest one that was made by adding

    def extend(self, node: UOp, change: _Change) -> None:
        version, is_sum = len(self.nodes), node.op is Op.ADD
        part = change.part
        self.contents[version] = self.slot(change.slot, version - 1) + part if is_sum else part
        self.last_sums.append(version if is_sum else self.last_sums[-1])
        self.writers[change.slot].append(version)
        self.nodes.append(node)

    def slot(self, slot: int, version: int) -> UOp:
        writers = self.writers.get(slot, [])
        if not (count := bisect.bisect_right(writers, version)):
            return self._untouched(slot * self.width, (slot + 1) * self.width, version)
        return self._aged(self.contents[writers[count - 1]], writers[count - 1], version)

    def read(self, reader: UOp, version: int) -> UOp | None:
        """A SHRINK or an INDEX that stays inside one slot, straight from what is there."""
        offsets = [x.arg for x in reader.src[1:]]
        if self.axis >= len(offsets):
            return None
        slot, start = divmod(offsets[self.axis], self.width)
        end = start + (reader.shape[self.axis] if reader.op is Op.SHRINK else 1)
        if end > self.width or (slot + 1) * self.width > self.nodes[0].shape[self.axis]:
            return None
        part, offsets[self.axis] = self.slot(slot, version), start
        if reader.op is Op.INDEX:
            return part.index(*offsets)
        return part if reader.shape == part.shape else part.shrink(offsets, reader.shape)

    def joined(self) -> UOp:
        """The last version, as one CAT."""
        pieces, end, version = [], 0, len(self.nodes) - 1
        for slot in sorted(self.writers):
            pieces += [self._untouched(end, slot * self.width, version), self.slot(slot, version)]
            end = (slot + 1) * self.width
        pieces.append(self._untouched(end, self.nodes[0].shape[self.axis], version))
        return UOp(Op.CAT, tuple(x for x in pieces if x.size), self.axis)

    def _untouched(self, start: int, end: int, version: int) -> UOp:
        offsets, shape = [0] * len(self.shape), list(self.shape)
        offsets[self.axis], shape[self.axis] = start, end - start
        return self._aged(self.nodes[0].shrink(offsets, tuple(shape)), 0, version)

    def _aged(self, part: UOp, written: int, version: int) -> UOp:
        """A sum in another slot adds its padding to this one, which turns -0.0 into 0.0."""
        return part + 0.0 if self.last_sums[version] > written else part


def join_updates(roots: Sequence[UOp]) -> list[UOp]:
    """`roots` with the same bits and the same faults."""
    nodes = toposort(roots)
    if not (chains := _long_chains(nodes)):
        return list(roots)
    versions = {u: (chain, k) for chain in chains for k, u in enumerate(chain.nodes) if k}
    direct: dict[UOp, UOp] = {}
    for node in nodes:
        if node.op in (Op.SHRINK, Op.INDEX) and node.src[0] in versions and _is_fixed(node, 1):
            chain, version = versions[node.src[0]]
            if source := chain.read(node, version):
                direct[node] = source
    uses = Counter(itertools.chain(roots, *(u.src for u in nodes if u not in direct)))
    for chain in chains:
        # A few rows of a large value are better written in place.
        is_filled = 2 * len(chain.writers) * chain.width >= chain.nodes[0].shape[chain.axis]
        if is_filled and all(uses[u] == 1 for u in chain.nodes[1:-1]):
            direct[chain.nodes[-1]] = chain.joined()
    new: dict[UOp, UOp] = {}
    for node in nodes:
        new[node] = rebuilt(direct.get(node, node), new)
    result = [new[root] for root in roots]
    # A part that nothing reads any more must still report its fault.
    kept = set(toposort(result))
    dropped = (u for u in nodes if new[u] not in kept)
    return list(roots) if any(u.op is Op.REPEAT or may_fault(u) for u in dropped) else result


def _long_chains(nodes: Sequence[UOp]) -> list[_Chain]:
    chains: list[_Chain] = []
    ending_in: dict[UOp, _Chain] = {}
    for node in nodes:
        if change := _change(node, ending_in):
            chain = ending_in.get(change.whole)
            if chain is not None and chain.shape == change.part.shape:
                del ending_in[change.whole]
            elif node.op is Op.UPDATE:
                chains.append(chain := _Chain(change))
            else:
                continue
            chain.extend(node, change)
            ending_in[node] = chain
    return [chain for chain in chains if len(chain.nodes) > FEWEST_PARTS]


def _change(node: UOp, ends: Container[UOp]) -> _Change | None:
    """How `node` changes one slot, if it does. A sum only counts on one of the chains' `ends`."""
    if node.op is Op.UPDATE and _is_fixed(node, 2):
        whole, part, starts = node.src[0], node.src[1], [x.arg for x in node.src[2:]]
    elif node.op is Op.ADD and node.dtype.is_float:
        whole, padded = node.src if node.src[0] in ends else node.src[::-1]
        if whole not in ends or padded.op is not Op.PAD:
            return None
        part, starts = padded.src[0], [before for before, _ in padded.arg]
    else:
        return None
    cut = [k for k, n in enumerate(part.shape) if n != whole.shape[k]]
    if len(cut) != 1 or not part.size:
        return None
    slot, rest = divmod(starts[cut[0]], part.shape[cut[0]])
    return None if rest else _Change(whole, part, cut[0], slot)


def _is_fixed(node: UOp, first_offset: int) -> bool:
    return all(x.op is Op.CONST for x in node.src[first_offset:]) and not may_fault(node)
