"""The simplifier finds the expected form, leaves the traps alone, and keeps every bit."""

import math
import random

import numpy as np
import pytest

from uop_ir import (
    Context,
    FaultError,
    InvalidGraphError,
    Op,
    UOp,
    dtypes,
    evaluate,
    record_rewrites,
    simplify,
    substitute,
    toposort,
)
from uop_ir.ops import CORE_ALU_OPS, EXTRA_ALU_OPS
from uop_ir.simplifier import size

i32, f32, boolean = dtypes.i32, dtypes.f32, dtypes.bool
x, y, f, g = UOp.param(0, i32), UOp.param(1, i32), UOp.param(2, f32), UOp.param(3, f32)
p, q, m = UOp.param(4, boolean), UOp.param(5, boolean), UOp.param(6, f32, (2, 3))
small, other = x.maximum(0) % 8, y.maximum(0) % 4


def c(value, shape=()):
    return UOp.const(value, {bool: boolean, int: i32, float: f32}[type(value)], shape)


def stack(*rows):
    return UOp(Op.STACK, rows)


def index(a, *at):
    return UOp(Op.INDEX, (a, *(c(i) if isinstance(i, int) else i for i in at)))


def call(body, *arguments):
    return UOp(Op.CALL, (body, *arguments))


row = m.shrink((0, 0), (1, 3))
BECOMES = [
    (c(3) * 4 + x, x + 12),
    (c(2**31 - 1) + 1, c(-(2**31))),
    (c(-(2**31)) // -1, c(-(2**31))),
    (c(-7) % 2, c(-1)),
    (c(0.1) + 0.2, c(float(np.float32(0.1) + np.float32(0.2)))),
    (c(-0.0).maximum(0.0), c(0.0)),
    (c(-0.0).apply(Op.RECIP), c(-math.inf)),
    (c(math.nan).bitcast(i32), c(0x7FC00000)),
    (c(-2.9).cast(i32), c(-2)),
    (c(3.0).apply(Op.EXP2), c(8.0)),
    (UOp.const(2**62 + 2**38 + 1, dtypes.i64).cast(f32), c(float(2**62 + 2**39))),
    ((x + 1) + 2, x + 3),
    (f.maximum(0.0).apply(Op.CMPEQ, 0.0).where(c(0.0), f), f.maximum(0.0)),
    ((x + 1) + (y + 2) - x, y + 3),
    (x * 2 + y + x * 3 - y, x * 5),
    (x * 3 + y * 3, (x + y) * 3),
    ((x * 2) * (y * 3), x * y * 6),
    ((x + 1) * 2 + -2, x * 2),
    (x - x, c(0)),
    ((x + y) ^ (y + x), c(0)),
    ((x ^ 5) ^ y ^ x ^ 5, y),
    (x.apply(Op.SHL, 2).apply(Op.SHL, 3), x * 32),
    (x // 2 // 3, x // 6),
    (x % 12 % 4, x % 4),
    (x * 8 % 4, c(0)),
    (x // y * y + x % y, x),
    (small % 8, small),
    (small // 8, c(0)),
    ((small * 4 + other) // 4, small),
    ((small * 4 + other) % 4, other),
    ((small + 3).lt(5), small.lt(2)),
    (small.lt(small + other + 1), c(True)),
    (x.maximum(3).maximum(5), x.maximum(5)),
    (x.maximum(y).maximum(x), x.maximum(y)),
    (x.maximum(-(2**31)), x),
    (x.lt(y).where(y, x), x.maximum(y)),
    (f.lt(f), c(False)),
    (f.maximum(-math.inf), f),
    (-(-f), f),  # noqa: B002
    (f + -0.0, f),
    (f * math.nan, c(math.nan)),
    (f.bitcast(i32).bitcast(f32), f),
    (p.cast(i32).cast(boolean), p),
    (small.cast(f32).cast(i32), small),
    (p ^ True ^ True, p),
    (p.where(c(True), False), p),
    ((p ^ True).where(x, y), p.where(y, x)),
    (p.where(p.where(x, y), c(1)), p.where(x, 1)),
    (p.where(c(1), 2) + 3, p.where(c(4), 5)),
    (c(0).lt(p.cast(i32)), p),
    (index(stack(x, y), 1), y),
    (index(stack(x, x), y), x),
    (stack(index(m, 0), index(m, 1)), m),
    (call(call(x + 100, y), y, x), x + 100),
    (m * 1.0 + -0.0, m),
    (c(2.0, (3, 2)).permute((1, 0)).reshape((6,)) * 2.0, c(4.0, (6,))),
    (m.reshape((6,)).reshape((3, 2)).reshape((2, 3)), m),
    (m.permute((1, 0)).permute((1, 0)), m),
    (m.pad(((1, 0), (0, 2))).shrink((1, 0), (2, 3)), m),
    (m.shrink((0, 1), (2, 2)).shrink((1, 1), (1, 1)), m.shrink((1, 2), (1, 1))),
    (row.reduce(Op.ADD), row.reshape((3,))),
    (row.expand((4, 3)).apply(Op.SQRT) * 2.0, (row.apply(Op.SQRT) * 2.0).expand((4, 3))),
]
column = m.shrink((0, 0), (2, 1))
STAYS = [
    f + 0.0,
    f * 0.0,
    f - f,
    f + 1e8 + -1e8,
    f * 3.0 * 5.0,
    f.apply(Op.RECIP).apply(Op.RECIP),
    f.lt(g).where(g, f),
    f.apply(Op.CMPEQ, f),
    p.where(c(0.0), -0.0),
    x.bitcast(f32).bitcast(i32),
    x.cast(f32).cast(i32),
    x * 2 // 2,
    x * 3 % 3,
    (x.maximum(0) + 1).lt(0),
    x.lt(x + 1),
    small.lt(7),
    (x % 8 + 8) // 8,
    c(1) // 0,
    c(1) % 0,
    c(0).apply(Op.SHL, 32),
    c(3e9).cast(i32),
    c(math.nan).cast(i32),
    index(stack(x, y), 2),
    index(stack(x, y), -1),
    c(-0.0, (2,)).pad(((1, 1),)),
    c(0.1, (10,)).reduce(Op.ADD),
    UOp(Op.STAGE, (c(1),)),
    UOp(Op.DETACH, (f,)),
    (row.expand((2, 3)) * column.expand((2, 3))).permute((1, 0)).reduce(Op.ADD),
    m.permute((1, 0)) * 2.0,
]


@pytest.mark.parametrize(("before", "after"), BECOMES, ids=range(len(BECOMES)))
def test_becomes(before, after):
    assert simplify([before]) == [after]


@pytest.mark.parametrize("node", STAYS, ids=range(len(STAYS)))
def test_stays(node):
    assert simplify([node]) == [node]


def test_fast_math_is_left_to_the_renderer():
    node = c(0.3).apply(Op.SIN)
    assert simplify([node], Context("fast")) == [node]


def test_a_call_stays_when_inlining_would_be_larger():
    p = UOp.param(0, dtypes.f32)
    body = p * p + 1.0
    for _ in range(300):
        body = call(body, call(body, p))
    [simpler] = simplify([body])
    assert simpler.op is Op.CALL
    assert size([simpler]) <= size([body])


def test_a_param_that_a_call_gives_no_argument_is_left_free():
    assert simplify([call(f * f, f + 1.0)]) == [f * f]


def test_a_doubling_chain_of_calls_collapses():
    body = x + 1
    for _ in range(30):
        body = call(body, call(body, x))
    assert simplify([body]) == [x + 2**30]


def test_a_deep_graph_needs_no_recursion():
    total = x
    for _ in range(5000):
        total = total + 1
    assert simplify([total]) == [x + 5000]


def test_fired_rules_are_reported():
    with record_rewrites() as firings:
        simplify([(f * 1.0) + -0.0])
    assert [(r.rule, r.after) for r in firings] == [("drop_identity", f), ("add_zero", f)]
    assert firings[0].reason.startswith("x * 1 is x")


NUMBERS = {
    boolean: [False, True],
    dtypes.u8: [0, 1, 2, 3, 4, 7, 128, 255],
    i32: [0, 1, -1, 2, -2, 3, 4, -4, 6, 7, 8, 12, 31, 2**30, 2**31 - 1, -(2**31)],
    dtypes.i64: [0, 1, -1, 2, 4, 2**31, 2**24 + 1, 2**63 - 1, -(2**63)],
    f32: [0.0, -0.0, 1.0, -1.0, 2.0, 0.5, 0.1, 3.0, 1e-45, 3e38, math.inf, -math.inf, math.nan],
    dtypes.f64: [0.0, -0.0, 1.0, -1.0, 0.1, 1e300, math.nan],
    dtypes.f16: [0.0, 1.0, 65504.0],
}
RING = [Op.ADD, Op.ADD, Op.MUL, Op.DIV, Op.MOD, Op.MAX, Op.XOR, Op.CMPLT]


def random_expression(rng):
    kinds = rng.choice([[i32], [i32], [i32, boolean], [f32, boolean], [dtypes.u8], list(NUMBERS)])
    ops = RING if rng.random() < 0.5 else sorted(CORE_ALU_OPS | EXTRA_ALU_OPS)
    pool = [UOp.param(k, d) for k, d in enumerate(kinds * 2)]
    pool += [u % 5 for u in pool if u.dtype is i32] + [small] * (kinds[0] is i32)
    for _ in range(rng.randrange(3, 25)):
        op, a = rng.choice(ops), rng.choice(pool[-3:] if rng.random() < 0.7 else pool)
        alike = [u for u in pool if u.dtype is a.dtype]
        b = rng.choice(alike) if rng.random() < 0.45 else a.like(rng.choice(NUMBERS[a.dtype]))
        a, b = (b, a) if rng.random() < 0.15 else (a, b)
        conditions = [u for u in pool if u.dtype is boolean] or [c(True)]
        src = {Op.WHERE: (rng.choice(conditions), a, b)}.get(op, (a, b))
        unary = op in (Op.CAST, Op.BITCAST, Op.RECIP, Op.ABS, Op.FLOOR, Op.ROUND)
        try:
            pool.append(UOp(op, src[:1] if unary else src, dtype=rng.choice(list(NUMBERS))))
        except InvalidGraphError:
            continue
    return pool[-1]


def random_movement(rng):
    node = rng.choice([m, m, c(rng.choice([0.0, -0.0, 2.0]), (2, 3)), f.expand((2, 3))])
    for _ in range(rng.randrange(2, 8)):
        shape, axes = node.shape, list(range(len(node.shape)))
        starts = [rng.randrange(n) for n in shape]
        window = tuple(rng.randint(1, n - s) for n, s in zip(shape, starts, strict=True))
        moves = [
            node.reshape(rng.choice([(node.size,), (1, *shape), shape[::-1]])),
            node.permute(rng.sample(axes, len(axes))),
            node.pad([(rng.randrange(2), rng.randrange(2)) for _ in shape]),
            node.shrink(starts, window),
            node.expand(tuple(2 if n == 1 else n for n in shape)),
            UOp(Op.FLIP, (node,), tuple(k for k in axes if rng.random() < 0.5)),
            node * node + rng.choice([0.0, 1.0]),
            stack(node, -node),
        ]
        if shape:
            moves += [index(node, starts[0]), node.reduce(rng.choice([Op.ADD, Op.MAX, Op.MUL]))]
        node = rng.choice(moves)
    return node


def check_equivalent(before, rng, samples):
    (after,) = simplify([before])
    assert before.shape or size([after]) <= size([before]) or m in toposort([before])
    params = [u for u in toposort([before]) if u.op is Op.PARAM]
    for _ in range(samples):
        draws = {
            u: np.array(rng.choices(NUMBERS[u.dtype], k=u.size), u.dtype.numpy) for u in params
        }
        values = {u: UOp.array(v.reshape(u.shape)) for u, v in draws.items()}
        try:
            (expected,) = evaluate(substitute([before], values))
        except FaultError:
            continue
        (found,) = evaluate(substitute([after], values))
        if before.dtype.is_float:
            found, expected = (np.where(np.isnan(v), np.nan, v) for v in (found, expected))
        assert found.tobytes() == expected.tobytes(), (toposort([before]), after, draws)


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_random_scalar_expressions_keep_their_bits(seed):
    rng = random.Random(seed)
    for _ in range(6000 if seed else 800):
        check_equivalent(random_expression(rng), rng, 6)


def test_random_movement_keeps_its_bits():
    rng = random.Random(0)
    for _ in range(600):
        check_equivalent(random_movement(rng), rng, 1)
