"""Sugar, the language's math to the bit, and a swapped expander."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from uop_ir import InvalidGraphError, Op, StageError, UOp, dtypes, evaluate, options, toposort
from uop_ir.expander import SUGAR_NAMES, expand, expand_math, math_name
from uop_ir.ops import MATH_OPS

f = np.float32
X, N = UOp.param(0, dtypes.f32), UOp.param(1, dtypes.i32)


def poly(t, *coefficients):
    p = f(coefficients[0])
    for c in coefficients[1:]:
        p = p * t + f(c)
    return p


def exp2(x):
    x = min(max(x, f(-150)), f(128))
    n = math.floor(x + f(0.5))
    h = int(n / 2)
    high = (1.5252734e-05, 0.0001540353, 0.0013333558, 0.009618129)
    return (
        poly(x - f(n), *high, 0.05550411, 0.2402265, 0.6931472, 1) * f(2.0**h) * f(2.0 ** (n - h))
    )


def log2(x):
    a = -23 if x < f(1.1754944e-38) else 0
    m, e = np.frexp(x * f(2.0**-a))
    m, e = (m, e) if 2 * m > f(1.4142135) else (2 * m, e - 1)
    s = (m - 1) * (1 / (m + 1))
    return f(e + a) + s * poly(s * s, 0.3205989, 0.41219857, 0.57707804, 0.9617967, 2.88539)


def sqrt(x):
    y = exp2(log2(x) * f(0.5))
    return (y + x * (1 / y)) * f(0.5)


def sin(x):
    k, pi, half = np.floor(x * f(0.15915494) + f(0.5)), f(3.1415927), f(1.5707964)
    r = (x + k * f(-6.28125)) + k * f(-0.0019353072)
    r = np.clip(pi - r if r > half else -pi - r if r < -half else r, -half, half)
    high = (1.6059044e-10, -2.5052108e-08, 2.7557319e-06, -0.0001984127)
    return r * poly(r * r, *high, 0.008333334, -0.16666667, 1)


@pytest.mark.parametrize("reference", [exp2, log2, sqrt, sin])
def test_the_bits_are_those_of_the_language_page(reference):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 0x7F800000, 1000).astype(np.int32).view(f)
    x = np.concatenate([x, rng.uniform(0, 160, 1000).astype(f), np.arange(0.5, 152, dtype=f)])
    x = np.concatenate([x, -x]) if reference in (exp2, sin) else x
    [got] = evaluate([UOp.array(x).apply(Op(reference.__name__))])
    with np.errstate(over="ignore"):
        assert got.tobytes() == np.array([reference(v) for v in x]).tobytes()


@pytest.mark.parametrize(
    "name, dtype, operands, want",
    [
        ("neg", f, [[0.0, -2]], [-0.0, 2.0]),
        ("neg", np.int32, [[-(2**31), 2]], [-(2**31), -2]),
        ("sub", f, [[0.0, 5], [0.0, 3]], [0.0, 2.0]),
        ("fdiv", f, [[41], [41]], [float(f(41) * (1 / f(41)))]),
        ("relu", f, [[-0.0, -1, math.nan]], [0.0, 0.0, math.nan]),
        ("exp", f, [[3]], [float(exp2(f(3) * f(1.442695)))]),
        ("log", f, [[3]], [float(log2(f(3)) * f(0.6931472))]),
        ("floor", f, [[-0.0, -0.5, 8388607.5, -2]], [0.0, -1.0, 8388607.0, -2.0]),
        ("floor", f, [[2.0**40, -math.inf, math.nan]], [2.0**40, -math.inf, math.nan]),
        ("cmpeq", np.int32, [[1, 2, 3], [2, 2, 2]], [False, True, False]),
        ("cmpeq", bool, [[0, 0, 1], [0, 1, 1]], [True, False, True]),
        ("matmul", f, [[[1, 1e8, -1e8]], [[1, 1], [1, 0], [1, 0]]], [[0.0, 1.0]]),
    ],
)
def test_sugar(name, dtype, operands, want):
    [got] = evaluate([expand(name, [UOp.array(np.array(x, dtype)) for x in operands])])
    assert repr(got.tolist()) == repr(want)


@pytest.mark.parametrize(
    "name, operands, words",
    [
        ("neg", [X, X], "1 operand"),
        ("sub", [X, N], "one dtype"),
        ("sub", [X, X.reshape((1,))], "one shape"),
        ("floor", [N], "f32"),
        ("cmpeq", [X, X], "found f32"),
        ("relu", [UOp.alloc(0, dtypes.f32, 1)], "memory"),
        ("matmul", [X.expand((2, 1)), X.expand((3, 2))], r"\(2, 1\) and \(3, 2\)"),
    ],
)
def test_an_error_names_the_sugar(name, operands, words):
    with pytest.raises(InvalidGraphError, match=f"{name}: .*{words}"):
        expand(name, operands)


def test_math_and_sugar_names_differ():
    assert len({math_name(op) for op in MATH_OPS} | SUGAR_NAMES) == len(MATH_OPS) + 9


def only(**definitions):
    """An expander that knows a few ops, and leaves the rest to ours."""
    known = SimpleNamespace(**definitions)
    return lambda name, operands, context: getattr(known, name, lambda *_: None)(*operands)


def test_another_expander_may_define_math_by_other_math():
    with options(expander=only(sqrt=lambda x: x.apply(Op.EXP2))):
        assert not {u.op for u in toposort([expand_math(X.apply(Op.SQRT))])} & MATH_OPS
        assert evaluate([X.like(3.0).apply(Op.SQRT)])[0] == 8
        assert expand("neg", [X]) is -X


def test_a_broken_expander_is_named():
    broken = only(
        neg=lambda x: N, sin=lambda x: (x + 1.0).apply(Op.SIN), log2=lambda x: x.apply(Op.LOG2)
    )
    with options(expander=broken):
        with pytest.raises(StageError, match="`neg`, expected"):
            expand("neg", [X])
        for op in (Op.SIN, Op.LOG2):
            with pytest.raises(StageError, match="circle"):
                expand_math(X.apply(op))
