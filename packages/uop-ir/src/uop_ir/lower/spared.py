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
from uop_ir.ops import Op
from uop_ir.walk import toposort


def spare_buffers(graph: Graph, slots: tuple[int, ...]) -> Graph:
    """`graph`, whose faults are explicit, with the stores to the buffers in `slots` guarded."""
    kernels = (node.arg for node in toposort(graph.roots) if node.op is Op.KERNEL)
    if any(u.op is Op.CHECK for kernel in kernels for u in toposort(kernel.body)):
        raise NotImplementedError("no buffer can be spared from a check inside a hand-written loop")
    if not (checks := {root: _all(root.src[0]) for root in graph.roots if root.op is Op.CHECK}):
        return graph
    passed = UOp(Op.STAGE, (functools.reduce(lambda a, b: a.apply(Op.AND, b), checks.values()),))

    def guarded(root: UOp) -> UOp:
        if root in checks:
            return root.with_src((checks[root],))
        buffer, store = root.src
        if buffer.op is not Op.BUFFER or buffer.arg not in slots:
            return root
        return buffer.after(buffer.store(_unless_failed(store.src[1], buffer.load(), passed)))

    return graph.with_roots([*map(guarded, graph.roots)])


def _all(condition: UOp) -> UOp:
    if condition.size == 1:
        return condition.reshape(())
    failures = (condition ^ True).cast(dtypes.i32)
    return failures.reduce(Op.MAX, len(condition.shape)).lt(1)


def _unless_failed(new: UOp, old: UOp, passed: UOp) -> UOp:
    def either(a: UOp, b: UOp) -> UOp:
        return passed.reshape((1,) * len(a.shape)).expand(a.shape).where(a, b)

    updates, base = [], new
    while base.op in (Op.UPDATE, Op.RESHAPE):
        updates += [base] * (base.op is Op.UPDATE)
        base = base.src[0]
    if base is not old or not updates:
        shaped = new.src[0] if new.op is Op.RESHAPE else new
        return either(shaped, old.reshape(shaped.shape)).reshape(old.shape)
    for update in updates:  # the latest first
        before, patch, *offsets = update.src
        now = (new.src[0] if new.op is Op.RESHAPE else new).reshape(before.shape)
        saved = UOp(Op.STAGE, (before.shrink(offsets, patch.shape),))
        new = UOp(Op.UPDATE, (now, either(now.shrink(offsets, patch.shape), saved), *offsets))
    return new.reshape(old.shape)
