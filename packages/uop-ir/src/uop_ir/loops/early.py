"""Early effects: those that an `end` lists, but that do not have its range open.

They run before the loop. Yet an `after` of that end names the version from before them:

    %zero = store %b ...                    %zero = store %b ...
    %b1   = after %b %zero                  %b1   = after %b %zero
    %s    = store %b1[%i] ...      means    %s    = store %b1[%i] ...
    %e    = end %zero %s %i                 %e    = end %zero %s %i
    %b2   = after %b %e                     %b2   = after %b1 %e

`restate` rewrites the left into the right, so that the passes after it need know nothing of this.
If the loop itself does not store into %b1, then %b2 is just another name for %b1.
"""

from __future__ import annotations

import functools
from collections import defaultdict

from uop_ir.loops.nest import Nest, RuleError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort


def restate(nest: Nest) -> tuple[Nest, dict[UOp, UOp]]:
    """The program with each `after` on the version that its loop starts from, and its new nodes."""
    if not any(map(nest.early_effects, nest.ends.values())):
        return nest, {}
    restater = _Restater(nest)
    for node in nest.nodes:
        restater.add(node)
    try:
        return Nest(toposort(restater.new.values(), lambda u: u.src), restater.same), restater.new
    except RuleError as error:
        raise error.in_terms_before(restater.new) from None


class _Restater:
    """`new` has each node's successor. `same` gives the first name of a version that has two."""

    def __init__(self, nest: Nest) -> None:
        self.nest = nest
        self.new: dict[UOp, UOp] = {}
        self.same: dict[UOp, UOp] = {}
        self._writers: dict[UOp, UOp] = {}  # from a new version to the old store into it
        self._members: dict[UOp, list[UOp]] = defaultdict(list)  # the effects right in each loop
        self._stores = functools.cache(self._stores_by_storage)

    def add(self, node: UOp) -> None:
        new = node.with_src(tuple([self.new[x] for x in node.src]))
        if node.op in (Op.STORE, Op.END) and (loops := self.nest.loops(node)):
            self._members[loops[-1]].append(node)
        if node.op is Op.STORE:
            self._writers[self.same.get(new.memory, new.memory)] = node
        elif node.op is Op.AFTER and node.src[1].op is Op.END:
            new = self._after(node)
        self.new[node] = new

    def _after(self, after: UOp) -> UOp:
        nest, (named, end) = self.nest, after.src
        stores = self._stores(end)[nest.storage[named]]
        inside = {store for store in stores if end.src[-1] in nest.loops(store)}
        # Each early store is given as the end sees it: itself, or a whole loop around it.
        early = {store: nest.side_by_side(store, end)[0] for store in stores if store not in inside}
        if not early:
            return self.new[named].after(self.new[end])
        version, passed = self.same.get(self.new[named], self.new[named]), set()
        while (store := self._writers.get(version)) in early:
            version = version.after(self.new[early[store]])
            passed.add(early[store])
        if passed != set(early.values()) or (inside and store not in inside):
            message = "expected the version that the stores of {} start from, as {} does, found {}"
            raise RuleError(after, message, end, next(iter(early)), named)
        result = version.after(self.new[end])
        if not inside:
            self.same[result] = version
        return result

    def _stores_by_storage(self, end: UOp) -> dict[UOp, list[UOp]]:
        """The stores that count as this end's: those in its loop, and those of its effects."""

        def effects(node: UOp) -> list[UOp]:
            return [*node.src[:-1], *self._members[node.src[-1]]] if node.op is Op.END else []

        found = defaultdict(list)
        for node in toposort([end], effects):
            if node.op is Op.STORE:
                found[self.nest.storage[node.memory]].append(node)
        return found
