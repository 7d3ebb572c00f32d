"""Gradient rules against finite differences, their edges, and the order that the language fixes."""

import math

import numpy as np
import pytest

from uop_ir import (
    Context,
    FaultError,
    Hazard,
    InvalidGraphError,
    Op,
    UOp,
    Window,
    dtypes,
    evaluate,
    substitute,
    toposort,
)
from uop_ir.autodiff import autodiff, check_gradient
from uop_ir.autodiff.rules import EXACT_RULES, RULES
from uop_ir.expander import expander
from uop_ir.ops import MATH_OPS

nan, inf = math.nan, math.inf
EXACT, FAST = Context("exact"), Context("fast")
WINDOW = Window((2, 2), (1, 1), (1, 2))
INDICES = UOp.array(np.array([2, 0, 2], np.int32))
AT_ONE = UOp.array(np.array(1, np.int32))  # an offset known only at run time
ZERO = UOp.const(0, dtypes.i32)

# Functions of two (3, 4) values in [0.5, 1.5].
CASES = {
    **{
        str(op): lambda a, b, op=op: (a * b).apply(op)
        for op in (*sorted(MATH_OPS - {Op.POW}), Op.RECIP, Op.STAGE)
    },
    **{
        str(op): lambda a, b, op=op: a.apply(op, b)
        for op in (Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.FDIV, Op.POW)
    },
    **{
        f"{name} {op}": lambda a, b, op=op, f=f: f(a * b, op)
        for op in (Op.ADD, Op.MUL, Op.MAX)
        for name, f in {
            "reduce": lambda x, op: x.reshape((3, 2, 2)).reduce(op, 2),
            "reduce all": lambda x, op: x.reduce(op, 2),
            "scan": lambda x, op: UOp(Op.SCAN, (x.reshape((6, 2)),), op),
        }.items()
    },
    "abs": lambda a, b: (a - b).apply(Op.ABS),
    "floor and round": lambda a, b: a.apply(Op.FLOOR) * b + b.apply(Op.ROUND),
    "where": lambda a, b: a.lt(b).where(a, a * b),
    "casts": lambda a, b: UOp(Op.CAST, (a,), dtype=a.dtype) * b.bitcast(b.dtype),
    "guard": lambda a, b: UOp(Op.GUARD, (a, b.lt(9.0)), Hazard("value", "never")),
    "permute": lambda a, b: a.reshape((3, 2, 2)).permute((2, 0, 1)),
    "pad and shrink": lambda a, b: a.pad([(1, 0), (2, 1)]).shrink([2, 1], (2, 4)),
    "computed shrink": lambda a, b: a.shrink([AT_ONE, 1], (2, 2)),
    "expand": lambda a, b: a.reshape((1, 3, 1, 4)).expand((2, 3, 5, 4)),
    "expand a scalar": lambda a, b: a.reduce(Op.ADD, 2).expand((3, 4)) * b,
    "stack and index": lambda a, b: UOp(Op.INDEX, (UOp(Op.STACK, (a, b, a)), ZERO, ZERO)),
    "computed index": lambda a, b: UOp(Op.INDEX, (UOp(Op.STACK, (a, b)), AT_ONE)),
    "flip and cat": lambda a, b: UOp(Op.CAT, (UOp(Op.FLIP, (a,), (1,)), b, a), 1),
    "window": lambda a, b: UOp(Op.WINDOW, (a,), WINDOW),
    "gather": lambda a, b: UOp(Op.GATHER, (a, INDICES)),
    "scatter_add": lambda a, b: UOp(Op.SCATTER_ADD, (a, INDICES, b)),
    "update": lambda a, b: UOp(Op.UPDATE, (a, b.shrink([0, 0], (2, 2)), AT_ONE, AT_ONE)),
    "fold": lambda a, b: UOp(Op.FOLD, (a.reshape((3, 1, 2, 2)),), WINDOW, shape=(4, 3)),
    "matmul": lambda a, b: expander("matmul", [a, b.permute((1, 0))]),
}


def total(x):
    return x.reduce(Op.ADD, len(x.shape)) if x.shape else x


def loss(x):
    """Neither linear nor symmetric, so that a misplaced or a second-order share shows."""
    weights = np.cos(np.arange(x.size)).reshape(x.shape).astype(x.dtype.numpy)
    return total(x * (x + 1.0) * UOp.array(weights))


