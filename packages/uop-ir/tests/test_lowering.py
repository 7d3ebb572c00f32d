"""Whatever is lowered for a stage with few ops still means what the interpreter says."""

import numpy as np
import pytest

from uop_ir import (
    AxisKind,
    Context,
    Graph,
    Op,
    Plan,
    Storage,
    Target,
    UOp,
    Window,
    dtypes,
    evaluate,
    interpret,
    toposort,
    verify_plan,
)
from uop_ir.driver.pipeline import prepare
from uop_ir.lower import kernel_writer, structural
from uop_ir.lower.elementwise import LOWERABLE_OPS, lower_elementwise
from uop_ir.ops import CORE_GRAPH_OPS, MATH_OPS

rng = np.random.default_rng(0)
WIDE = Context(target=Target(vector_bytes=16, threads=True))


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(found, expected)
    if found.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


def pairs(dtype):
    """Every pair of edge values, and many of random bits."""
    if dtype is dtypes.bool:
        return np.array([0, 0, 1, 1], bool), np.array([0, 1, 0, 1], bool)
    if dtype.is_int:
        low, high = dtype.limits
        edges = [dtype.convert(v) for v in (0, 1, -1, 2, 5, -6, low, low + 1, high, high // 2 + 1)]
    else:
        info = np.finfo(dtype.numpy)
        sizes = [0, 0.3, 0.5, 1, 1.5, 2.5, 3, 6, 10, info.max, info.tiny, np.inf, np.nan]
        sizes += [2.0**info.nmant + k for k in (-1, -0.5, 0, 1)]
        sizes += [float(info.smallest_subnormal) * k for k in (1, 3, 9, 15, 25)]
        edges = [sign * float(v) for v in sizes for sign in (1, -1)]
    grid = np.meshgrid(*[np.array(edges, dtype.numpy)] * 2)
    return [
        np.concatenate([g.ravel(), np.frombuffer(rng.bytes(20_000 * dtype.itemsize), dtype.numpy)])
        for g in grid
    ]


def lowered_value(node):
    (core,) = lower_elementwise([node], LOWERABLE_OPS, Context())
    assert {u.op for u in toposort([core])} <= CORE_GRAPH_OPS | {Op.ARRAY}
    return evaluate([core])[0]


FLOATS, INTS = (dtypes.f32, dtypes.f64), (dtypes.u8, dtypes.i32, dtypes.i64)
BINARY = [
    *((Op.FDIV, d) for d in FLOATS),
    *((Op.MIN, d) for d in FLOATS + INTS),
    *((Op.CMPEQ, d) for d in (*FLOATS, *INTS, dtypes.bool)),
    *((op, d) for op in (Op.AND, Op.OR) for d in (*INTS, dtypes.bool)),
    *((Op.SHR, d) for d in INTS),
]


@pytest.mark.parametrize(("op", "dtype"), BINARY)
def test_binary_extension(op, dtype):
    a, b = pairs(dtype)
    b = b % (dtype.itemsize * 8) if op is Op.SHR else b
    node = UOp.array(a).apply(op, UOp.array(b))
    assert_same_bits(lowered_value(node), evaluate([node])[0])


@pytest.mark.parametrize("dtype", FLOATS)
def test_division_rounds_subnormal_ties_to_even(dtype):
    k, d = np.meshgrid(np.arange(1, 400, 2), np.arange(1, 200))
    a = (k * d).astype(dtype.numpy) * np.finfo(dtype.numpy).smallest_subnormal
    b = (d * 2).astype(dtype.numpy)
    assert_same_bits(lowered_value(UOp.array(a).apply(Op.FDIV, UOp.array(b))), a / b)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", [Op.ABS, Op.FLOOR, Op.ROUND, *sorted(MATH_OPS)])
def test_unary_extension_and_math(op, dtype):
    a, b = (np.append(v[:2500], rng.normal(0, 4, 500).astype(v.dtype)) for v in pairs(dtype))
    node = UOp(op, (UOp.array(a), UOp.array(b))[: 1 + (op is Op.POW)])
    assert_same_bits(lowered_value(node), evaluate([node])[0])


def test_integer_minimum_keeps_a_clamp_provable():
    clamp = UOp.param(0, dtypes.i32).maximum(0).apply(Op.MIN, 7)
    assert lower_elementwise([clamp], LOWERABLE_OPS, Context())[0].bounds == (0, 7)


def data(*shape, dtype=np.float32):
    return UOp.array((rng.normal(size=shape) * 10).astype(dtype))


def ints(values, dtype=np.int32):
    return UOp.array(np.array(values, dtype))


def windows(x, *window):
    return UOp(Op.WINDOW, (x,), Window(*window))


def fold(shape, *window):
    taps = data(*windows(data(*shape), *window).shape)
    return UOp(Op.FOLD, (taps,), Window(*window), shape=shape)


def scatter(x, indices):
    rows = data(*indices.shape, *x.shape[1:], dtype=x.dtype.numpy)
    return UOp(Op.SCATTER_ADD, (x, indices, rows))


X = data(3, 4)
ODD_FLOATS = np.array([np.nan, 1, -0.0, 0, np.inf, np.nan, -np.inf, 0, -0.0, 1, 2], np.float32)
STRUCTURAL = {
    "iota": UOp(Op.IOTA, dtype=dtypes.i32, shape=(11,)),
    "iota of bytes": UOp(Op.IOTA, dtype=dtypes.u8, shape=(300,)),
    "flip": UOp(Op.FLIP, (data(2, 3, 9),), (0, 2)),
    "cat": UOp(Op.CAT, (data(2, 3, 2), data(2, 1, 2), UOp.const(-0.0, dtypes.f32, (2, 2, 2))), 1),
    "cat with itself": UOp(Op.CAT, (X, X, X.reshape((12,)).reshape((3, 4))), 0),
    "cat of halves": UOp(Op.CAT, (data(2, 9, dtype=np.float16), data(2, 1, dtype=np.float16)), 1),
    "window": windows(data(2, 6, 7), (2, 3), (2, 1), (1, 2)),
    "window of a vector": windows(data(9), (5,), (1,), (1,)),
    "fold": fold((2, 6, 7), (3, 3), (1, 2), (1, 2)),
    "fold with gaps": fold((9,), (2,), (3,), (1,)),
    "gather": UOp(Op.GATHER, (data(5, 2, 5), ints([[4, 0], [4, 2]]))),
    "gather one": UOp(Op.GATHER, (data(5), ints(3, np.int64))),
    "scatter": scatter(data(4, 8), ints([3, 0, 3, 3, 1])),
    "scatter into zeros": scatter(UOp.const(0, dtypes.f32, (4, 6)), ints([[3, 0], [3, 3]])),
    "scatter into -0.0": scatter(UOp.const(-0.0, dtypes.f32, (4,)), ints([1, 1])),
    "scatter integers": scatter(data(3, dtype=np.int64), ints([2, 2])),
    "update": UOp(Op.UPDATE, (data(4, 8), data(2, 5), ints(1), UOp.const(3, dtypes.i64))),
    "update a scalar": UOp(Op.UPDATE, (data(), data())),
    **{f"scan {op}": UOp(Op.SCAN, (data(5, 8),), op) for op in (Op.ADD, Op.MUL, Op.MAX)},
    "scan of one": UOp(Op.SCAN, (data(1, 3),), Op.ADD),
    "scan in the middle": UOp(Op.SCAN, (data(2, 4, 5).permute((1, 2, 0)),), Op.ADD),
    "scan at the end": UOp(Op.SCAN, (data(3, 6, dtype=np.int32).permute((1, 0)),), Op.MUL),
    **{f"sort {n}": UOp(Op.ARGSORT, (data(2, n, dtype=np.int32),)) for n in (1, 2, 7, 16, 33)},
    "sort odd floats": UOp(Op.ARGSORT, (UOp.array(ODD_FLOATS),)),
}
EMPTY = data(0, 3)
WITH_EMPTY = {
    **{f"reduce {op}": EMPTY.reduce(op) for op in (Op.ADD, Op.MUL, Op.MAX)},
    "integer max": data(0, dtype=np.int32).reduce(Op.MAX),
    "empty result": EMPTY.apply(Op.EXP) + EMPTY,
    "pad": EMPTY.pad(((1, 1), (0, 0))),
    "cat": UOp(Op.CAT, (EMPTY, data(2, 3), EMPTY), 0),
    "gather nothing": UOp(Op.GATHER, (EMPTY, ints([]))).reduce(Op.ADD),
    "scatter nothing": scatter(X, ints([])),
    "update nothing": UOp(Op.UPDATE, (X, EMPTY, ints(3), ints(0))),
    "shrunk to nothing": X.shrink((1, 0), (0, 4)).reduce(Op.MUL),
}


def check_in_core_ops(node, context):
    leaves = [u for u in toposort([node]) if u.op is Op.ARRAY]
    graph = prepare(Graph.of(leaves, [node]), context, frozenset())
    nodes = toposort(graph.roots)
    assert {u.op for u in nodes} <= CORE_GRAPH_OPS
    assert all(u.size for u in nodes)
    buffers = [u.arg.data.ravel().copy() for u in leaves] + [np.ones(node.size, node.dtype.numpy)]
    interpret(graph, buffers)
    assert_same_bits(buffers[-1].reshape(node.shape), evaluate([node])[0])
    kernels = [u.arg for u in nodes if u.op is Op.KERNEL]
    for k in kernels:
        storage = tuple(Storage(p.dtype, p.size, p.arg) for p in k.params)
        alone = type(k)(k.name, k.params, k.body, tuple(range(len(storage))))
        verify_plan(Plan(storage, (alone,)))
    return {u.arg.kind for k in kernels for u in toposort(k.body) if u.op is Op.RANGE}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_op_as_plain_loops(name):
    assert check_in_core_ops(STRUCTURAL[name], Context()) <= {AxisKind.LOOP}


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_op_with_threads_and_vectors(name, monkeypatch):
    monkeypatch.setattr(kernel_writer, "MIN_THREADED_WORK", 1)
    monkeypatch.setattr(structural, "MIN_PIECE", 4)
    kinds = check_in_core_ops(STRUCTURAL[name], WIDE)
    if name in ("scatter", "scan add", "sort 16"):
        assert kinds >= {AxisKind.THREAD, AxisKind.VECTOR}


@pytest.mark.parametrize("name", WITH_EMPTY)
def test_empty_values_are_removed(name):
    check_in_core_ops(WITH_EMPTY[name], Context())


def test_ops_that_the_kernelizer_takes_are_left():
    x = UOp.param(0, dtypes.f32, (4,))
    graph = Graph.of([x], [UOp(Op.FLIP, (x.apply(Op.ABS).apply(Op.FLOOR),), (0,))])
    ops = {u.op for u in toposort(prepare(graph, Context(), frozenset({Op.FLIP, Op.ABS})).roots)}
    assert ops - CORE_GRAPH_OPS == {Op.FLIP, Op.ABS}
