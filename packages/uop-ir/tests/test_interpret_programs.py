"""Whole graphs and plans in the interpreter: memory, the order of faults, calls, and kernels."""

import tracemalloc

import numpy as np
import pytest

from uop_ir import (
    AxisKind,
    FailedAssertError,
    FaultError,
    Graph,
    Hazard,
    Kernel,
    Op,
    Plan,
    StageError,
    Storage,
    UOp,
    dtypes,
    evaluate,
    interpret,
    interpret_plan,
)

pytestmark = pytest.mark.filterwarnings("error")

i32, f32 = dtypes.i32, dtypes.f32
A, B = UOp.buffer(0, i32, 4), UOp.buffer(1, i32, 4)
ONE, P = UOp.const(1, i32), UOp.param(0, i32)


def arrays():
    return [np.array([1, 2, 3, 4], np.int32), np.zeros(4, np.int32)]


def run(*roots, hazards=()):
    buffers = arrays()
    interpret(Graph((A, B), roots, hazards), buffers)
    return [x.tolist() for x in buffers]


def stored(memory, value):
    return memory.after(memory.store(value))


def expect(a, b):
    return UOp(Op.ASSERT, (a, a.like(b)))


def call(body, *arguments):
    return UOp(Op.CALL, (body, *arguments))


def test_a_load_sees_the_version_that_it_names():
    assert run(stored(A, 9), stored(B, A.load())) == [[9] * 4, [1, 2, 3, 4]]


def test_an_overlapping_store_reads_the_old_contents():
    assert run(A.after(A.shrink([1], (3,)).store(A.shrink([0], (3,)).load())))[0] == [1, 1, 2, 3]


def test_views_of_views_and_allocs():
    scratch = UOp.alloc(0, i32, 4)
    filled = scratch.after(scratch.shrink([1], (3,)).at(1).store(7))
    assert run(stored(B, filled.load()))[1] == [0, 0, 7, 0]


