"""The exact math definitions against wider arithmetic. Run as a script, it prints their errors."""

import itertools
import math

import numpy as np
import pytest

from uop_ir import Context, Graph, Op, UOp, compile, dtypes, evaluate, toposort
from uop_ir.expander import expand_math
from uop_ir.ops import CORE_GRAPH_OPS, MATH_OPS

REFERENCE = {
    Op.EXP2: np.exp2,
    Op.LOG2: np.log2,
    Op.SQRT: np.sqrt,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.EXP: np.exp,
    Op.LOG: np.log,
    Op.EXPM1: np.expm1,
    Op.LOG1P: np.log1p,
    Op.TANH: np.tanh,
    Op.SIGMOID: lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
    Op.ERF: lambda x: erf(x),
    Op.POW: np.power,
}
# The most ulps allowed. An f32 op that is not listed rounds an f64 result, so it is within 0.5001.
F32_ULPS = {Op.EXP2: 1.5, Op.LOG2: 3.5, Op.SQRT: 1.5}
F64_ULPS = dict.fromkeys(MATH_OPS, 1.5) | {
    **dict.fromkeys((Op.SQRT, Op.LOG, Op.LOG2), 0.51),
    **dict.fromkeys((Op.EXPM1, Op.ERF, Op.POW), 2.0),
    **dict.fromkeys((Op.TANH, Op.SIGMOID), 3.0),
}
WIDER = {np.float32: np.float64, np.float64: np.longdouble}
has_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="NumPy has nothing wider than float64 here"
)


def erf(x):
    """In x's own precision, by a series whose terms are all positive."""
    x = np.clip(x, -6.5, 6.5)
    total = np.ones_like(x)
    for n in range(140, 0, -1):
        total = 1 + total * (2 * x * x) / (2 * n + 1)
    return x * np.exp(-x * x) * total / np.sqrt(np.arctan(x.dtype.type(1)))


def sweep(dtype, count, seed=0):
    """Random bit patterns, subnormals, and values where reductions switch or results cancel."""
    rng, info = np.random.default_rng(seed), np.finfo(dtype)
    patterns = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    subnormals = rng.uniform(-1, 1, count) * 2.0 ** rng.integers(-info.nmant, 1, count) * info.tiny
    near_one = 1 + rng.uniform(-1, 1, count) * 2.0 ** -rng.integers(0, info.nmant, count)
    quarter_turns = rng.integers(0, 10**6, count) * (np.pi / 2)
    ranges = [rng.uniform(-r, r, count) for r in (1, 7, 40, info.maxexp * 1.2)]
    parts = [patterns, subnormals, near_one, -near_one, quarter_turns, *ranges]
    return np.concatenate([part.astype(dtype) for part in parts])


def operands(op, dtype, count):
    x = sweep(dtype, count)
    if op is not Op.POW:
        return [x]
    # Exponents that spread the results over the whole range, and whole ones for negative bases.
    with np.errstate(all="ignore"):
        logs = np.random.default_rng(1).uniform(-1.2, 1.1, x.size) * np.finfo(dtype).maxexp
        b = (logs / np.log2(np.abs(x))).astype(dtype)
        return [x, np.where(x < 0, np.rint(b), b)]


def run(op, *arrays, numerics="exact"):
    return evaluate([UOp(op, tuple(map(UOp.array, arrays)))], Context(numerics))[0]


def ulps(op, arrays, got):
    """The largest error, in units of the last place of the true result."""
    dtype, info = got.dtype.type, np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        want = REFERENCE[op](*[x.astype(WIDER[dtype]) for x in arrays])
        finite = np.isfinite(want.astype(dtype))
        np.testing.assert_array_equal(got[~finite], want[~finite].astype(dtype))
    got, want = got[finite], want[finite]
    exponent = np.frexp(np.maximum(np.abs(want), info.tiny))[1]
    return float(
        np.max(np.abs(got - want) / np.ldexp(np.ones_like(want), exponent - 1 - info.nmant))
    )


def measure(op, dtype, count):
    arrays = operands(op, dtype, count)
    return ulps(op, arrays, run(op, *arrays))


def sine_error(limit, count):
    x = np.random.default_rng(0).uniform(-limit, limit, count).astype(np.float32)
    return float(np.max(np.abs(run(Op.SIN, x) - np.sin(x.astype(np.float64)))))


