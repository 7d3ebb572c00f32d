"""Each op in the interpreter, against Python's own numbers and plain loops."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest

from uop_ir import Context, FaultError, Hazard, Op, UOp, Window, dtypes, evaluate

pytestmark = pytest.mark.filterwarnings("error")

nan, inf = math.nan, math.inf
INTS = [dtypes.u8, dtypes.i32, dtypes.i64]
FLOATS = [dtypes.f32, dtypes.f64]


def array(values, dtype=dtypes.f32):
    return UOp.array(np.array(values, dtype.numpy))


def value(node, numerics="exact"):
    [result] = evaluate([node], Context(numerics))
    assert (result.dtype, result.shape) == (node.dtype.numpy, node.shape)
    return result


def same(node, want):
    """Equal, with the signs of zeros, and any NaN for any NaN."""
    assert repr(value(node).tolist()) == repr(np.array(want, node.dtype.numpy).tolist())


def check_rows(op, dtype, rows, reference):
    """As one vector and as separate scalars, which take different paths."""
    vector = UOp(op, tuple(array(column, dtype) for column in zip(*rows, strict=True)))
    want = [vector.dtype.convert(reference(*row)) for row in rows]
    same(vector, want)
    scalars = [UOp(op, tuple(UOp.const(x, dtype) for x in row)) for row in rows]
    same(UOp(Op.STACK, tuple(scalars)), want)


def edges(dtype):
    if dtype.is_float:
        info = np.finfo(dtype.numpy)
        ends = [float(info.max), float(info.smallest_subnormal)]
        return [dtype.convert(x) for x in (0, -0.0, 1, -0.5, 2.5, 3.5, 0.1, inf, -inf, nan, *ends)]
    return [dtype.convert(x) for x in (0, 1, -1, 2, 7, -7, *dtype.limits)]


def truncated(a, b):
    return math.trunc(Fraction(a, b))


def divided(a, b):
    return a / b if b else a * math.copysign(inf, b)


def ordered(pick):
    return lambda a, b: (
        nan if a != a or b != b else pick(a, b, key=lambda x: (x, math.copysign(1, x)))
    )


def rounded(how):
    return lambda a: math.copysign(how(a), a) if math.isfinite(a) else a


ON_NUMBERS = {
    Op.ADD: lambda a, b: a + b,
    Op.MUL: lambda a, b: a * b,
    Op.MAX: ordered(max),
    Op.MIN: ordered(min),
    Op.CMPLT: lambda a, b: a < b,
    Op.CMPEQ: lambda a, b: a == b,
}
ON_INTS = {
    Op.DIV: truncated,
    Op.MOD: lambda a, b: a - truncated(a, b) * b,
    Op.XOR: int.__xor__,
    Op.AND: int.__and__,
    Op.OR: int.__or__,
}
ON_ONE_FLOAT = {
    Op.RECIP: lambda a: divided(1, a),
    Op.ABS: abs,
    Op.FLOOR: rounded(math.floor),
    Op.ROUND: rounded(round),
}


@pytest.mark.parametrize("dtype", INTS + FLOATS)
def test_binary_ops(dtype):
    pairs = list(itertools.product(edges(dtype), repeat=2))
    for op, reference in (ON_NUMBERS | ({Op.FDIV: divided} if dtype.is_float else ON_INTS)).items():
        rows = [(a, b) for a, b in pairs if b or op not in (Op.DIV, Op.MOD)]
        check_rows(op, dtype, rows, reference)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", ON_ONE_FLOAT)
def test_unary_ops(op, dtype):
    check_rows(op, dtype, [(x,) for x in edges(dtype)], ON_ONE_FLOAT[op])


@pytest.mark.parametrize("dtype", INTS)
def test_shifts(dtype):
    width = dtype.itemsize * 8
    rows = list(itertools.product(edges(dtype), (0, 1, width - 1)))
    check_rows(Op.SHL, dtype, rows, int.__lshift__)
    check_rows(Op.SHR, dtype, rows, int.__rshift__)
    for op, amount in itertools.product((Op.SHL, Op.SHR), (-1, width)):
        with pytest.raises(FaultError, match="shift"):
            value(UOp.const(1, dtype).apply(op, amount))


@pytest.mark.parametrize("old, new", list(itertools.permutations(dtypes.all, 2)))
def test_casts(old, new):
    values = [old.convert(x) for x in (0, 1, 2.75, 100, 127 if new is dtypes.i8 else 255)]
    if not (old.is_float and new.is_int):
        values += [old.convert(x) for x in ((-0.0, -3.5, inf, nan) if old.is_float else (-3, 300))]
    same(array(values, old).cast(new), [new.convert(x) for x in values])
    same(UOp.const(values[2], old).cast(new), new.convert(values[2]))


@pytest.mark.parametrize(
    "dtype, fitting, too_far",
    [
        (dtypes.u8, [-0.99, 255.9], [-1.0, 256.0]),
        (dtypes.i32, [-(2**31) - 0.5, 2**31 - 0.5], [-(2**31) - 1.0, 2.0**31]),
        (dtypes.i64, [-(2.0**63), 2.0**63 - 1024], [-(2.0**63) - 2048, 2.0**63]),
    ],
)
def test_cast_faults_just_outside_the_range(dtype, fitting, too_far):
    same(array(fitting, dtypes.f64).cast(dtype), [int(x) for x in fitting])
    for x in [*too_far, nan, inf, -inf]:
        with pytest.raises(FaultError, match="does not fit"):
            value(array([0, x], dtypes.f64).cast(dtype))


def test_bitcast_reads_one_nan():
    same(
        array([-1, 0x7F800001, 5], dtypes.i32).bitcast(dtypes.f32).bitcast(dtypes.i32),
        [0x7FC00000] * 2 + [5],
    )
    same(UOp.const(-1, dtypes.i64).bitcast(dtypes.f64).bitcast(dtypes.i64), 0x7FF8 << 48)
    same(array([[-0.0, 1.0]]).permute((1, 0)).bitcast(dtypes.i32), [[-(2**31)], [0x3F800000]])


def test_a_fault_in_the_unchosen_arm_counts():
    one = UOp.const(1, dtypes.i32)
    with pytest.raises(FaultError) as caught:
        value(UOp.const(True, dtypes.bool).where(one, one // 0))
    assert caught.value.kind == "division"


def test_guard():
    x, hazard = array([1, 2]), Hazard("index", "label out of range")
    same(UOp(Op.GUARD, (x, x.lt(3.0)), hazard), [1, 2])
    with pytest.raises(FaultError, match="label out of range") as caught:
        value(UOp(Op.GUARD, (x, x.lt(2.0)), hazard))
    assert caught.value.kind == "index"


@pytest.mark.parametrize("width", [1, 3, 100])
@pytest.mark.parametrize("op", [Op.ADD, Op.MUL])
def test_reduce_and_scan_fold_left_to_right(op, width):
    x = np.random.default_rng(0).uniform(0.5, 1.6, (width, 20, 15)).astype(np.float32)
    running = list(itertools.accumulate(x.transpose(1, 2, 0).reshape(300, width), ON_NUMBERS[op]))
    moved = UOp.array(x).permute((1, 2, 0))
    same(moved.reduce(op, 2), running[-1])
    same(UOp(Op.SCAN, (moved.reshape((300, width)),), op), running)


def test_signed_zeros_in_folds():
    x = array([[-0.0, -0.0, 0.0, nan, -1], [-0.0, 0.0, -0.0, 1, -0.0]])
    same(x.reduce(Op.ADD), [-0.0, 0.0, 0.0, nan, -1])
    same(x.reduce(Op.MAX), [-0.0, 0.0, 0.0, nan, -0.0])
    same(UOp(Op.SCAN, (array([-1, -0.0, 0.0, -0.0, nan, 1]),), Op.MAX), [-1, -0.0, 0, 0, nan, nan])


def test_integer_folds_wrap():
    same(array([200, 100], dtypes.u8).reduce(Op.ADD), 44)
    same(UOp(Op.SCAN, (array([2**30, 2, 2], dtypes.i32),), Op.MUL), [2**30, -(2**31), 0])


def test_an_empty_reduce_is_the_identity():
    for op, single, whole in [(Op.ADD, 0.0, 0), (Op.MUL, 1.0, 1), (Op.MAX, -inf, -(2**31))]:
        same(array(np.zeros((0, 2))).reduce(op), [single] * 2)
        same(array([], dtypes.i32).reduce(op), whole)
        assert value(array(np.zeros((2, 0))).reduce(op)).shape == (0,)
    assert not np.signbit(value(array([]).reduce(Op.ADD), "fast"))


def test_a_fast_sum_does_not_drift():
    total = UOp.const(0.1, dtypes.f32, (10**6,)).reduce(Op.ADD)
    assert value(total, "fast") == 100_000
    assert value(total) > 100_900


@pytest.mark.parametrize("dtype", [dtypes.i32, dtypes.f16, dtypes.bf16])
def test_movement(dtype):
    x = UOp(Op.IOTA, dtype=dtypes.i32, shape=(6,)).cast(dtype).reshape((2, 3))
    one = UOp.const(1, dtypes.i32)
    same(x.permute((1, 0)), [[0, 3], [1, 4], [2, 5]])
    same(x.shrink([one, 1], (1, 2)).pad([(0, 1), (1, 0)]), [[0, 4, 5], [0, 0, 0]])
    same(x.shrink([0, 2], (2, 1)).expand((2, 2)), [[2, 2], [5, 5]])
    same(UOp(Op.STACK, (UOp(Op.INDEX, (x, one, one)),) * 2), [4, 4])
    same(
        UOp(Op.CAT, (UOp(Op.FLIP, (x,), (0, 1)), x.shrink([0, 0], (0, 3))), 0),
        [[5, 4, 3], [2, 1, 0]],
    )
    same(UOp(Op.GATHER, (x, array([[1], [1]], dtypes.i64))), [[[3, 4, 5]]] * 2)
    same(UOp(Op.UPDATE, (x, array([[9]], dtype), one, one)), [[0, 1, 2], [3, 9, 5]])


def test_window_and_fold():
    x = np.arange(2 * 5 * 7, dtype=np.int32).reshape(2, 5, 7)
    window = Window((2, 3), (2, 1), (1, 2))
    want, folded = np.zeros((2, 2, 3, 2, 3), np.int32), np.zeros_like(x)
    for n, p, q, i, j in np.ndindex(want.shape):
        want[n, p, q, i, j] = x[n, p * 2 + i, q + j * 2]
        folded[n, p * 2 + i, q + j * 2] += want[n, p, q, i, j]
    windows = UOp(Op.WINDOW, (UOp.array(x),), window)
    same(windows, want)
    same(UOp(Op.FOLD, (windows,), window, shape=x.shape), folded)


def test_scatter_add_goes_in_order():
    indices, rows = array([[0, 1], [0, 0]], dtypes.i32), array([[1e8, 2], [-1e8, 3]])
    same(UOp(Op.SCATTER_ADD, (array([1, 1, -0.0]), indices, rows)), [3, 3, -0.0])


def test_argsort_is_stable_with_nan_last():
    same(UOp(Op.ARGSORT, (array([[nan, 0.0, inf, -0.0, -1]]),)), [[4, 1, 3, 2, 0]])


@pytest.mark.parametrize("bad", [-1, 3])
def test_indices_out_of_range(bad):
    x, i = array([1, 2, 3]), UOp.const(bad, dtypes.i32)
    for op, src in [
        (Op.INDEX, (x, i)),
        (Op.GATHER, (x, i)),
        (Op.SCATTER_ADD, (x, i, array(1))),
        (Op.UPDATE, (x, array([1]), i)),
    ]:
        with pytest.raises(FaultError, match=str(bad)) as caught:
            value(UOp(op, src))
        assert caught.value.kind == "index"


def test_a_result_never_shares_memory_with_a_leaf():
    data = np.ones(3, np.float32)
    assert not np.shares_memory(value(UOp.array(data)), data)