def test_the_first_failing_root_gives_the_verdict():
    passes, fails, faults = expect(ONE, 1), expect(A.load(), 2), expect(ONE // 0, 0)
    with pytest.raises(FailedAssertError) as caught:
        run(passes, fails, faults)
    error = caught.value
    assert (error.node, error.code, error.kind) == (fails, 1, "assert")
    assert (error.left.tolist(), error.right.tolist()) == ([1, 2, 3, 4], [2] * 4)
    with pytest.raises(FaultError, match="division"):
        run(passes, faults, fails)


def test_a_load_that_runs_early_does_not_fault_early():
    fails, faults = expect(stored(A, 9).at(0).load(), 1), expect(A.at(ONE % 0).load(), 1)
    with pytest.raises(FailedAssertError):
        run(fails, faults)


def test_asserts_take_nan_for_nan_and_either_zero():
    left, right = (UOp.array(np.array([zero, np.nan], np.float32)) for zero in (0.0, -0.0))
    run(expect(left, right))
    with pytest.raises(FailedAssertError):
        run(expect(left, 0.0))


def test_the_lowest_failed_check_is_reported_and_nothing_is_written():
    hazards = (Hazard("value", "first"), Hazard("index", "second"), Hazard("value", "third"))
    checks = [
        UOp(Op.CHECK, (A.load().lt(limit),), code) for code, limit in ((2, 0), (0, 9), (1, 4))
    ]
    buffers = arrays()
    with pytest.raises(FaultError, match="second") as caught:
        interpret(Graph((A, B), (stored(A, 0), *checks), hazards), buffers)
    assert (caught.value.code, caught.value.kind) == (1, "index")
    assert buffers[0].tolist() == [1, 2, 3, 4]


def test_wrong_buffers_are_refused():
    with pytest.raises(ValueError, match=r"buffer 0: .* i32 .* found float64"):
        interpret(Graph((A,), ()), [np.zeros(4)])
    with pytest.raises(ValueError, match="expected 1 buffers"):
        interpret(Graph((A,), ()), [])


def test_a_long_chain_of_stores_never_copies_the_buffer():
    """Each step reads the first version too, which must not cost a copy of every version."""
    first = version = UOp.alloc(0, i32, 2**20)
    for k in range(1, 2000):
        step = version.at(k - 1).load() + first.at(k).load() + 1
        version = version.after(version.at(k).store(step))
    tracemalloc.start()
    try:
        assert evaluate([version.at(1999).load()])[0] == 1999
        assert tracemalloc.get_traced_memory()[1] < 3 * 4 * 2**20
    finally:
        tracemalloc.stop()


def test_values_are_freed_after_their_last_use():
    x = UOp.array(np.zeros(2**18, np.float32))
    for _ in range(100):
        x += 1.0
    tracemalloc.start()
    try:
        assert evaluate([x])[0][-1] == 100
        assert tracemalloc.get_traced_memory()[1] < 6 * 2**20
    finally:
        tracemalloc.stop()


def test_binding_reaches_arguments_but_not_nested_bodies():
    assert evaluate([call(call(P * 10, P + 1) + P, ONE)])[0] == 21
    with pytest.raises(FaultError, match="param 0"):
        evaluate([P])


def test_spare_arguments_are_evaluated():
    with pytest.raises(FaultError, match="division"):
        evaluate([call(P, ONE, ONE // 0)])


def test_calls_nest_deeper_than_python_recurses():
    body = P
    for _ in range(3000):
        body = call(body, P + 1)
    assert evaluate([call(body, ONE)])[0] == 3001


def test_equal_calls_are_made_once():
    body = P
    for _ in range(200):
        body = call(body, P + 0).maximum(call(body, P * 1)) + 1
    assert evaluate([call(body, ONE)])[0] == 201


def test_a_hand_written_loop_accumulates():
    k = UOp.range(UOp.const(4, i32), 0)
    loop = k.end(B.at(0).store(B.at(0).load() + A.at(k).load()))
    assert run(B.after(loop))[1] == [10, 0, 0, 0]


def test_a_kernel_write_with_no_version_is_seen_by_nobody():
    kernel = Kernel("both", (A, B), (A.at(0).store(7), B.at(0).store(8)))
    effect = UOp(Op.KERNEL, (A, B), kernel)
    assert run(B.after(effect), expect(A.at(0).load(), 1)) == [[1, 2, 3, 4], [8, 0, 0, 0]]


# ---- Plans

K, J = UOp.range(4, 0), UOp.range(4, 1)


def run_body(*body, second=Storage(i32, 4, 1)):  # noqa: B008
    plan = Plan((Storage(i32, 4, 0), second), (Kernel("k", (A, B), body, (0, 1)),))
    buffers = arrays()[: 1 + (second.slot is not None)]
    return interpret_plan(plan, buffers), [x.tolist() for x in buffers]


def test_a_load_reads_what_memory_holds_when_its_statement_runs():
    doubled = A.at(0).load() * 2
    assert run_body(K.end(A.at(0).store(doubled), B.at(K).store(doubled)))[1][1] == [4, 8, 16, 32]


def test_a_count_may_depend_on_an_outer_loop_and_a_range_may_be_reused():
    inner = UOp.range(K, 1)
    add = inner.end(B.at(K).store(B.at(K).load() + A.at(inner).load()))
    _, buffers = run_body(K.end(add), K.end(A.at(K).store((K * 2).cast(i32))))
    assert buffers == [[0, 2, 4, 6], [0, 1, 3, 6]]


def test_checks_carry_on_and_the_lowest_code_is_returned():
    checks = [UOp(Op.CHECK, (K.lt(limit),), code) for code, limit in ((5, 0), (3, 3), (1, 4))]
    assert run_body(K.end(*checks, B.at(K).store(1))) == (3, [[1, 2, 3, 4], [1] * 4])
    assert run_body(K.end(checks[2]))[0] == -1


@pytest.mark.parametrize("shift", [-1, 1])
def test_accesses_out_of_range_are_caught(shift):
    with pytest.raises(StageError, match="a read at"):
        run_body(K.end(B.at(K).store(A.at(K + shift).load())))
    with pytest.raises(StageError, match="a write at"):
        run_body(K.end(B.at(K + shift).store(1)))


def test_reads_of_unwritten_memory_are_caught():
    copy = K.end(A.at(K).store(B.at(K).load()))
    assert run_body(copy, second=Storage(i32, 4, zeroed=True))[1] == [[0] * 4]
    with pytest.raises(StageError, match=r"element 1 .* never written"):
        run_body(B.at(0).store(1), copy, second=Storage(i32, 4))


def test_scratch_is_private_to_an_iteration_of_a_thread_loop():
    scratch = UOp.alloc(0, i32, 4)

    def read_first(kind):
        k = UOp.range(4, 0, kind)
        return run_body(k.end(scratch.at(k).store(5), B.at(k).store(scratch.at(0).load())))

    assert read_first(AxisKind.LOOP)[1][1] == [5] * 4
    with pytest.raises(StageError, match="never written"):
        read_first(AxisKind.THREAD)


def test_a_range_outside_its_loop_is_caught():
    with pytest.raises(StageError, match="outside its loop"):
        run_body(K.end(B.at(K).store(1)), J.end(B.at(K).store(1)))


def test_an_op_faults_only_if_its_statement_runs():
    store = B.at(0).store(ONE // 0)
    assert run_body(UOp.range(0, 0).end(store))[0] == -1
    with pytest.raises(FaultError, match="division"):
        run_body(K.end(store))


def test_math_in_a_kernel_has_the_bits_of_math_in_a_graph():
    x, data = UOp.buffer(0, f32, 4), np.array([-150.5, 0.3, 7.7, np.nan], np.float32)
    [want] = evaluate([UOp.array(data).apply(Op.EXP2).apply(Op.ERF)])
    body = K.end(x.at(K).store(x.at(K).load().apply(Op.EXP2).apply(Op.ERF)))
    interpret_plan(Plan((Storage(f32, 4, 0),), (Kernel("k", (x,), (body,), (0,)),)), [data])
    np.testing.assert_array_equal(data, want)


# Long loops compute what they can ahead, as arrays. Nothing else may show it.

LONG = UOp.buffer(0, i32, 5000)
N = UOp.range(UOp.const(5000, i32), 0)


def run_long(*statements):
    data = np.arange(5000, dtype=np.int32)
    kernel = Kernel("k", (LONG,), (N.end(*statements),), (0,))
    return interpret_plan(Plan((Storage(i32, 5000, 0),), (kernel,)), [data]), data


def test_a_long_loop_sees_its_own_stores():
    before = LONG.at((N - 1).maximum(0)).load()
    code, data = run_long(LONG.at(N).store(before + N * N % 7), UOp(Op.CHECK, (N.lt(4999),), 2))
    assert code == 2
    np.testing.assert_array_equal(data, np.cumsum(np.arange(5000) ** 2 % 7))


def test_a_long_loop_meets_the_error_of_its_earliest_iteration():
    scratch = UOp.alloc(0, i32, 5000)
    with pytest.raises(FaultError, match="division"):
        run_long(LONG.at(N).store(ONE.apply(Op.SHL, N) + ONE // (N - 20)))
    with pytest.raises(StageError, match="never written"):
        run_long(LONG.at(N).store(scratch.at(N).load()))
    with pytest.raises(StageError, match="a read at -1"):
        run_long(scratch.at(N).store(LONG.at(N - 1).load()))
