"""After the fault pass, a program fails by a check exactly when the interpreter finds a fault."""

import math

import numpy as np
import pytest

from uop_ir import (
    Context,
    FaultError,
    Graph,
    Hazard,
    InvalidGraphError,
    Kernel,
    Op,
    UOp,
    dtypes,
    interpret,
    toposort,
)
from uop_ir.driver.pipeline import prepare
from uop_ir.hazards import may_fault
from uop_ir.ops import ELEMENTWISE_OPS, STRUCTURAL_OPS

i32, f32 = dtypes.i32, dtypes.f32
n, x = UOp.param(0, i32), UOp.param(0, f32)
table = UOp(Op.IOTA, dtype=i32, shape=(4,))
EVERY_OP = ELEMENTWISE_OPS | STRUCTURAL_OPS


def outcome(graph, value):
    buffers = [np.zeros(b.size, b.dtype.numpy) for b in graph.buffers]
    buffers[0][:] = value
    try:
        interpret(graph, buffers)
    except FaultError as fault:
        return fault.kind
    return buffers[-1].tolist()


def without_checks(graph):
    return graph.with_roots([root for root in graph.roots if root.op is not Op.CHECK])


def call(body, *arguments):
    return UOp(Op.CALL, (body, *arguments))


seven = n.like(7)
pair = UOp(Op.STACK, (seven, n))
nothing = UOp(Op.IOTA, dtype=i32, shape=(0,))
# For each program: inputs on which it works, inputs on which it faults, and the kind of fault.
PROGRAMS = {
    "div": (seven // n, [1, -1, -(2**31)], [0], "division"),
    "mod": (seven % n, [2, -3], [0], "division"),
    "shl": (seven.apply(Op.SHL, n), [0, 31], [-1, 32], "value"),
    "shr": (seven.apply(Op.SHR, n), [0, 31], [-1, 32], "value"),
    "index": (UOp(Op.INDEX, (table, n)), [0, 3], [-1, 4], "index"),
    "index into nothing": (UOp(Op.INDEX, (nothing, n)), [], [0], "index"),
    "gather": (UOp(Op.GATHER, (table, n.expand((2,)))), [0, 3], [-1, 4], "index"),
    "gather from nothing": (UOp(Op.GATHER, (nothing, n.expand((2,)))), [], [0], "index"),
    "scatter": (UOp(Op.SCATTER_ADD, (table, n, seven)), [0, 3], [-1, 4], "index"),
    "update": (UOp(Op.UPDATE, (table, pair, n)), [0, 2], [-1, 3], "index"),
    "shrink": (table.shrink([n], (3,)), [0, 1], [-1, 2, 2**31 - 1], "index"),
    "view": (UOp.alloc(0, i32, 4).shrink([n], (2,)).load(), [0, 2], [-1, 3], "index"),
    "guard": (UOp(Op.GUARD, (n, n.lt(2)), Hazard("index", "too big")), [1], [2], "index"),
    "unbound param": (n + UOp.param(5, i32) * 0, [], [1], "value"),
    "unchosen arm": (n.lt(n).where(seven // n, n), [1], [0], "division"),
    "times zero": (seven // n * 0, [1], [0], "division"),
    "shrunk away": ((pair // pair).shrink([0], (1,)), [1], [0], "division"),
    "expanded to nothing": ((seven // n).expand((0,)).reduce(Op.ADD), [1], [0], "division"),
    "divided nothing": ((nothing // n.expand((0,))).reduce(Op.ADD), [0], [], None),
    "spare argument": (call(seven, seven // n), [1], [0], "division"),
    "spare inner argument": (call(call(seven, seven // n), n + 1), [0], [-1], "division"),
    "first fault wins": (UOp(Op.INDEX, (table, n + 4)) + seven // n, [-1], [0], "index"),
    "cast": (x.cast(i32), [-(2.0**31), 2147483520, -0.9], [2.0**31, -3e9, math.nan], "value"),
    "cast to u8": (x.cast(dtypes.u8), [-0.99, 255.9], [-1, 256, math.inf], "value"),
    "cast to i64": (x.cast(dtypes.i64), [-(2.0**63)], [2.0**63, -math.inf], "value"),
    "cast of f16": (x.cast(dtypes.f16).cast(i32), [65504], [1e9], "value"),
    "cast of f64": ((x.cast(dtypes.f64) - 0.5).cast(i32), [-(2.0**31), 2.0**31], [3e9], "value"),
}


@pytest.mark.parametrize("ops", [frozenset(), EVERY_OP], ids=["core", "all"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_fault_becomes_a_check_and_nothing_else_faults(name, ops):
    node, good, bad, kind = PROGRAMS[name]
    graph = Graph.of([x if name.startswith("cast") else n], [node])
    safe = prepare(graph, Context(), ops)
    for value in good:
        assert isinstance(outcome(graph, value), list)
        assert outcome(safe, value) == outcome(graph, value)
    for value in bad:
        assert outcome(safe, value) == outcome(graph, value) == kind
        assert isinstance(outcome(without_checks(safe), value), list)


def test_what_is_provably_safe_gets_no_check():
    small = n.maximum(0) % 4
    node = UOp(Op.INDEX, (table, small)) // (small + 1) + n.apply(Op.SHL, small)
    assert prepare(Graph.of([n], [node]), Context(), EVERY_OP).hazards == ()


def test_without_checks_nothing_is_added_and_asserts_go():
    graph = Graph.of([n], [seven // n])
    graph = graph.with_roots([UOp(Op.ASSERT, (seven, seven + 1)), *graph.roots])
    trusted = prepare(graph, Context(), EVERY_OP, checks=False)
    assert {u.op for u in toposort(trusted.roots)}.isdisjoint({Op.CHECK, Op.ASSERT, Op.WHERE})
    assert outcome(trusted, 2) == [3]


@pytest.mark.parametrize(
    ("a", "b", "passes"),
    [(0.0, -0.0, True), (math.nan, math.nan, True), (math.nan, 1, False), (1, math.nan, False)],
)
def test_assert_compares_as_the_language_says(a, b, passes):
    buffer = UOp.buffer(0, f32, 2)
    root = UOp(Op.ASSERT, (buffer.at(0).load(), buffer.at(1).load()))
    found = outcome(prepare(Graph((buffer,), (root,)), Context(), frozenset()), [a, b])
    assert (found != "assert") == passes


def test_the_earlier_of_an_assert_and_a_fault_is_reported():
    buffer = UOp.buffer(0, i32, 1)
    zero = buffer.at(0).load()
    fails, faults = UOp(Op.ASSERT, (zero, seven)), UOp(Op.ASSERT, (seven // zero, seven))
    for roots, kind in (((fails, faults), "assert"), ((faults, fails), "division")):
        assert outcome(prepare(Graph((buffer,), roots), Context(), frozenset()), 0) == kind


def test_a_graph_keeps_the_codes_of_its_own_checks():
    graph = Graph.of([n], [seven // n])
    own = Hazard("index", "mine")
    check = UOp(Op.CHECK, (graph.buffers[0].load().cast(dtypes.bool),), 0)
    safe = prepare(Graph(graph.buffers, (*graph.roots, check), (own,)), Context(), frozenset())
    assert safe.hazards[0] == own
    assert outcome(safe, 0) == "index"


def test_checks_go_inside_a_kernel_before_their_statement():
    """Each iteration divides by what the last one left, in a loop whose count can fault too."""
    memory = UOp.buffer(0, i32, 2)
    count, cell = memory.at(0).load(), memory.at(1)
    loop = UOp.range(seven // count, 0)
    body = loop.end(cell.store(cell.load() - 1), cell.store(cell.load() + seven // cell.load() * 0))
    kernel = UOp(Op.KERNEL, (memory,), Kernel("k", (memory,), (body,)))
    safe = prepare(Graph((memory,), (memory.after(kernel),)), Context(), frozenset())
    assert outcome(safe, [2, 4]) == [2, 1]
    assert outcome(safe, [2, 3]) == outcome(safe, [0, 9]) == "division"
    assert outcome(safe, [8, 0]) == [8, 0]


def test_a_malformed_graph_is_refused():
    buffer = UOp.buffer(0, i32, 1)
    written = buffer.after(buffer.store(1))
    for graph, words in [
        (Graph((buffer,), (buffer.load(),)), "a root is a version"),
        (Graph((), (written,)), "not among the graph's buffers"),
        (Graph((buffer, buffer), (written,)), "slot order"),
        (Graph((), (UOp(Op.CHECK, (UOp.const(False, dtypes.bool),), 0),)), "none of the graph's"),
    ]:
        with pytest.raises(InvalidGraphError, match=words):
            prepare(graph, Context(), frozenset())


def test_may_fault_follows_the_intervals_of_the_operands():
    anything, table = UOp.param(0, dtypes.i32), UOp.param(1, dtypes.f32, (4,))
    below_four, below_five = anything.maximum(0) % 4, anything.maximum(0) % 5
    safe_and_risky = [
        (anything // (below_four + 1), anything // below_four),
        (anything.apply(Op.SHL, below_four + 28), anything.apply(Op.SHL, below_five + 28)),
        (UOp(Op.INDEX, (table, below_four)), UOp(Op.INDEX, (table, below_five))),
        (table.shrink([below_four], (1,)), table.shrink([below_four], (2,))),
        (table.cast(dtypes.f64), table.cast(dtypes.i32)),
    ]
    for safe, risky in safe_and_risky:
        assert (may_fault(safe), may_fault(risky)) == (False, True)
