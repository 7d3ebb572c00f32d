"""Intervals and linear forms, against brute force over every value of their variables."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from uop_ir import FaultError, Op, UOp, dtypes, evaluate
from uop_ir.interval import may_wrap
from uop_ir.linear import Linear

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=250)
COUNTS = (3, 4, 6)
GRID = np.array(list(itertools.product(*map(range, COUNTS)))).T


def variables(dtype):
    return [UOp.range(count, k).cast(dtype) for k, count in enumerate(COUNTS)]


def values_of(node, dtype):
    """The node at every point of the grid."""
    shape, wide = GRID[0].shape, {}
    for u, values in zip(variables(dtype), GRID, strict=True):
        wide[u] = UOp.array(values.astype(dtype.numpy))

    def widen(u):
        if u not in wide:
            wide[u] = u.expand(shape) if u.op is Op.CONST else u.with_src(tuple(map(widen, u.src)))
        return wide[u]

    return evaluate([widen(node)])[0]


DTYPES = st.sampled_from([dtypes.i32, dtypes.i64, dtypes.u8])
NUMBERS = st.integers(-13, 13) | st.sampled_from([24, 100, 255, 2**29, 2**31 - 1, -(2**31), 2**62])
OPS = [Op.ADD, Op.MUL, Op.MAX, Op.MIN, Op.DIV, Op.MOD, Op.SHL, Op.SHR, Op.AND, Op.OR, Op.XOR]


@SEEDED
@given(DTYPES, st.data())
def test_bounds_hold_every_value(dtype, data):
    pool = variables(dtype)
    for _ in range(data.draw(st.integers(1, 8))):
        a = data.draw(st.sampled_from(pool[::-1]))
        b = a.like(data.draw(st.sampled_from(pool) | NUMBERS))
        op = data.draw(st.sampled_from([*OPS, Op.CMPLT, Op.CMPEQ, Op.WHERE, Op.CAST]))
        if op is Op.CAST:
            node = a.cast(data.draw(DTYPES | st.just(dtypes.bool)))
        else:
            node = a.lt(b).where(b, a) if op is Op.WHERE else a.apply(op, b)
        try:
            values = values_of(node, dtype)
        except FaultError:
            continue
        assert node.bounds[0] <= int(values.min()) and int(values.max()) <= node.bounds[1]
        if op in (Op.ADD, Op.MUL) and not may_wrap(node):
            left, right = (values_of(u, dtype).astype(object) for u in (a, b))
            assert (values == (left + right if op is Op.ADD else left * right)).all()
        pool.append(node.cast(dtype))


@SEEDED
@given(DTYPES, st.data())
def test_a_form_has_the_value_of_the_plain_arithmetic(dtype, data):
    pool = [(u, Linear.of(u)) for u in variables(dtype)]
    for _ in range(data.draw(st.integers(1, 10))):
        (a, form), (b, other) = (data.draw(st.sampled_from(pool[::-1])) for _ in "ab")
        k, d = (
            dtype.convert(data.draw(NUMBERS)),
            data.draw(st.sampled_from([1, 2, 3, 4, 6, 12, 200])),
        )
        steps = [
            (a * d + b, form * d + other),
            (a // d, form // d),
            (a % d, form % d),
            (a + k, form + k),
            (a * k, form * k),
            (a - b, form - other),
            (a // d * d + a % d, form // d * d + form % d),
        ]
        node, form = data.draw(st.sampled_from(steps))
        expected = values_of(node, dtype)
        np.testing.assert_array_equal(values_of(form.node(), dtype), expected)
        np.testing.assert_array_equal(values_of(Linear.of(node).node(), dtype), expected)
        pool.append((node, form))


def test_the_divisions_of_a_reshape_cancel():
    i, k, j = variables(dtypes.i64)
    flat = Linear.of(i * 24 + j * 4 + k)
    assert (flat // 4).node() is i * 6 + j
    assert (flat % 4).node() is k
    assert (flat // 5 * 5 + flat % 5).node() is flat.node()
    assert (flat // 24).node() is i


def test_a_remainder_by_one_is_not_joined_with_itself_for_ever():
    term = UOp.param(0, dtypes.i64) // 4 % 1
    assert Linear.of(term).node() is term


def test_a_signed_remainder_divided_by_its_own_modulus_is_zero():
    form = Linear.of(UOp.param(0, dtypes.i64)) % 4
    assert ((form // 4).node().arg, form % 4) == (0, form)