def inputs(dtype):
    points = np.random.default_rng(0).uniform(0.5, 1.5, (2, 3, 4)).astype(np.float32)
    return [UOp.array(x.astype(dtype)) for x in points]


def differences(y, x, step=1e-6):
    nudges = np.eye(x.size).reshape(x.size, *x.shape) * step
    moved = [substitute([y], {x: UOp.array(x.arg.data + d)})[0] for d in (*nudges, *-nudges)]
    up, down = np.reshape(evaluate(moved, FAST), (2, *x.shape))
    return (up - down) / (2 * step)


def grad(f, *values, context=FAST, dtype=np.float32):
    xs = [UOp.array(np.array(x, dtype)) for x in values]
    return [g.tolist() for g in evaluate(autodiff(total(f(*xs)), xs, context), context)]


@pytest.mark.parametrize("name", CASES)
def test_first_and_second_derivatives(name):
    xs, narrow = inputs(np.float64), inputs(np.float32)
    y, narrow_y = loss(CASES[name](*xs)), loss(CASES[name](*narrow))
    for _ in range(2):
        want = np.array([differences(y, x) for x in xs])
        scale = np.abs(want).max()
        gradients = autodiff(y, xs, FAST)
        np.testing.assert_allclose(evaluate(gradients, FAST), want, atol=1e-7 * scale, rtol=0)
        narrow_gradients = autodiff(narrow_y, narrow, EXACT)
        np.testing.assert_allclose(evaluate(narrow_gradients), want, atol=1e-5 * scale, rtol=0)
        y, narrow_y = (loss(a) + loss(b) for a, b in (gradients, narrow_gradients))


def test_the_cases_cover_every_rule():
    used = {u.op for f in CASES.values() for u in toposort([f(*inputs(np.float32))])}
    assert used >= set(RULES) >= set(EXACT_RULES)


def test_one_walk_builds_what_separate_walks_do():
    a, b = inputs(np.float32)
    hidden = a * b
    y, xs = loss(hidden.maximum(a) * hidden), [hidden, a, b, a]
    assert autodiff(y, xs) == [autodiff(y, [x])[0] for x in xs]


def test_shares_are_summed_in_arrival_order():
    x, p, q, r = (UOp.param(k, dtypes.f32) for k in range(4))
    one = x.like(1.0)
    assert autodiff(x * p + x * q + x * r, [x]) == [one * r + one * q + one * p]


def test_exact_shares_are_spelled_as_in_the_language():
    a, g = UOp.param(0, dtypes.f32), UOp.const(1.0, dtypes.f32)
    for op, share in {
        Op.RECIP: lambda u: g * (u * u * -1.0),
        Op.EXP2: lambda u: g * (u * 0.6931472),
        Op.LOG2: lambda u: g * (a * 0.6931472).apply(Op.RECIP),
        Op.SQRT: lambda u: g * (u * 2.0).apply(Op.RECIP),
        Op.SIN: lambda u: g * (a + 1.5707964).apply(Op.SIN),
    }.items():
        assert autodiff(a.apply(op), [a], EXACT) == [share(a.apply(op))]


def test_an_expand_comes_back_as_one_permute_and_one_reduce():
    x, w = UOp.param(0, dtypes.f32, (1, 3, 1)), UOp.param(1, dtypes.f32, (2, 3, 4))
    [g] = autodiff(total(x.expand(w.shape) * w), [x])
    assert g is (w.like(1.0) * w).permute((0, 2, 1)).reduce(Op.ADD, 2).reshape(x.shape)


@pytest.mark.parametrize("context", [EXACT, FAST])
def test_edges(context):
    def check(f, *values, want):
        np.testing.assert_allclose(grad(f, *values, context=context), want, rtol=1e-6)

    check(lambda a, b: a.apply(Op.FDIV, b), 1e-25, 1e-25, want=[1e25, -1e25])
    check(lambda a: a.apply(Op.TANH) + a.apply(Op.SIGMOID), [-200, 200, inf], want=[[0] * 3])
    check(lambda a: a.apply(Op.ABS), [0.0, -0.0, -2], want=[[0, 0, -1]])
    check(lambda a: a.apply(Op.EXPM1), -30, want=[math.exp(-30)])
    check(lambda a: a.apply(Op.COS), 1e8, want=[-math.sin(1e8)])
    check(lambda a, b: a.apply(Op.POW, b), [0, 0, 0], [0, 1, 2], want=[[0, 1, 0], [0, 0, 0]])
    check(lambda a: a.apply(Op.POW, 2.0), -3, want=[-6])
    check(lambda a, b: a.maximum(b) + a.apply(Op.MIN, b), 1, 1, want=[1, 1])
    check(lambda a: a.reduce(Op.MAX), [3, 1, 3], want=[[0.5, 0, 0.5]])
    check(lambda a: a.reduce(Op.MUL), [[2, 0], [0, 0], [3, 5]], want=[[[0, 0], [6, 0], [0, 0]]])
    check(lambda a: UOp(Op.SCAN, (a,), Op.MUL), [2, 0, 3], want=[[1, 8, 0]])
    check(lambda a: a.reduce(Op.MUL) + a.reduce(Op.MAX), [], want=[[]])


