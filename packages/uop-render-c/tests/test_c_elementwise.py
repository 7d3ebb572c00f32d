"""Every op on every dtype, in scalars and vectors, against the interpreter and to the bit."""

import functools
import itertools
import shutil

import numpy as np
import pytest
from c_plans import Builder, context, same_bits

from uop_ir import DOT_OPS, ELEMENTWISE_OPS, MATH_OPS, InvalidGraphError, Op, UOp, dtypes

STRICT = "-std=gnu11 -Wall -Wextra -Werror"
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 0.7, 1e-40, -6e-8, 8388607.5, -3e38, 65520.0]
FLOATS += [np.inf, -np.inf, np.nan]


def edges(dtype):
    """Sixteen awkward values."""
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return np.array(FLOATS).astype(dtype.numpy)
    low, high = dtype.limits
    values = [0, 1, -1, 2, -2, 7, -7, 31, 100, 255, 256, 2**24 + 1, low, low + 1, high, high - 1]
    return np.array([dtype.convert(v) for v in values], dtype.numpy)


def cases():
    """(name, function, inputs) for each op and dtype, on all pairs of edge values."""
    for dtype in dtypes.all:
        a, b = np.repeat(edges(dtype), 16), np.tile(edges(dtype), 16)
        x = UOp.param(0, dtype)
        for op, count in itertools.product(sorted(ELEMENTWISE_OPS - MATH_OPS), (1, 2)):
            if op in (Op.CAST, Op.BITCAST) or not is_typed(op, (x,) * count):
                continue
            second = b
            if op in (Op.DIV, Op.MOD):
                second = np.where(b == 0, 3, b).astype(b.dtype)
            elif op in (Op.SHL, Op.SHR):
                second = b % (8 * dtype.itemsize)
            yield f"{op}_{dtype}", lambda *xs, op=op: UOp(op, xs), (a, second)[:count]
        yield f"where_{dtype}", lambda c, p, q: c.where(p, q), (np.arange(256) % 3 == 0, a, b)
        for target in dtypes.all:
            fits = a
            if dtype.is_float and target.is_int:
                ends = np.clip(target.limits, -250, 250)
                fits = np.linspace(*ends, 256).astype(a.dtype)
            yield f"cast_{dtype}_{target}", lambda p, to=target: p.cast(to), (fits,)
            if is_typed(Op.BITCAST, (x,), target):
                yield f"bitcast_{dtype}_{target}", lambda p, to=target: p.bitcast(to), (a,)
        if dtype in (dtypes.f32, dtypes.f64):
            for op, c in itertools.product((Op.MAX, Op.MIN), (0.0, -0.0, 1.0, np.nan)):
                yield f"{op}_{dtype}_{c}", lambda p, op=op, c=c: p.apply(op, c), (a,)
            yield f"subtract_{dtype}", lambda p, q: p - q * q, (a, b)
        if dtype.is_int:
            yield f"constants_{dtype}", lambda p: (p // 7 + p % 5) * p.dtype.limits[0] + 100, (a,)
            yield f"one_shifted_{dtype}", shifted_one, (a,)
    words = np.concatenate([edges(dtypes.i32)[4:], np.int32([-0x7F7F7F80, -0x7FFF8000] * 2)])
    for op in DOT_OPS:
        pair = np.repeat(words, 16), np.tile(words, 16)
        yield f"{op}", lambda p, q, op=op: q + UOp(op, (p, q)) + UOp(op, (q, q)) * 3, pair
    pair = np.repeat(edges(dtypes.f64), 16), np.tile(edges(dtypes.u8), 16)
    yield "masks", lambda p, q: (p.lt(1.0) ^ q.lt(9) ^ True).where(q.cast(dtypes.f32), 2.0), pair
    singles = np.tile(edges(dtypes.f32), 16)
    yield "one_wide_mask_four_times", masked_often, (pair[0], singles)
    yield "wide_choice", lambda p: p.lt(1.0).where(wide(10**6), 3) * 10**6, pair[:1]


def masked_often(x, y):
    def masked(value):
        return x.like(0.0).lt(x).where(x.like(0.0), value)

    return masked(masked(x * x) * masked(y.cast(dtypes.f64)) * masked(x))


def wide(value):
    return UOp.const(value, dtypes.i64)


def shifted_one(p):
    return p.like(1).apply(Op.SHL, p.apply(Op.AND, 8 * p.dtype.itemsize - 1))


def is_typed(op, src, dtype=None):
    try:
        return UOp(op, src, dtype=dtype)
    except InvalidGraphError:
        return None


@functools.cache
def table(lanes):
    builder = Builder()
    for name, function, inputs in cases():
        builder.map(name, function, *inputs, lanes=lanes)
    return builder


@functools.cache
def answers():
    return table(16).expected(context())[1]


def use(monkeypatch, compiler, flags=""):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", f"{compiler} {STRICT} {flags}")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("compiler", "lanes"),
    [("gcc", 1), ("gcc", 8), slow("gcc", 2), slow("gcc", 4), slow("gcc", 16)]
    + [slow("clang", lanes) for lanes in (1, 4, 8)],
)
def test_every_op_has_the_interpreters_bits(monkeypatch, compiler, lanes):
    use(monkeypatch, compiler)
    table(lanes).compare(table(lanes).run(context())[1], answers())


@pytest.mark.parametrize(("compiler", "lanes"), [("gcc", 8), slow("gcc", 1), slow("clang", 4)])
def test_exact_math_has_the_interpreters_bits(monkeypatch, compiler, lanes):
    use(monkeypatch, compiler)
    builder, rng = Builder(), np.random.default_rng(0)
    for op, dtype in itertools.product(sorted(MATH_OPS), (dtypes.f32, dtypes.f64)):
        x = np.concatenate([edges(dtype), rng.standard_normal(16) * 9]).astype(dtype.numpy)
        inputs = (x, x[::-1]) if op is Op.POW else (x,)
        builder.map(f"{op}_{dtype}", lambda *xs, op=op: UOp(op, xs), *inputs, lanes=lanes)
    builder.check(context())


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16], ids=str)
def test_halves_convert_like_numpy(dtype):
    every = np.arange(65536, dtype=np.uint16).view(dtype.numpy)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        ties = ((exact[:-1].astype(np.float64) + exact[1:]) / 2).astype(np.float32)
        singles = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        singles = np.append(singles, np.float32([65520, 65519.996, 3.4e38]))
        rounded = singles.astype(dtype.numpy)
    builder = Builder()
    for lanes in (1, 4, 8):
        builder.map("unpack", lambda x: x.cast(dtypes.f32), every, lanes=lanes)
        builder.map("pack", lambda x: x.cast(dtype), singles, lanes=lanes)
    arrays = builder.run(context())[1]
    assert all(same_bits(found, exact).all() for found in arrays[1::4])
    assert all(same_bits(found, rounded).all() for found in arrays[3::4])


def test_division_never_traps():
    builder, least = Builder(), -(2**31)
    a, b = np.int32([least, 5, least, 7]), np.int32([-1, 0, 0, -1])
    for lanes, op in itertools.product((1, 4), (Op.DIV, Op.MOD)):
        builder.map(op, lambda p, q, op=op: p.apply(op, q), a, b, lanes=lanes)
    results = [found.tolist() for found in builder.run(context())[1][2::3]]
    assert results == [[least, 0, 0, -7], [0, 0, 0, 0]] * 2
