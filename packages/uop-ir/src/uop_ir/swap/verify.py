"""The verifiers: what comes out of a stage is checked before the next one sees it.

Each node was type-checked when it was built, so these check the rules that span several: those of
`plan.py`, and that results match what was asked for. An error names the stage, rule and node:

    the kernelizer lab:kernelize broke a rule: a range is used only inside its loop:
    <UOp range ...> in kernel 2 (e_4_8)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from uop_ir.dtype import DType, dtypes
from uop_ir.errors import StageError
from uop_ir.graph import Graph
from uop_ir.linear import Linear
from uop_ir.node import UOp
from uop_ir.ops import CORE_KERNEL_OPS, ELEMENTWISE_OPS, Axis, AxisKind, Op
from uop_ir.plan import MAX_UNROLL, Kernel, Plan, Storage
from uop_ir.ranges import NO_RANGES, open_ranges
from uop_ir.statements import inner_statements
from uop_ir.swap.overlap import find_race
from uop_ir.walk import toposort

_STATEMENTS = (Op.STORE, Op.END, Op.CHECK, Op.PREFETCH)
_MEMORY = (Op.BUFFER, Op.ALLOC)
_THREADED = (AxisKind.THREAD, AxisKind.PARALLEL)
_KERNEL_OPS = CORE_KERNEL_OPS | ELEMENTWISE_OPS


class _BreachError(Exception):
    """A rule, and what breaks it."""


def broke(who: str, rule: str, found: object) -> StageError:
    return StageError(f"{who} broke a rule: {rule}: {found}")


def verify_nodes(results: Any, wanted: Sequence[UOp], who: str) -> list[UOp]:
    """`results` as a list, if it has one node of the right type for each of `wanted`."""
    if not isinstance(results, Sequence) or len(results) != len(wanted):
        raise broke(who, f"it returns a sequence of {len(wanted)} nodes", f"{results!r:.200}")
    for result, like in zip(results, wanted, strict=True):
        if not isinstance(result, UOp):
            raise broke(who, "each result is a UOp", f"{result!r:.200}, for {like}")
        if (result.dtype, result.shape) != (like.dtype, like.shape):
            raise broke(who, "a result has the dtype and shape asked for", f"{result}, for {like}")
        if result.is_memory != like.is_memory:
            raise broke(who, "memory stays memory, and a value a value", f"{result}, for {like}")
    return list(results)


def verify_leaves(results: Sequence[UOp], sources: Sequence[UOp], who: str) -> None:
    """No input or memory appears in `results` that `sources` did not have."""
    known = set(toposort(sources))
    for node in toposort(results, lambda u: () if u in known else u.src[u.op is Op.CALL :]):
        if node.op in (Op.PARAM, Op.BUFFER) and node not in known:
            raise broke(who, "a result depends only on the inputs that it was given", node)


def verify_plan(
    plan: Plan,
    graph: Graph | None = None,
    *,
    ops: Collection[Op] = (),
    who: str = "the plan",
    races: bool = True,
) -> None:
    """Raise `StageError` unless `plan` keeps the promises of a `Plan` that can be seen cheaply.

    Given the `graph` that it was made from, it must have that graph's buffers, write only those
    that the graph writes, and use only its fault codes. Kernels may hold `ops` besides the core
    and the elementwise ops. Without `races`, the slow search of thread loops is left out.
    """
    place = ""
    try:
        _require(isinstance(plan, Plan), "the result is a Plan", plan)
        _verify_buffers(plan, graph)
        _require(isinstance(plan.kernels, tuple), "`kernels` is a tuple", type(plan.kernels))
        allowed = _KERNEL_OPS.union(ops)
        codes = None if graph is None else len(graph.hazards)
        filled = {k for k, s in enumerate(plan.buffers) if s.slot is not None or s.zeroed}
        frozen = set() if graph is None else _inputs(graph)
        accesses: dict[tuple[Any, ...], tuple[set[int], set[int]]] = {}
        for number, kernel in enumerate(plan.kernels):
            _require(isinstance(kernel, Kernel), "each kernel is a Kernel", kernel)
            place = f" in kernel {number} ({kernel.name})"
            _verify_signature(kernel, plan)
            if (key := (kernel.params, kernel.body)) not in accesses:
                accesses[key] = _verify_body(kernel, allowed, codes)
                if races:
                    _verify_no_race(kernel)
            read, written = accesses[key]
            filled.update(kernel.args[k] for k in written)
            for k in written:
                rule = "a buffer that the graph only reads is not written"
                _require(kernel.args[k] not in frozen, rule, kernel.params[k])
            for k in read:
                rule = "a temporary is zeroed or written before it is read"
                _require(kernel.args[k] in filled, rule, kernel.params[k])
    except _BreachError as breach:
        rule, found = breach.args
        raise broke(who, rule, f"{found!s:.300}{place}") from None


def _require(holds: object, rule: str, found: object) -> None:
    if not holds:
        raise _BreachError(rule, found)


def _inputs(graph: Graph) -> set[int]:
    """The places of the buffers that have no second version."""
    changed = {u.src[0] for u in toposort(graph.roots) if u.op is Op.AFTER}
    return {k for k, buffer in enumerate(graph.buffers) if buffer not in changed}


def _verify_buffers(plan: Plan, graph: Graph | None) -> None:
    _require(isinstance(plan.buffers, tuple), "`buffers` is a tuple", type(plan.buffers))
    for s in plan.buffers:
        sound = isinstance(s, Storage) and isinstance(s.dtype, DType) and s.dtype in dtypes.all
        sound = sound and isinstance(s.size, int) and s.size >= 0
        _require(sound, "each buffer is a Storage with a dtype and a size", s)
    slots = [s.slot for s in plan.buffers if s.slot is not None]
    ordered = [s.slot for s in plan.buffers[: len(slots)]] == sorted(set(slots))
    _require(ordered, "the caller's buffers come first, in slot order", plan.buffers)
    if graph is not None:
        rule = f"it has the graph's {len(graph.buffers)} buffers, used or not"
        _require(len(slots) == len(graph.buffers), rule, f"it has {len(slots)}")
        for s, b in zip(plan.buffers, graph.buffers, strict=False):
            same = (s.dtype, s.size, s.slot) == (b.dtype, b.size, b.arg)
            _require(same, "a buffer has the dtype, size and slot of the graph's", f"{s}, for {b}")


def _verify_signature(kernel: Kernel, plan: Plan) -> None:
    params, args = kernel.params, kernel.args
    named = isinstance(kernel.name, str) and kernel.name.isascii() and kernel.name.isidentifier()
    _require(named, "a kernel's name is an identifier", repr(kernel.name))
    for field in (params, kernel.body, args):
        _require(isinstance(field, tuple), "`params`, `body` and `args` are tuples", field)
    _require(len(args) == len(params), f"there is an arg for each of {len(params)} params", args)
    for k, (param, arg) in enumerate(zip(params, args, strict=True)):
        is_kth = isinstance(param, UOp) and param.op is Op.BUFFER and param.arg == k
        _require(is_kth, "param k is a BUFFER with slot k", param)
        exists = isinstance(arg, int) and 0 <= arg < len(plan.buffers)
        _require(exists, "an arg is a place in `plan.buffers`", args)
        storage = plan.buffers[arg]
        if storage.dtype is not param.dtype or storage.size < param.size:
            rule = "an arg has its param's dtype, and is at least as large"
            raise _BreachError(rule, f"{storage}, for {param}")
    _require(len(set(args)) == len(args), "the args differ from each other", args)
    for statement in kernel.body:
        is_statement = isinstance(statement, UOp) and statement.op in _STATEMENTS
        _require(is_statement, "a statement is a STORE, an END or a CHECK", statement)


def _verify_body(
    kernel: Kernel, allowed: frozenset[Op], codes: int | None
) -> tuple[set[int], set[int]]:
    """Check a body, and give the positions of the params that it reads, and that it writes."""
    nodes = toposort(kernel.body)
    ranges = [u for u in nodes if u.op is Op.RANGE]
    # If every loop runs in full, an offset that is a sum of ranges reaches both of its bounds.
    regular = all(r.src[0].op is Op.CONST and r.src[0].arg > 0 for r in ranges)
    read: set[UOp] = set()
    written: set[UOp] = set()
    for node in nodes:
        op = node.op
        _require(op in allowed, "a kernel holds only core, elementwise and the target's ops", node)
        if op is Op.BUFFER:
            _require(node in kernel.params, "each BUFFER is one of the kernel's params", node)
        elif op is Op.SHRINK:
            single = node.src[0].op in _MEMORY and not node.shape
            _require(single, "a SHRINK is one element of a BUFFER or an ALLOC", node)
            if regular:
                _verify_access(node)
        elif op is Op.LOAD or op is Op.STORE:
            _require(node.src[0].op is Op.SHRINK, "memory is reached through a SHRINK", node)
            (read if op is Op.LOAD else written).add(node.memory)
        elif op is Op.CHECK:
            known = isinstance(node.arg, int) and node.arg >= 0
            known = known and (codes is None or node.arg < codes)
            _require(known, "a CHECK has one of the graph's fault codes", node)
        elif op is Op.RANGE:
            _verify_range(node)
        elif op is not Op.ALLOC:
            _require(not node.shape, "every value is a scalar", node)
            if regular and op in (Op.DIV, Op.MOD):
                _require(node.src[1].bounds != (0, 0), "no op in a kernel faults", node)
            elif regular and op in (Op.SHL, Op.SHR):
                low, high = node.src[1].bounds
                _require(high >= 0 and low < node.dtype.itemsize * 8, "no op faults", node)
    for memory in read - written:
        _require(memory.op is Op.BUFFER, "an ALLOC is written before it is read", memory)
    _verify_scopes(kernel, nodes, regular)
    return {m.arg for m in read if m.op is Op.BUFFER}, {m.arg for m in written if m.op is Op.BUFFER}


def _verify_access(view: UOp) -> None:
    memory, offset = view.src
    (low, high), size = offset.bounds, memory.size
    if low >= 0 and high < size:
        return
    outside = high < 0 or low >= size
    form = Linear.of(offset)
    if all(term.op is Op.RANGE for term in form.terms):
        (low, high), (least, most) = form.bounds, offset.dtype.limits
        outside = outside or (least <= low and high <= most and (low < 0 or high >= size))
    _require(not outside, "no access is out of range", f"offsets {low}..{high} into {memory}")


def _verify_range(node: UOp) -> None:
    sound = isinstance(node.arg, Axis) and isinstance(node.arg.kind, AxisKind)
    _require(sound, "a RANGE's arg is an Axis", node)
    kind, count = node.arg.kind, node.src[0]
    if kind not in (AxisKind.LOOP, AxisKind.PARALLEL):
        _require(count.op is Op.CONST, f"the count of a {kind} loop is a constant", node)
    if kind is AxisKind.UNROLL:
        _require(count.arg <= MAX_UNROLL, f"an unroll loop counts to {MAX_UNROLL} at most", node)
    if kind is AxisKind.VECTOR:
        power = count.arg > 0 and count.arg & (count.arg - 1) == 0
        _require(power, "the count of a vector loop is a power of two", node)


def _verify_scopes(kernel: Kernel, nodes: list[UOp], regular: bool) -> None:
    opened = dict(open_ranges(nodes))
    looped: dict[UOp, frozenset[UOp]] = {}  # for each loop, its range and those of the loops in it
    for end in (node for node in nodes if node.op is Op.END):
        loop, inside = end.src[-1], NO_RANGES.union(*(looped.get(s, ()) for s in end.src[:-1]))
        for inner in inside:
            rule = "a vector loop holds only stores and checks"
            _require(loop.arg.kind is not AxisKind.VECTOR, rule, loop)
            rule = "a thread loop is a statement of the body itself"
            _require(inner.arg.kind is not AxisKind.THREAD, rule, inner)
            nested = inner.arg.kind is AxisKind.PARALLEL and loop.arg.kind in _THREADED
            _require(not nested, "no thread loop is inside another", inner)
        _require(loop not in inside, "no loop is inside another over the same range", loop)
        looped[end] = inside | {loop}
        if regular and loop.arg.kind in (AxisKind.THREAD, AxisKind.VECTOR):
            _verify_no_sum(end, opened)
    for statement in kernel.body:
        for stray in opened.get(statement, ()):
            raise _BreachError("a range is used only inside its loop", stray)


def _verify_no_race(kernel: Kernel) -> None:
    for end in kernel.body:
        if end.op is Op.END and end.src[-1].arg.kind in _THREADED and (race := find_race(end)):
            raise _BreachError(*race)


def _verify_no_sum(end: UOp, opened: dict[UOp, frozenset[UOp]]) -> None:
    """Catch the commonest race: a sum, over a parallel loop, into one element."""
    loop = end.src[-1]
    for store in toposort([end], inner_statements) if loop.src[0].arg > 1 else ():
        if store.op is not Op.STORE or loop in opened.get(store.src[0], ()):
            continue
        view, value = store.src
        if view.src[0].op is Op.BUFFER or loop.arg.kind is AxisKind.VECTOR:
            rule = f"no iteration of a {loop.arg.kind} loop reads what another writes"
            _require(view not in toposort([value]), rule, f"{view.src[0]}, over {loop}")