@pytest.mark.parametrize("op", sorted(MATH_OPS - {Op.SIN}))
def test_f32_error(op):
    assert measure(op, np.float32, 3000) <= F32_ULPS.get(op, 0.5001)


@has_long_double
@pytest.mark.parametrize("op", sorted(MATH_OPS))
def test_f64_error(op):
    assert measure(op, np.float64, 3000) <= F64_ULPS[op]


@pytest.mark.parametrize("limit, bound", [(math.pi, 2e-7), (100, 2.5e-7), (10_000, 3.5e-7)])
def test_f32_sine_error(limit, bound):
    assert sine_error(limit, 100_000) <= bound


def test_f32_sine_keeps_tiny_angles_and_stays_bounded():
    x = sweep(np.float32, 3000)
    y, tiny = run(Op.SIN, x), np.abs(x) < 1e-4
    np.testing.assert_array_equal(y[tiny], x[tiny])
    np.testing.assert_array_equal(np.isnan(y), ~np.isfinite(x))
    assert np.nanmax(np.abs(y)) <= 1 + 2**-23


def test_angles_closest_to_a_quarter_turn():
    """The worst cases of argument reduction in each format."""
    x = np.array([6381956970095103 * 2.0**797])
    np.testing.assert_allclose(run(Op.COS, x), [-4.687165924254628e-19], rtol=3e-16)
    x = np.array([16367173 * 2.0**72], np.float32)
    assert run(Op.COS, x)[0] == np.float32(math.cos(float(x[0])))


@pytest.mark.parametrize("numerics", ["exact", "fast"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("op", sorted(MATH_OPS))
def test_special_values(op, dtype, numerics):
    values = [0.0, -0.0, math.inf, -math.inf, math.nan]
    if op is Op.POW:
        values += [1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e30, -1e30, np.finfo(dtype).max]
    rows = itertools.product(values, repeat=2 if op is Op.POW else 1)
    arrays = list(np.array(list(rows), dtype).T.copy())
    with np.errstate(all="ignore"):
        want = REFERENCE[op](*[x.astype(WIDER[dtype]) for x in arrays]).astype(dtype)
    got = run(op, *arrays, numerics=numerics)
    np.testing.assert_array_equal(np.signbit(got)[want == want], np.signbit(want)[want == want])
    np.testing.assert_allclose(got, want, rtol=2 * np.finfo(dtype).eps)
    whole = np.isin(want, [0, 1, -1])
    np.testing.assert_array_equal(got[whole], want[whole])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_powers_of_two_are_exact(dtype):
    info = np.finfo(dtype)
    n = np.arange(info.minexp - info.nmant, info.maxexp)
    powers = np.ldexp(dtype(1), n)
    np.testing.assert_array_equal(run(Op.EXP2, n.astype(dtype)), powers)
    np.testing.assert_array_equal(run(Op.LOG2, powers), n)
    np.testing.assert_array_equal(run(Op.SQRT, powers[n % 2 == 0]), np.sqrt(powers[n % 2 == 0]))


@pytest.mark.parametrize("dtype", [dtypes.f32, dtypes.f64])
@pytest.mark.parametrize("op", sorted(MATH_OPS))
def test_definition_holds_no_math_op(op, dtype):
    params = tuple(UOp.param(k, dtype) for k in range(2 if op is Op.POW else 1))
    used = {node.op for node in toposort([expand_math(UOp(op, params))])}
    assert not used & MATH_OPS
    if dtype is dtypes.f32 and op in (Op.EXP2, Op.LOG2, Op.SQRT, Op.SIN):
        assert used <= CORE_GRAPH_OPS | {Op.PARAM}


def compiled_fast_error(op, dtype, count):
    """For the table in the docs; it needs the kernelizer, the C renderer and a compiler."""
    arrays = operands(op, dtype, count)
    inputs, got = tuple(map(UOp.array, arrays)), np.empty_like(arrays[0])
    compile(Graph.of(inputs, [UOp(op, inputs)]), default_numerics="fast").run([*arrays, got])
    return ulps(op, arrays, got)


if __name__ == "__main__":
    print("op       exact f32  exact f64   fast f32   fast f64")
    for op in REFERENCE:
        errors = [f(op, d, 100_000) for f in (measure, compiled_fast_error) for d in WIDER]
        print(f"{op:7}", *[f"{error:10.3g}" for error in errors])
    for limit in (math.pi, 100, 10_000, 1e6):
        print(f"exact f32 sin up to {limit:g}: absolute error {sine_error(limit, 900_000):.1e}")
