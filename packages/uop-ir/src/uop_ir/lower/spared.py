"""Leave a graph's `spared` buffers as they were if a check fails.

A plan always runs to its end, so each store to such a buffer is made to depend on the checks:

    p = f(p)                 becomes     p = where(passed, f(p), p)

That would pass over the whole of a buffer of which only a window changes. And a check may need the
new contents, as one on a token needs the KV cache. So a patch is made at once, and taken back last:

    c = update(c, patch)     becomes     saved = window(c);  c = update(c, patch)
                                         c = update(c, where(passed, window(c), saved))
"""

from __future__ import annotations

import functools

from uop_ir.dtype import dtypes
from uop_ir.graph import Graph
from uop_ir.node import UOp
from uop_ir.ops import ELEMENTWISE_OPS, Op
from uop_ir.origins import Origins
from uop_ir.walk import rebuilt, toposort


def spare_buffers(graph: Graph, slots: tuple[int, ...]) -> Graph:
    """`graph`, whose faults are explicit, with the stores to the buffers in `slots` guarded."""
    kernels = (node.arg for node in toposort(graph.roots) if node.op is Op.KERNEL)
    if any(u.op is Op.CHECK for kernel in kernels for u in toposort(kernel.body)):
        raise NotImplementedError("no buffer can be spared from a check inside a hand-written loop")
    checks = {u: _credited(_all(u.src[0]), u) for u in graph.roots if u.op is Op.CHECK}
    if not checks:
        return graph
    passed = UOp(Op.STAGE, (functools.reduce(lambda a, b: a.apply(Op.AND, b), checks.values()),))
    _credited(passed, *checks)
    spared = {buffer for buffer in graph.buffers if buffer.arg in slots}
    stores = {root: root.src[1] for root in graph.roots if root.src[0] in spared}
    # Nobody sees the results of a failed run. So all who use a new value may take the guarded one,
    # which saves storing both: Adam's new moments, for one, are also used for the parameter.
    shared = {_unflattened(store.src[1]): store.src[0] for store in stores.values()}
    known = {node: node for node in toposort([passed])}
    taken: dict[UOp, UOp] = {}
    for node in toposort(graph.roots):
        is_arithmetic = node.op in ELEMENTWISE_OPS and node.dtype.is_float
        if node in shared and is_arithmetic and node not in known:
            known[node] = _either(passed, rebuilt(node, known), shared[node].load())
            taken[node] = shared[node]

    def guarded(root: UOp) -> UOp:
        if root in checks:
            return root.with_src((checks[root],))
        if root not in stores or taken.get(_unflattened(stores[root].src[1])) is root.src[0]:
            return rebuilt(root, known)
        buffer, new = stores[root].src
        return buffer.after(
            buffer.store(_unless_failed(rebuilt(new, known), buffer.load(), passed))
        )

    return graph.with_roots([*map(guarded, graph.roots)])


def _credited(node: UOp, *sources: UOp) -> UOp:
    """`node`, whose new parts count as coming from the first of `sources` that has an origin."""
    if origins := Origins.current():
        origins.claim([node], next(filter(None, map(origins.get, sources)), None))
    return node


def _unflattened(x: UOp) -> UOp:
    return x.src[0] if x.op is Op.RESHAPE else x


def _either(passed: UOp, new: UOp, old: UOp) -> UOp:
    flags = passed.reshape((1,) * len(new.shape)).expand(new.shape)
    return _credited(flags.where(new, old.reshape(new.shape)), new, passed)


def _all(condition: UOp) -> UOp:
    if condition.size == 1:
        return condition.reshape(())
    failures = (condition ^ True).cast(dtypes.i32)
    return failures.reduce(Op.MAX, len(condition.shape)).lt(1)


def _unless_failed(new: UOp, old: UOp, passed: UOp) -> UOp:
    updates, base = [], new
    while base.op in (Op.UPDATE, Op.RESHAPE):
        updates += [base] * (base.op is Op.UPDATE)
        base = base.src[0]
    if base is not old or not updates:
        return _either(passed, _unflattened(new), old).reshape(old.shape)
    for update in updates:  # the latest first
        before, patch, *offsets = update.src
        now = _unflattened(new).reshape(before.shape)
        saved = UOp(Op.STAGE, (before.shrink(offsets, patch.shape),))
        window = _either(passed, _credited(now.shrink(offsets, patch.shape), update), saved)
        new = _credited(UOp(Op.UPDATE, (now, window, *offsets)), update)
    return new.reshape(old.shape)
