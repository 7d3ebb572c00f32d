"""Products of narrow data: integer dot products, and operands that are unpacked on the spot."""

from dataclasses import replace

import numpy as np
import pytest
from kernelize_helpers import (
    AVX2,
    broadcast,
    check,
    conv,
    data,
    matmul,
    plan_of,
    schedules_of,
    swap,
)

from uop_ir import DOT_OPS, Context, Op, UOp, dtypes, toposort

U8_I8, I8, I16 = Op.DOT_U8_I8, Op.DOT_I8, Op.DOT_I16


def listing(*ops, numerics="exact"):
    return Context(numerics, 1, replace(AVX2, ops=AVX2.ops | set(ops)))


def ints(name, *shape):
    """Half of them are at the ends of their range, where an instruction might saturate."""
    dtype, rng = getattr(dtypes, name), np.random.default_rng(shape)
    anywhere = rng.integers(*dtype.limits, shape, endpoint=True)
    array = np.where(rng.random(shape) < 0.5, rng.choice(dtype.limits, shape), anywhere)
    return UOp.array(array.astype(dtype.numpy)).cast(dtypes.i32)


def ops_in(plan):
    return {u.op for kernel in plan.kernels for u in toposort(kernel.body)}


def temporaries(plan):
    return [storage.size for storage in plan.buffers if storage.slot is None]


@pytest.mark.parametrize(
    "left, right, listed, used",
    [
        ("u8", "i8", (I16,), I16),
        ("u8", "i8", (I16, U8_I8), U8_I8),
        ("i8", "u8", (U8_I8,), U8_I8),
        ("i8", "i8", (I16, U8_I8), U8_I8),
        ("u8", "u8", (I8,), I8),
        ("i16", "i16", (I16, U8_I8), I16),
        ("u16", "i8", (I16,), I16),
        ("i16", "i8", (I8,), None),
        ("i32", "i8", (I16,), None),
        ("u8", "i8", (), None),
    ],
)
def test_a_product_takes_the_best_dot_that_is_exact(left, right, listed, used):
    plan = check(matmul(ints(left, 5, 11), ints(right, 11, 9)), context=listing(*listed))
    assert ops_in(plan) & DOT_OPS.keys() == {used} - {None}


@pytest.mark.parametrize(
    "left, most, used",
    [("u8", 64, Op.DOT_SATURATING), ("i8", 64, Op.DOT_SATURATING), ("u8", 65, I16)],
)
def test_a_dot_that_can_saturate_is_taken_only_where_it_will_not(left, most, used):
    small = ints("i8", 43, 9).maximum(-most).apply(Op.MIN, most)
    plan = check(matmul(ints(left, 5, 43), small), context=listing(I16, Op.DOT_SATURATING))
    assert ops_in(plan) & DOT_OPS.keys() == {used}


def test_zero_points_batches_and_convolutions():
    moved = ints("u8", 4, 8) - broadcast(ints("u8", 1), (4, 8))
    for y, used in [
        (matmul(moved, swap(ints("i8", 6, 8))), I16),
        (matmul(ints("i8", 2, 4, 6), ints("i8", 2, 6, 5)), U8_I8),
        (conv(ints("u8", 1, 3, 4, 4), ints("i8", 4, 3, 3, 3)), U8_I8),
    ]:
        assert ops_in(check(y, context=listing(I16, U8_I8))) & DOT_OPS.keys() == {used}


def test_words_are_built_inside_a_tiled_product():
    plan = plan_of(matmul(ints("u8", 128, 384), ints("i8", 384, 512)), context=listing(I16))
    (line,) = schedules_of(plan)
    assert "k0=192: Tiles" in line and not temporaries(plan)


def dequantized(rows, columns):
    blocks = (rows, columns // 32, 32)
    scales = data(*blocks[:2], 1).expand(blocks)
    return (ints("i8", *blocks).cast(dtypes.f32) * scales).reshape((rows, columns))


@pytest.mark.parametrize("rows", [1, 5, 200])
def test_a_dequantized_matrix_is_never_stored(rows):
    w = dequantized(512, 256)
    looked_up = UOp(Op.GATHER, (w, ints("u8", rows)))
    plan = plan_of(matmul(data(rows, 256), swap(w)), matmul(data(rows, 512), w), looked_up)
    assert all(size < w.size for size in temporaries(plan))
    check(matmul(data(min(rows, 9), 64), swap(dequantized(17, 64))))


def test_a_dear_function_of_narrow_data_is_still_stored():
    w = dequantized(512, 256).apply(Op.TANH).apply(Op.EXP)
    assert w.size in temporaries(plan_of(matmul(data(200, 256), swap(w))))


def test_a_vector_times_blocks_is_written_out_and_fetches_ahead():
    y = matmul(data(1, 256), swap(dequantized(161, 256)))
    plan = check(y, context=listing(Op.PREFETCH, numerics="fast"))
    assert "unroll=True, prefetch=True" in schedules_of(plan)[0] and Op.PREFETCH in ops_in(plan)


def test_packed_nibbles_take_no_more_scratch_than_their_floats():
    rows, blocks = 96, 4
    pairs = ints("i8", rows, blocks, 1, 16).expand((rows, blocks, 2, 16))
    which = UOp(Op.IOTA, dtype=dtypes.i32, shape=(2,)).reshape((1, 1, 2, 1))
    shifts = which.expand(pairs.shape) * 4
    w = pairs.apply(Op.SHR, shifts).cast(dtypes.f32).reshape((rows, blocks * 32))
    plan = plan_of(matmul(w, data(blocks * 32, 256)))
    assert "pack_rows=True" in schedules_of(plan)[0]
    scratch = {u for k in plan.kernels for u in toposort(k.body) if u.op is Op.ALLOC}
    assert max(u.size for u in scratch) < 3 * w.size
