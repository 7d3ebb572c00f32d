"""The scheduler as a stage: what it is shown, what it may answer, and what is refused."""

import dataclasses
import random

import numpy as np
import pytest
from kernelize_helpers import (
    AVX2,
    FAST,
    attention,
    broadcast,
    check,
    conv,
    data,
    distances,
    fold,
    matmul,
    plan_of,
    schedules_of,
    softmax,
    swap,
)

import uop_ir
import uop_kernelize
from uop_ir import AxisKind, Context, Op, StageError, dtypes, format_plan, options, toposort
from uop_kernelize import Loops, Partials, Passes, Squares, Tiles
from uop_kernelize.cpu.legal import why_illegal

EXACT = Context("exact", 1, AVX2)


def product():
    return matmul(data(13, 7), data(7, 19))


def loops_of(plan):
    ranges = (u for kernel in plan.kernels for u in toposort(kernel.body) if u.op is Op.RANGE)
    return {(u.arg.kind, u.bounds[1] + 1) for u in ranges}


def test_a_scheduler_is_shown_the_axes_their_strides_and_the_sides():
    seen = []
    with options(scheduler=lambda work, context: seen.append(work)):
        plan = plan_of(product(), context=EXACT)
    (work,) = seen
    assert plan == plan_of(product(), context=EXACT)  # None left it to ours
    assert repr(work) == "i0=13 i1=19, sum over k0=7"
    assert (work.axes, work.fold_axes) == (("i0", "i1"), ("k0",))
    assert (work.rows, work.columns, work.may_reorder, work.itemsize) == (
        ("i0",),
        ("i1",),
        False,
        4,
    )
    assert work.reads == [{"i0": 7, "k0": 1}, {"k0": 19, "i1": 1}]
    assert work.writes == [{"i0": 19, "i1": 1}]


def test_one_record_tiles_vectorises_and_threads_a_product():
    with options(scheduler=lambda work, _: Tiles("i1", 4, rows=3, vectors=2, height=6, tasks=3)):
        plan = check(product(), context=EXACT)
    wanted = {
        (AxisKind.THREAD, 3),
        (AxisKind.UNROLL, 3),
        (AxisKind.UNROLL, 2),
        (AxisKind.VECTOR, 4),
    }
    assert wanted <= loops_of(plan)


def test_a_printed_schedule_can_be_pasted_back():
    y = softmax(matmul(data(300, 200), swap(data(500, 200)))) + swap(data(500, 300))
    plan = plan_of(y)
    lines = [line for line in schedules_of(plan) if ": " in line]
    assert len(lines) > 3 and all(f"# {line}\n" in format_plan(plan) for line in lines)
    pins = iter(eval(line.split(": ")[1], vars(uop_kernelize)) for line in lines)
    with options(scheduler=lambda work, context: next(pins)):
        assert plan_of(y) == plan
    with pytest.raises(dataclasses.FrozenInstanceError):
        Tiles("i1", 8).rows = 2


def test_our_scheduler_is_the_default_and_can_be_called():
    assert uop_ir.stage("scheduler") is uop_kernelize.schedule

    def narrow(work, context):
        return dataclasses.replace(uop_kernelize.schedule(work, context), rows=2)

    with options(scheduler=narrow):
        assert "rows=2" in schedules_of(check(product(), context=EXACT))[0]


def row_sums():
    return fold(data(5, 40), Op.ADD, 1)


ILLEGAL = [
    (product, "tiles", "a schedule is one of"),
    (product, Loops(("i0", "i1")), "names each of"),
    (product, Loops(("i0", "i1", "k0", "k0")), "names each of"),
    (product, Loops(["i0", "i1", "k0"]), "is a tuple of names"),
    (product, Loops(("k0", "i0", "i1"), tasks=2), "threads would race"),
    (product, Loops(("i0", "i1", "k0"), "k0", 4), "lanes would race"),
    (product, Loops(("i0", "i1", "k0"), lanes=4), "need a `lane`"),
    (product, Loops(("i0", "i1", "k0"), "i1", 8, vectors=3), "24 does not fit in i1"),
    (product, Loops(("i0", "i1", "k0"), unroll=("i0", "i1", "k0")), "1729 times"),
    (product, Tiles("j", 8), "names one of the axes"),
    (product, Tiles("k0", 4), "an axis of one side"),
    (product, Tiles("i1", 6), "power of two"),
    (product, Tiles("i1", 8, rows=0), "`rows` is a Python int of 1 or more"),
    (product, Tiles("i1", 8, height=2.5), "`height` is a Python int"),
    (product, Tiles("i1", 8, depth=3, strips=True), "the whole fold"),
    (product, Tiles("i1", 8, turn_rows=True), "needs `pack_rows`"),
    (product, Squares("i0", "i1", 8), "no fold"),
    (row_sums, Tiles("i0", 4), "for a contraction"),
    (row_sums, Partials("k0", 8), "exact numerics forbid"),
    (row_sums, Passes("i0", 8, depth=4), "8 does not fit in i0"),
    (lambda: fold(data(3, 5, 4), Op.ADD, 0, 2), Loops(("i0", "k1", "k0")), "in the order"),
]


