"""The plan verifier's search for iterations of a thread loop that meet, and counts of flops."""

import pytest

from uop_ir import AxisKind, Kernel, Op, Plan, StageError, Storage, UOp, dtypes, verify_plan
from uop_ir.work import count_flops

SIZE = 1 << 22
OUT, X = UOp.buffer(0, dtypes.f32, SIZE), UOp.buffer(1, dtypes.f32, SIZE)
ACC = UOp.alloc(0, dtypes.f32, 1).at(0)


def verify(count, width, write, read, scratch=False, source=X):
    t, j = UOp.range(count, 0, AxisKind.THREAD), UOp.range(width, 1)
    value, place = source.at(read(t, j)).load() * 2.0, OUT.at(write(t, j))
    body = [ACC.store(value), place.store(ACC.load())] if scratch else [place.store(value)]
    kernel = Kernel("k", (OUT, X), (t.end(j.end(*body)),), (0, 1))
    verify_plan(Plan((Storage(dtypes.f32, SIZE, 0), Storage(dtypes.f32, SIZE, 1)), (kernel,)))


@pytest.mark.parametrize("scratch", [False, True])
@pytest.mark.parametrize(("count", "width"), [(3, 4), (500, 64), (300, 4096)])
def test_overlapping_writes_of_different_values_are_refused(count, width, scratch):
    def own(t, j):
        return t * width + j

    verify(count, width, own, own, scratch)
    verify(count, width, lambda t, j: j * count + t, own, scratch)
    for write in (
        lambda t, j: t * (width - 1) + j,
        lambda t, j: t * (width // 2) + j,
        lambda t, j: j,
        lambda t, j: t // 2 * width + j,
        lambda t, j: t % (count - 1) * width + j,
    ):
        with pytest.raises(StageError, match=r"same value: iteration \d+ writes element \d+"):
            verify(count, width, write, own, scratch)


@pytest.mark.parametrize("scratch", [False, True])
@pytest.mark.parametrize(("count", "width"), [(3, 4), (500, 64)])
def test_a_last_block_may_be_moved_back_if_it_writes_the_same(count, width, scratch):
    def moved_back(t, j):
        return (t * width).apply(Op.MIN, count * width - width - 1) + j

    def halves(t, j):
        return t * (width // 2) + j

    verify(count, width, moved_back, moved_back, scratch)
    verify(count, width, halves, halves, scratch)
    with pytest.raises(StageError, match="same value"):
        verify(count, width, moved_back, lambda t, j: t * width + j, scratch)
    with pytest.raises(StageError, match="reads what another writes"):
        verify(count, width, moved_back, moved_back, scratch, source=OUT)


def test_a_long_loop_around_an_empty_one_is_not_tried_whole():
    verify(1 << 40, 0, lambda t, j: t % 8 + j, lambda t, j: j)


def test_flops_follow_the_counts_of_loops():
    i = UOp.range(10, 0)
    j, k = (
        UOp.range((i * -4 + 30).apply(Op.MIN, 4), 1),
        UOp.range(X.at(0).load().cast(dtypes.i32), 2),
    )
    scaled = X.at(i).load() * 0.5  # once for each i
    step = OUT.at(j).store(OUT.at(j).load() + scaled * X.at(j).load())
    assert count_flops([i.end(j.end(step))]) == 10 + 2 * 30
    assert count_flops([i.end(j.end(k.end(step)))]) is None
