"""Every schedule, on awkward sizes, run by the plan interpreter against the graph interpreter."""

import numpy as np
import pytest
from kernelize_helpers import (
    AVX2,
    AVX512,
    NEON,
    SCALAR,
    attention,
    broadcast,
    check,
    conv,
    data,
    fold,
    layer_norm,
    matmul,
    softmax,
    swap,
)

from uop_ir import Context, Op, UOp, dtypes, gradients

CONTEXTS = {
    "textbook": Context("exact", 0, AVX2),
    "portable": Context("exact", 1, SCALAR, portable=True),
    "exact": Context("exact", 1, AVX2),
    "fast": Context("fast", 1, AVX2),
    "neon": Context("fast", 1, NEON),
    "avx512": Context("exact", 1, AVX512),
}


def with_gradients(f, *xs):
    y = f(*xs)
    loss = (y * y).reduce(Op.ADD, len(y.shape))
    return [y, *gradients(loss, xs, Context("fast"))]


def pool(x):
    n, c, h, w = x.shape
    return fold(x.reshape((n, c, h // 2, 2, w // 2, 2)), Op.MAX, 3, 5)


def heads(x):
    return x.reshape((2, 9, 3, 4)).permute((0, 2, 1, 3))


def offset(value):
    return UOp.array(np.array(value, np.int32))


PROGRAMS = {
    "chain": lambda: [(data(37) * 2 + 1).maximum(0)],
    "transpose": lambda: [swap(data(19, 13)), (swap(data(9, 17)).apply(Op.EXP2) + 1) * data(17, 9)],
    "uneven_reshape": lambda: [swap(swap(data(6, 10)).reshape((4, 15))) + 1],
    "pad": lambda: [data(3, 5, 11).pad([(0, 0), (2, 1), (1, 9)]) + 1],
    "flip": lambda: [UOp(Op.FLIP, (data(5, 11),), (0, 1))],
    "cat": lambda: [UOp(Op.CAT, (data(3, 9) * 2, data(3, 2)), 1) + 1],
    "stack": lambda: [UOp(Op.STACK, (data(9), data(9) * 2))],
    "gather": lambda: [UOp(Op.GATHER, (data(5, 11) * 2, offset([[4, 0, 0], [1, 2, 3]])))],
    "update": lambda: [UOp(Op.UPDATE, (data(5, 11), data(2, 9) * 2, offset(3), offset(1)))],
    "row_sums": lambda: [fold(data(3, n), Op.ADD, 1) for n in (2, 7, 8, 33, 77)],
    "column_sums": lambda: [fold(data(k, n), Op.ADD, 0) for k, n in ((3, 9), (37, 19), (50, 3))],
    "maxima": lambda: [fold(data(5, 41, 7), Op.MAX, *axes) for axes in ([0], [1], [0, 2], [2, 1])],
    "int_product": lambda: [fold(data(5, 19, dtype=np.int32) * 2 + 1, Op.MUL, 1)],
    "long_sum": lambda: [fold(data(4099), Op.ADD, 0), fold(data(67, 2, 53), Op.ADD, 0, 2)],
    "long_rows": lambda: [fold(data(2, 8209), Op.ADD, 1)],
    "matmul": lambda: [matmul(data(13, 7), data(7, 19)) + broadcast(data(19), (13, 19))],
    "matmul_deep": lambda: [matmul(data(3, 263), data(263, 9))],
    "matmul_transposed": lambda: [swap(matmul(swap(data(11, 9)), swap(data(17, 11))))],
    "matmul_narrow": lambda: [matmul(data(2, 5), data(5, 3)), matmul(data(1, 21), data(21, 10))],
    "matrix_vector": lambda: [matmul(data(19, 45), data(45, 1)), matmul(data(1, 19), data(19, 75))],
    "matmul_f64": lambda: [matmul(data(2, 5, 3), data(3, 9)).cast(dtypes.f64)],
    "softmax": lambda: with_gradients(softmax, data(37, 21)),
    "layer_norm": lambda: with_gradients(lambda x: layer_norm(x) * data(5, 3, 19), data(5, 3, 19)),
    "attention": lambda: with_gradients(
        lambda *qkv: attention(*map(heads, qkv)), *(data(2, 9, 12) for _ in range(3))
    ),
    "conv": lambda: with_gradients(
        lambda x, w: pool(conv(x, w).maximum(0)), data(2, 2, 4, 6), data(8, 2, 3, 3)
    ),
    "conv_strided": lambda: with_gradients(
        lambda x, w: conv(x, w, 2, 2), data(1, 3, 5, 4), data(3, 3, 2, 3)
    ),
}


@pytest.mark.parametrize("context", CONTEXTS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_plan_computes_what_the_graph_does(program, context):
    check(*PROGRAMS[program](), context=CONTEXTS[context])