def test_nan_goes_as_in_pytorch_when_fast_and_as_in_the_language_when_exact():
    assert grad(UOp.maximum, nan, 1) == [1, 1]
    assert grad(UOp.maximum, nan, 1, context=EXACT) == [0.5, 0.5]
    assert grad(lambda a: a.reduce(Op.MAX), [1, nan]) == [[0, 1]]
    assert grad(lambda a: a.reduce(Op.MAX), [1, nan], context=EXACT) == [[0.5, 0.5]]


def test_fast_sine_gradient_holds_for_large_angles():
    assert grad(lambda a: a.apply(Op.SIN), 1e8) == pytest.approx([math.cos(1e8)])


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16])
def test_shares_of_storage_types_are_summed_in_f32(dtype):
    def f(x):
        return total(x.expand((4096,)).cast(dtypes.f32)).cast(dtypes.f64) + x.cast(dtypes.f64) * 64

    assert grad(f, 1, dtype=dtype.numpy) == [4160]


def test_no_float_path_gives_zeros():
    assert grad(lambda a, b: a.apply(Op.DETACH) + a.cast(dtypes.i32).cast(a.dtype), 1, [2]) == [
        0,
        [0],
    ]


def test_an_update_out_of_range_faults_in_its_gradient_too():
    with pytest.raises(FaultError, match="offset"):
        grad(lambda patch: UOp(Op.UPDATE, (patch.like(0.0), patch, AT_ONE)), [1, 2])


def test_a_deep_chain_does_not_recurse():
    x = y = UOp.array(np.array(1, np.float32))
    for _ in range(5000):
        y += x
    assert evaluate(autodiff(y, [x]))[0] == 5001


X, M = UOp.param(0, dtypes.f32, (3,)), UOp.alloc(0, dtypes.f32, 3)
IN_LOOP = UOp.range(3, 0).cast(dtypes.f32)


@pytest.mark.parametrize(
    "y, x, words",
    [
        (X, X, "float scalar"),
        (total(X).cast(dtypes.i32), X, "float scalar"),
        (total(M.load()), M, "memory"),
        (total(X), ZERO, "i32"),
        (total(X) * 2.0, UOp.const(2.0, dtypes.f32), "literal"),
        (total(X) * IN_LOOP, X, "open range"),
        (total(X), IN_LOOP, "open range"),
        (UOp(Op.CALL, (total(X), X)), X, "`call`"),
        (total(M.after(M.store(X)).load()), X, "`load`"),
        (X.reduce(Op.MUL), X, "op=mul"),
        (total(X.shrink([AT_ONE], (1,))), X, "computed offset"),
        (UOp(Op.INDEX, (X, AT_ONE)), X, "computed offset"),
    ],
)
def test_what_the_language_forbids(y, x, words):
    with pytest.raises(InvalidGraphError, match=words):
        check_gradient(y, x)


def test_a_call_whose_body_uses_x_is_on_its_path_but_params_are_local():
    x, scalar = UOp.const(1.0, dtypes.f32) + 2.0, UOp.param(0, dtypes.f32)
    with pytest.raises(InvalidGraphError, match="`call`"):
        autodiff(UOp(Op.CALL, (scalar * x, x.like(5.0))), [x])
    assert autodiff(UOp(Op.CALL, (scalar * scalar, x)), [scalar]) == [x.like(0.0)]


def test_a_forbidden_op_that_no_share_reaches_is_fine():
    y = X.reduce(Op.MUL).apply(Op.DETACH) * total(M.load() * X)
    check_gradient(y, X)
    check_gradient(y, M.load())
