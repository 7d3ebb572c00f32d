"""Nodes, their types, walks, graphs and the rewriter."""

import gc
import math
import pickle
import weakref

import pytest

from uop_ir import (
    Graph,
    InvalidGraphError,
    Op,
    StageError,
    UOp,
    Window,
    dtypes,
    inline_calls,
    run_order,
    substitute,
    toposort,
    transform,
    version_of,
)
from uop_ir.rewrite import Rules, const, pattern, var

f32, i32 = dtypes.f32, dtypes.i32
x, y, n = UOp.param(0, f32), UOp.param(1, f32), UOp.param(2, i32)
m, rows = UOp.param(3, f32, (2, 3)), UOp.param(4, i32, (5,))
memory = UOp.buffer(0, f32, 4)


def test_equal_nodes_are_one_node():
    assert (x + y) * 2 is (x + y) * 2.0
    assert x + y is not y + x
    assert pickle.loads(pickle.dumps(m * 2)) is m * 2


def test_constants_compare_by_type_and_bits():
    assert x.like(0.0) is not x.like(-0.0)
    assert x.like(math.nan) is x.like(-math.nan)
    assert x.like(0.1) is x.like(0.10000000149011612)
    assert len({x.like(1), n.like(1), UOp.const(1, dtypes.bool)}) == 3
    assert (n.like(2**31).arg, x.like(1e39).arg) == (-(2**31), math.inf)


def test_a_node_dies_with_its_last_user():
    chain = x
    for k in range(50_000):
        chain = chain + k % 3
    watcher = weakref.ref(chain.src[0])
    del chain
    gc.collect()
    assert watcher() is None


@pytest.mark.parametrize(
    ("node", "dtype", "shape"),
    [
        (m.lt(m), dtypes.bool, (2, 3)),
        (m.permute((1, 0)).reduce(Op.ADD), f32, (2,)),
        (m.pad(((1, 0), (0, 2))), f32, (3, 5)),
        (UOp(Op.STACK, (m, m)), f32, (2, 2, 3)),
        (UOp(Op.INDEX, (m, n)), f32, (3,)),
        (UOp(Op.CAT, (m, m), 1), f32, (2, 6)),
        (UOp(Op.GATHER, (m, rows)), f32, (5, 3)),
        (UOp(Op.WINDOW, (rows,), Window((2,), (2,), (2,))), i32, (2, 2)),
        (UOp(Op.ARGSORT, (m,)), dtypes.i64, (2, 3)),
        (memory.shrink([1], (2,)).load(), f32, (2,)),
        (memory.at(0).store(x), dtypes.void, ()),
    ],
)
def test_types(node, dtype, shape):
    assert (node.dtype, node.shape) == (dtype, shape)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: x + n, "one dtype, found f32 and i32"),
        (lambda: x + m, "one shape"),
        (lambda: UOp(Op.ADD, (x,)), "2 operands"),
        (lambda: n.apply(Op.RECIP), "f32 or f64, found i32"),
        (lambda: x.cast(dtypes.f16) + 1, "found f16"),
        (lambda: n.where(x, y), "a bool condition"),
        (lambda: x.bitcast(dtypes.i64), "found i64"),
        (lambda: m.reshape((4,)), "6 elements"),
        (lambda: m.reshape((-2, -3)), "sizes of 0 or more"),
        (lambda: m.permute((1, 1)), "each of the 2 axes once"),
        (lambda: m.pad(((0, 0), (-1, 0))), "0 or more"),
        (lambda: m.expand((4, 3)), "only its axes of size 1"),
        (lambda: m.shrink((0, 0), (2, 4)), "a window inside"),
        (lambda: m.reduce(Op.ADD, 3), "pop from 1 to 2"),
        (lambda: UOp(Op.INDEX, (m, x)), "an i32 or i64 scalar"),
        (lambda: memory + memory, "a value, found f32 memory"),
        (lambda: x.load(), "expected memory"),
        (lambda: memory.store(x), "one shape"),
        (lambda: memory.at(0).after(memory.store(0)), "a buffer, alloc or after"),
        (lambda: UOp.range(3, 0).end(x), "a store or an end"),
    ],
)
def test_an_ill_typed_node_cannot_be_built(build, words):
    with pytest.raises(InvalidGraphError, match=words):
        build()


def test_toposort_is_depth_first_and_left_to_right():
    total = y * x + x
    assert toposort([total, y]) == [y, x, y * x, total]


def test_walks_do_not_recurse_and_share_work():
    chain = x
    for _ in range(5000):
        chain = chain + chain
    assert len(toposort(substitute([chain], {x: y}))) == 5001


def test_substitution_is_simultaneous_and_transform_goes_up():
    assert substitute([x * y + x], {x: y, y: x}) == [y * x + y]
    assert transform([(x + y) + y], lambda u: u.src[0] if u.op is Op.ADD else None) == [x]


def test_binding_reaches_a_nested_call_s_arguments_and_never_its_body():
    inner = UOp(Op.CALL, (x + 100, y))
    assert substitute([inner], {x: y, y: x}) == [UOp(Op.CALL, (x + 100, x))]
    assert inline_calls([UOp(Op.CALL, (inner, y, x))]) == [x + 100]


def test_graph_of_has_a_buffer_for_each_input_and_then_each_output():
    graph = Graph.of([m, n], [m * 2])
    assert [(b.arg, b.dtype, b.size) for b in graph.buffers] == [
        (0, f32, 6),
        (1, i32, 1),
        (2, f32, 6),
    ]
    assert graph.roots[0].src[0] is graph.buffers[2]
    assert Op.PARAM not in {u.op for u in toposort(graph.roots)}


def test_a_load_runs_before_the_store_into_its_version():
    other, write = UOp.buffer(1, f32, 4), memory.store(1.0)
    roots = (memory.after(write), other.after(other.store(memory.load())))
    order = run_order(Graph((memory, other), roots))
    assert order.index(memory.load()) < order.index(write)
    assert version_of(roots[0].shrink([1], (2,)).at(0)) is roots[0]


def test_a_load_that_needs_a_later_version_has_no_order():
    later = memory.after(memory.store(1.0))
    stale = memory.at(later.at(0).load().cast(i32).maximum(0) % 4).load()
    with pytest.raises(InvalidGraphError, match="no order"):
        run_order(Graph((memory,), (later.after(later.at(0).store(stale)),)))


def test_a_rule_binds_names_in_either_order_and_runs_to_a_fixed_point():
    rule = Rules()

    @rule(var("a") * const("c") + var("a"))
    def collect(a, c):
        return a * (c + 1)

    assert rule.rewrite([m + (m.like(2) * m + m), x * 2 + y]) == [m * 4, x * 2 + y]


def test_rules_that_never_finish_or_change_a_type_are_reported():
    swap, grow, retype = Rules(), Rules(), Rules()
    swap(pattern(Op.ADD))(lambda node: node.with_src(node.src[::-1]))
    grow(pattern(Op.ADD))(lambda node: node * 2)
    retype(pattern(Op.ADD))(lambda node: n)
    for rules, words in ((swap, "never finish"), (grow, "never finish"), (retype, "turned")):
        with pytest.raises(StageError, match=words):
            rules.rewrite([x + y])
