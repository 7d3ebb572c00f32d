"""Where and when each node of a program with loops runs.

A graph has no blocks: a node is inside a loop because it has the loop's range open (ranges.py).
`Nest` recovers the blocks, and an order for each in which versions can share their storage. A
loop is named by its RANGE, and None stands for the outside.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from uop_ir.errors import InvalidGraphError
from uop_ir.graph import version_of
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.ranges import NO_RANGES, open_ranges
from uop_ir.walk import toposort

# C promises 127 levels of blocks, and a renderer may spend more than one on a loop.
MAX_LOOP_DEPTH = 48

Loops = tuple[UOp, ...]  # outermost first
_MEMORY_OPS = frozenset((Op.LOAD, Op.STORE, Op.AFTER, Op.END, Op.KERNEL))


class RuleError(InvalidGraphError):
    """A broken rule about a whole program. Each `{}` in `template` is one of `others`.

    `related` are further nodes to show, each with what to say of it.
    """

    def __init__(self, node: UOp, template: str, *others: UOp) -> None:
        super().__init__(f"{node.op}: " + template.format(*others))
        self.node, self.template, self.others = node, template, others
        self.related: list[tuple[UOp, str]] = []

    def in_terms_before(self, new: Mapping[UOp, UOp]) -> RuleError:
        """This error in a rewritten program, naming the nodes that `new` was made from."""
        before = {after: node for node, after in reversed(list(new.items()))}

        def old(node: UOp) -> UOp:  # a version that the rewrite added is shown by its effect
            return before.get(node) or before.get(node.src[-1], node) if new else node

        return RuleError(old(self.node), self.template, *map(old, self.others))


def versions_written(node: UOp) -> list[UOp]:
    """The versions that a store or a kernel writes over."""
    if node.op is Op.KERNEL:
        return [version_of(node.src[k]) for k in sorted(node.arg.written)]
    return [version_of(node.src[0])] if node.op is Op.STORE else []


class Nest:
    """The loops of `nodes`, which are listed once each, after their operands.

    `same` gives the first name of each version that has two, which only early.py makes.
    """

    def __init__(self, nodes: Sequence[UOp], same: Mapping[UOp, UOp] | None = None) -> None:
        self.nodes, self.same = nodes, same or {}
        self.open: dict[UOp, frozenset[UOp]] = {}  # only for the nodes that have open ranges
        self.ends: dict[UOp, UOp] = {}  # by range
        self.writers: dict[UOp, UOp] = {}  # by version
        self._around: dict[UOp, Loops] = {}  # for each range, its loop and those around it
        self._sunk: dict[UOp, Loops] = {}
        for node, ranges in open_ranges(nodes):
            self._note_open(node, ranges)
        for node in nodes:
            if node.op is Op.END:
                self._note_end(node)
            elif node.op is Op.STORE or node.op is Op.KERNEL:
                self._note_writer(node)
        if self.open:
            self._require_closed()
            for loop, end in reversed(self.ends.items()):  # an outer end comes after an inner one
                self._around[loop] = (*self.loops(end), loop)
                self._limit_depth(end, len(self._around[loop]))
            self._sink_accumulators()

    def loops(self, node: UOp) -> Loops:
        """The loops that `node` runs in."""
        if node in self._sunk:
            return self._sunk[node]
        if node not in self.open:
            return ()
        return max((self._around.get(loop, ()) for loop in self.open[node]), key=len)

    def version(self, view: UOp) -> UOp:
        """The version that `view` looks into, by its first name."""
        version = version_of(view)
        return self.same.get(version, version)

    def early_effects(self, end: UOp) -> list[UOp]:
        """The effects of an end that do not have its range open, and so run before its loop."""
        return [x for x in end.src[:-1] if end.src[-1] not in self.open.get(x, NO_RANGES)]

    @cached_property
    def storage(self) -> dict[UOp, UOp]:
        """The buffer or alloc of each version."""
        found: dict[UOp, UOp] = {}
        for node in self.nodes:
            if node.is_memory and node.op is not Op.SHRINK:
                found[node] = found[node.src[0]] if node.op is Op.AFTER else node
        return found

    @cached_property
    def accesses(self) -> dict[UOp, list[UOp]]:
        """The loads, stores and kernels that touch each storage.

        A load with open ranges runs only as part of a loop, so it is left out if no end needs it.
        """
        needed, found = set(toposort(self.ends.values())), defaultdict(list)
        for node in self.nodes:
            touches = node.op in (Op.LOAD, Op.STORE, Op.KERNEL)
            if touches and (node in needed or node not in self.open):
                for view in (x for x in node.src if x.is_memory):
                    found[self.storage[version_of(view)]].append(node)
        return dict(found)

    def order(self) -> list[UOp]:
        """The loads and effects, with what they need, in an order that is right inside each loop.

        An end stands for its whole loop. Each load comes before the store into its version.
        """
        nodes = toposort(u for u in self.nodes if u.op in _MEMORY_OPS and self._has_a_place(u))
        waits: dict[UOp, list[UOp]] = defaultdict(list)
        for node in nodes:
            for x in self.early_effects(node) if node.op is Op.END else node.src:
                first, second = self.side_by_side(x, node)
                waits[second].append(first)
        overwritten = list(self._overwritten(nodes))
        for reader, writer in overwritten:
            first, second = self.side_by_side(reader, writer)
            waits[second].append(first)
        order = toposort(nodes, lambda u: waits.get(u, ()))
        position = {node: k for k, node in enumerate(order)}
        if all(position[x] < position[u] for u, earlier in waits.items() for x in earlier):
            return order
        raise self._no_order(waits, position, overwritten)

    def _note_open(self, node: UOp, ranges: frozenset[UOp]) -> None:
        if (what := _never_in_a_loop(node)) and (inherited := ranges - {node}):
            loop = min(inherited, key=lambda r: r.arg.id)
            raise RuleError(node, f"expected {what} with no open range, found {{}} open", loop)
        self._limit_depth(node, len(ranges))
        self.open[node] = ranges

    def _limit_depth(self, node: UOp, depth: int) -> None:
        if depth > MAX_LOOP_DEPTH:
            raise RuleError(node, f"expected at most {MAX_LOOP_DEPTH} nested loops, found more")

    def _note_end(self, end: UOp) -> None:
        *effects, loop = end.src
        if (first := self.ends.setdefault(loop, end)) is not end:
            raise RuleError(end, "expected one end for {}, found that {} closes it", loop, first)
        if len(self.early_effects(end)) == len(effects):
            message = "expected an effect that depends on {}, found {}, which does not"
            raise RuleError(end, message, loop, effects[0])

    def _note_writer(self, node: UOp) -> None:
        for version in map(self.version, versions_written(node)):
            if (first := self.writers.setdefault(version, node)) is not node:
                message = "expected one store into the version {}, found that {} writes it too"
                raise RuleError(node, message, version, first)

    def _require_closed(self) -> None:
        closed = {
            (node, loop)
            for loop, end in self.ends.items()
            for node in self._inside(end, loop)
            if node.op in (Op.STORE, Op.END, Op.CHECK)
        }
        for node, ranges in self.open.items():
            if node.op in (Op.STORE, Op.END, Op.CHECK):
                for loop in sorted(ranges, key=lambda r: r.arg.id):
                    if (node, loop) not in closed:
                        message = "expected an end of {} that depends on this line, found none"
                        raise RuleError(node, message, loop)

    def _inside(self, end: UOp, loop: UOp) -> list[UOp]:
        return toposort([end], lambda u: [x for x in u.src if loop in self.open.get(x, NO_RANGES)])

    def _sink_accumulators(self) -> None:
        """Move a load into the innermost loop that has all its uses, if that writes its version."""
        shared: dict[UOp, frozenset[UOp]] = {}
        for node in self.nodes:
            for load in (x for x in node.src if x.op is Op.LOAD):
                # A loop's count is needed before the loop, so that use is outside it.
                ranges = NO_RANGES if node.op is Op.RANGE else self.open.get(node, NO_RANGES)
                here = frozenset(r for loop in ranges for r in self._around.get(loop, ()))
                shared[load] = shared.get(load, here) & here
        for load, loops in shared.items():
            innermost = max((self._around[loop] for loop in loops), key=len, default=())
            writer = self.writers.get(self.version(load.src[0]))
            deeper = len(innermost) > len(self.loops(load))
            if deeper and writer and innermost[-1] in self.loops(writer):
                self._sunk[load] = innermost

    def _has_a_place(self, node: UOp) -> bool:
        """False for an unused value over ranges that never run together."""
        return self.open.get(node, NO_RANGES).issubset(self.loops(node))

    def _overwritten(self, nodes: Sequence[UOp]) -> Iterator[tuple[UOp, UOp]]:
        """Each reader of a version, with the effect that writes over that version."""
        for node in nodes:
            if node.op is Op.LOAD or node.op is Op.KERNEL:
                for version in (self.version(x) for x in node.src if x.is_memory):
                    if (writer := self.writers.get(version, node)) is not node:
                        yield node, writer

    def side_by_side(self, a: UOp, b: UOp) -> tuple[UOp, UOp]:
        """`a` and `b` as the innermost loop around both sees them: themselves, or an end."""
        if not self.open:
            return a, b
        around_a, around_b = self.loops(a), self.loops(b)
        depth = sum(p is q for p, q in zip(around_a, around_b, strict=False))
        return (
            self.ends[around_a[depth]] if depth < len(around_a) else a,
            self.ends[around_b[depth]] if depth < len(around_b) else b,
        )

    def _no_order(
        self,
        waits: dict[UOp, list[UOp]],
        position: dict[UOp, int],
        overwritten: list[tuple[UOp, UOp]],
    ) -> RuleError:
        """The error for a cycle, blamed on a load that takes part in it."""
        late, early = next((x, u) for u in waits for x in waits[u] if position[x] >= position[u])
        followers: dict[UOp, list[UOp]] = defaultdict(list)
        for node in toposort([late], lambda u: waits.get(u, ())):
            for x in waits.get(node, ()):
                followers[x].append(node)
        cycle = set(toposort([early], lambda u: followers.get(u, ())))
        for reader, writer in overwritten:
            if cycle.issuperset(self.side_by_side(reader, writer)):
                message = "expected to run before {}, which overwrites it, found no such order"
                return RuleError(reader, message, writer)
        end = min((u for u in cycle if u.op is Op.END), key=position.__getitem__)
        return RuleError(end, "expected a loop that can run whole, found that it needs its result")


def _never_in_a_loop(node: UOp) -> str | None:
    """What to call `node`, if it is one of the things that may have no open range."""
    if node.op in (Op.ASSERT, Op.CALL, Op.KERNEL):
        return "operands"
    if node.op is Op.RANGE:
        return "a bound"
    return f"a value of shape {node.shape}" if node.shape and not node.is_memory else None
