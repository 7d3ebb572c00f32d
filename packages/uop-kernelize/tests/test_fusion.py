"""Which values share a kernel, what is kept in memory, and that stores stay in order."""

import numpy as np
import pytest
from kernelize_helpers import (
    AVX2,
    FAST,
    attention,
    check,
    check_graph,
    data,
    fold,
    layer_norm,
    matmul,
    plan_of,
    softmax,
    swap,
)

from uop_ir import AxisKind, Context, Graph, Op, UOp, dtypes, gradients, toposort

TEXTBOOK, EXACT = Context("exact", 0, AVX2), Context("exact", 1, AVX2)


def temporaries(plan):
    return [storage.size for storage in plan.buffers if storage.slot is None]


def kinds(plan):
    statements = [s for kernel in plan.kernels for s in kernel.body]
    return {u.arg.kind for u in toposort(statements) if u.op is Op.RANGE}


@pytest.mark.parametrize("context", [TEXTBOOK, FAST])
def test_an_elementwise_chain_is_one_kernel(context):
    x = data(100, 300)
    for _ in range(20):
        x = (x * x + 1).apply(Op.SQRT)
    plan = plan_of(x, context=context)
    assert ([kernel.name for kernel in plan.kernels], temporaries(plan)) == (["e_100_300"], [])


def test_textbook_softmax_is_three_kernels_of_plain_loops():
    plan = plan_of(softmax(data(512, 512)), context=TEXTBOOK)
    assert (len(plan.kernels), kinds(plan)) == (3, {AxisKind.LOOP})


@pytest.mark.parametrize("f", [softmax, layer_norm])
@pytest.mark.parametrize("shape", [(512, 512), (509, 1021), (7, 61, 300), (64, 9001)])
def test_a_chain_of_row_reductions_is_one_kernel_with_its_gradient(f, shape):
    x = data(*shape)
    y = f(x)
    (gradient,) = gradients((y * data(*shape)).reduce(Op.ADD, len(shape)), [x], FAST)
    for plan in (plan_of(y), plan_of(gradient)):
        assert (len(plan.kernels), temporaries(plan)) == (1, [])


@pytest.mark.parametrize("length", [64, 256, 251, 4099])
def test_attention_stores_no_scores(length):
    plan = plan_of(attention(*(data(2, 4, length, 32) for _ in range(3))))
    assert (len(plan.kernels), temporaries(plan)) == (1, [])


def test_an_optimizer_update_is_one_pass():
    p, m, v, g = (data(300, 200) for _ in range(4))
    m, v = m * 0.9 + g * 0.1, v * 0.99 + g * g * 0.01
    (kernel,) = plan_of(p - m.apply(Op.FDIV, v.apply(Op.SQRT) + 1e-8), m, v).kernels
    loops = [u for u in toposort(kernel.body) if u.op is Op.END and u.src[0].op is Op.STORE]
    assert [len(loop.src) - 1 for loop in loops] == [3]


def test_a_product_takes_its_epilogue_but_not_a_costly_operand():
    plan = plan_of(matmul(layer_norm(data(512, 256)), data(256, 256)).maximum(0))
    assert (len(plan.kernels), temporaries(plan)) == (2, [512 * 256])
    assert kinds(plan) == {AxisKind.LOOP, AxisKind.UNROLL, AxisKind.VECTOR, AxisKind.THREAD}


def test_an_operand_of_two_products_has_a_gradient_of_two_products():
    x = data(9, 16)
    y = matmul(x, data(16, 8)) * matmul(x, data(16, 8) + 1)
    plan = check(*gradients(y.reduce(Op.ADD, 2), [x], FAST))
    assert max(temporaries(plan)) < 9 * 16 * 8


def test_equal_layers_share_kernels_and_temporaries():
    x = data(256, 256)
    for _ in range(12):
        x = matmul(x, data(256, 256)).maximum(0)
    plan = plan_of(x)
    assert (len(plan.kernels), len({k.body for k in plan.kernels})) == (12, 1)
    assert len(temporaries(plan)) == 2


def test_a_long_sum_is_accurate_and_shared_among_threads():
    x = UOp.array(np.full(300_007, 0.1, np.float32))
    assert AxisKind.THREAD in kinds(check(fold(x, Op.ADD, 0)))


def test_the_plan_ignores_the_number_of_threads():
    y = softmax(matmul(data(300, 200), data(200, 500)))
    assert plan_of(y) == plan_of(y, context=Context("fast", 1, AVX2, threads=7))


def test_a_deep_chain_needs_no_deep_stack():
    x = data(3)
    for k in range(5000):
        x = x + float(k % 3)
    check(x, context=EXACT)


IN_PLACE = {
    "elementwise": lambda x: x * 2 + 1,
    "transpose": lambda x: swap(x.reshape((5, 5))).reshape((25,)),
    "scaled_by_its_sum": lambda x: x * fold(x, Op.ADD, 0, keep=True),
    "squared": lambda x: matmul(x.reshape((5, 5)), x.reshape((5, 5))).reshape((25,)),
    "shifted": lambda x: x.pad([(1, 0)]).shrink([0], (25,)),
}


@pytest.mark.parametrize("context", [TEXTBOOK, EXACT])
@pytest.mark.parametrize("name", IN_PLACE)
def test_a_store_and_later_readers_see_the_old_contents(name, context):
    a, b = UOp.buffer(0, dtypes.f32, 25), UOp.buffer(1, dtypes.f32, 25)
    updated = a.after(a.store(IN_PLACE[name](a.load())))
    graph = Graph((a, b), (updated, b.after(b.store(a.load() + updated.load()))))
    check_graph(graph, [np.arange(25, dtype=np.float32), np.zeros(25, np.float32)], context)


def test_a_store_reads_its_offset_before_it_writes_over_it():
    a = UOp.buffer(0, dtypes.i32, 12)
    view = a.shrink([a.at(0).load().maximum(0) % 2], (11,))
    graph = Graph((a,), (a.after(view.store(1)),))
    check_graph(graph, [np.zeros(12, np.int32)], TEXTBOOK)


def test_a_note_gives_reasons_and_the_plain_loops():
    (kernel,) = plan_of(softmax(data(512, 512))).kernels
    assert "it is an output" in dict(kernel.note.reasons).values()
    loops = [u for u in toposort(kernel.note.unscheduled().body) if u.op is Op.RANGE]
    assert {u.arg.kind for u in loops} == {AxisKind.LOOP}


def test_the_terms_of_a_long_sum_of_prime_length_are_not_stored():
    x, y = data(10007), data(10007).apply(Op.EXP2)
    assert max(temporaries(plan_of((x * y).reduce(Op.ADD, 1), context=FAST))) < 100