@pytest.mark.parametrize(("program", "schedule", "reason"), ILLEGAL)
def test_an_illegal_schedule_is_refused_with_the_reason(program, schedule, reason):
    with options(scheduler=lambda work, _: schedule), pytest.raises(StageError) as refusal:
        plan_of(program(), context=EXACT)
    message = str(refusal.value)
    assert "the scheduler " in message and reason in message and repr(schedule) in message


def test_an_error_in_a_scheduler_names_it_and_its_nest():
    with options(scheduler=lambda work, _: work.sizes["j"]), pytest.raises(KeyError) as error:
        plan_of(product())
    assert "in the scheduler" in error.value.__notes__[0] and "k0=7" in error.value.__notes__[0]


def random_scheduler(seed, kinds):
    """It draws records blindly until one is legal."""
    rng = random.Random(seed)

    def scheduler(work, context):
        names = list(work.sizes)

        def small(most=4):
            return rng.randint(1, most)

        def size():
            return rng.choice([None, small(20)])

        for _ in range(60 if names else 0):
            lane, other, lanes = rng.choice(names), rng.choice(names), 1 << rng.randrange(4)
            order = tuple(rng.sample(names, len(names)))
            flags = [rng.random() < 0.5 for _ in range(7)]
            drawn = [
                Loops(order, unroll=(other,) * flags[0], tasks=small()),
                Loops(order, lane, lanes, small(2), (other,) * flags[0], small()),
                Squares(other, lane, lanes, small()),
                Passes(lane, lanes, small(9), small(), small(), small()),
                Partials(lane, lanes, small(), unroll=flags[1]),
                Partials(lane, lanes, small(), other, small(), 1, *flags[1:3]),
                *[Tiles(lane, lanes, small(), small(), size(), size(), size(), *flags, small())]
                * 9,
            ]
            if why_illegal(schedule := rng.choice(drawn), work) is None:
                kinds.add(type(schedule))
                return schedule
        return None

    return scheduler


PROGRAMS = [
    lambda: matmul(data(2, 11, 21), data(21, 13)) + broadcast(data(13), (2, 11, 13)),
    lambda: matmul(swap(data(19, 9)), swap(data(10, 19))),
    lambda: conv(data(2, 2, 4, 5), data(3, 2, 2, 3)),
    lambda: distances(data(9, 10), data(11, 10)),
    lambda: softmax(data(9, 21)),
    lambda: attention(data(2, 9, 4), data(2, 9, 4), data(2, 9, 5)),
    lambda: fold(data(9, 5, 10, dtype=np.int32), Op.MAX, 0, 2).cast(dtypes.f32),
    lambda: swap(data(9, 11)).apply(Op.EXP2) * data(11, 9) + 1,
]


def test_no_legal_schedule_changes_the_exact_bits():
    kinds = set()
    for seed in range(6 * len(PROGRAMS)):
        with options(scheduler=random_scheduler(seed, kinds)):
            check(PROGRAMS[seed % len(PROGRAMS)](), context=FAST if seed % 7 == 0 else EXACT)
    assert kinds == {Loops, Squares, Passes, Partials, Tiles}


@pytest.mark.parametrize(
    ("fuse_reduce", "opt", "kernels"), [(None, 1, 1), (False, 1, 2), (None, 0, 2), (True, 0, 1)]
)
def test_fuse_reduce_says_whether_a_reduction_shares_its_readers_kernel(fuse_reduce, opt, kernels):
    context = Context("exact", opt, AVX2, fuse_reduce=fuse_reduce)
    assert len(check(product().maximum(0), context=context).kernels) == kernels


def test_fuse_reduce_may_be_a_function_of_the_reduction_and_its_reader():
    asked = []

    def only_sums(reduction, reader):
        asked.append((reduction.arg.op, reader.shape))
        return reduction.arg.op is Op.ADD

    plan = check(softmax(data(64, 40)), context=Context("fast", 1, AVX2, fuse_reduce=only_sums))
    assert ["reduce max" in kernel.note.ops for kernel in plan.kernels] == [True, False]
    assert set(asked) == {(Op.MAX, (64, 40)), (Op.ADD, (64, 40))}
