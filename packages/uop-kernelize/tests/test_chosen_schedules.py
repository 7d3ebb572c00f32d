"""What our scheduler chooses for five machines, and that the kernels are made as it says.

These guard speed. A pin changes only together with a timing that shows the new choice is better.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from kernelize_helpers import (
    AVX2,
    AVX512,
    NEON,
    attention,
    broadcast,
    check,
    check_graph,
    conv,
    data,
    distances,
    fold,
    matmul,
    pairs,
    plan_of,
    schedules_of,
    softmax,
    swap,
)

import uop_kernelize
from uop_ir import AxisKind, Context, Graph, Op, StageError, UOp, dtypes, options, toposort
from uop_kernelize import Squares, Tiles, kernelize
from uop_kernelize.cpu.choose.tile_cost import Blocking, Model
from uop_kernelize.cpu.legal import why_illegal

ICE_LAKE = replace(AVX512, l1_bytes=48 << 10, l2_bytes=1280 << 10)
ZEN_5 = replace(AVX512, l1_bytes=48 << 10, l2_bytes=1 << 20)
MACHINES = {"avx2": AVX2, "avx512": AVX512, "ice lake": ICE_LAKE, "zen 5": ZEN_5, "neon": NEON}

PROGRAMS = {
    "square product": (matmul, (1024, 1024), (1024, 1024)),
    "small product": (matmul, (128, 784), (784, 128)),
    "outer product": (matmul, (1031, 13), (13, 1033)),
    "few rows": (matmul, (16, 2048), (2048, 4096)),
    "few rows at an odd stride": (matmul, (8, 3000), (3000, 3000)),
    "few rows by short rows": (lambda a, b: matmul(a, swap(b)), (16, 384), (1536, 384)),
    "transposed product": (lambda a, b: matmul(swap(a), b), (1024, 512), (1024, 768)),
    "distances": (distances, (512, 512), (512, 512)),
    "convolution": (conv, (64, 16, 28, 28), (32, 16, 3, 3)),
    "matrix by vector": (matmul, (4093, 2048), (2048, 1)),
    "column sums": (lambda x: fold(x, Op.ADD, 0), (2000, 1024)),
    "pooling": (lambda x: fold(x, Op.MAX, 1), (512, 4, 256)),
    "transpose": (swap, (512, 512)),
    "chain": (lambda x: (x * 2 + 1).apply(Op.TANH), (1 << 20,)),
    "softmax": (softmax, (4096, 1024)),
}


def plan_for(program, target, numerics="fast", prefetch=True):
    function, *shapes = PROGRAMS.get(program, program)
    inputs = [UOp.param(k, dtypes.f32, shape) for k, shape in enumerate(shapes)]
    target = replace(target, ops=target.ops | {Op.PREFETCH}) if prefetch else target
    return kernelize(Graph.of(inputs, [function(*inputs)]), Context(numerics, 1, target))


def chosen(plan):
    """The schedules of the plan's last kernel."""
    return [line.split(": ")[-1] for line in plan.kernels[-1].note.schedules]


def read_pins():
    """From the file beside this one: a heading `program, machine`, and indented schedules."""
    pins = {}
    for line in Path(__file__).with_name("chosen_schedules.txt").read_text().splitlines():
        if line.startswith(" "):
            next(reversed(pins.values())).append(line.strip())
        elif line:
            pins[tuple(line.split(", "))] = []
    return pins


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_the_choice_is_the_pinned_one(program, machine):
    assert chosen(plan_for(program, MACHINES[machine])) == read_pins()[program, machine]


def nodes_of(plan):
    return toposort(plan.kernels[-1].body)


def loops_around(plan, wanted):
    """For each wanted statement, the kind and count of each loop around it, from the outside."""

    def walk(statement, outside):
        if statement.op is Op.END:
            loop = statement.src[-1]
            for inner in statement.src[:-1]:
                yield from walk(inner, [*outside, (loop.arg.kind, loop.bounds[1] + 1)])
        elif wanted(statement):
            yield outside

    return [found for s in plan.kernels[-1].body for found in walk(s, [])]


def is_multiply_add(statement):
    return statement.op is Op.STORE and statement.src[1].op is Op.ADD


@pytest.mark.parametrize("machine", MACHINES)
def test_a_product_is_made_in_register_tiles_that_nearly_fill_the_registers(machine):
    target = MACHINES[machine]
    (loops,) = loops_around(plan_for("square product", target), is_multiply_add)
    (_, rows), (_, vectors), lanes = loops[-3:]
    assert [kind for kind, _ in (loops[0], *loops[-3:-1])] == ["thread", "unroll", "unroll"]
    assert lanes == (AxisKind.VECTOR, target.vector_bytes // 4)
    assert 0.7 * target.registers <= rows * vectors < target.registers


@pytest.mark.parametrize("machine", MACHINES)
def test_a_strip_keeps_the_totals_of_one_row_of_tiles(machine):
    plan = plan_for("outer product", MACHINES[machine])
    tiles = eval(chosen(plan)[0], vars(uop_kernelize))
    (loops,) = loops_around(plan, lambda s: s.op is Op.STORE and s.memory.op is Op.BUFFER)
    assert tiles.strips and [count for _, count in loops][-3] == tiles.rows


@pytest.mark.parametrize(
    "program", ["outer product", "few rows at an odd stride", "few rows by short rows", "softmax"]
)
def test_large_arrays_are_prefetched_if_the_target_can(program):
    assert any(u.op is Op.PREFETCH for u in nodes_of(plan_for(program, AVX2)))
    assert all(u.op is not Op.PREFETCH for u in nodes_of(plan_for(program, AVX2, prefetch=False)))


@pytest.mark.parametrize("depth", [None, 16])
@pytest.mark.parametrize("field", ["prefetch_rows", "prefetch_panel"])
def test_hints_for_short_runs_stay_inside_their_array(field, depth):
    target = replace(AVX2, l2_bytes=1024, ops=AVX2.ops | {Op.PREFETCH})
    tiles = Tiles("i1", 4, rows=3, height=7, width=8, depth=depth, pack_panel=True, **{field: True})
    with options(scheduler=lambda work, context: tiles):
        plan = check(matmul(data(11, 37), swap(data(19, 37))), context=Context("fast", 1, target))
    assert any(u.op is Op.PREFETCH for u in nodes_of(plan))


@pytest.mark.parametrize("depth", [None, 24, 8])
def test_hints_for_a_panel_of_several_fold_axes_stay_inside_their_array(depth):
    target = replace(AVX512, l2_bytes=1024, ops=AVX512.ops | {Op.PREFETCH})
    a = data(3, 3, 11, 7, 1).permute([1, 0, 2, 3, 4])  # so that the fold's axes are not joined
    b = data(3, 3, 11, 1, 64)
    y = fold(a.expand((3, 3, 11, 7, 64)) * b.expand((3, 3, 11, 7, 64)), Op.ADD, 0, 1, 2)
    tiles = Tiles("i1", 16, rows=2, vectors=2, depth=depth, prefetch_panel=True)
    with options(scheduler=lambda work, context: tiles):
        plan = check(y, context=Context("fast", 1, target))
    assert any(u.op is Op.PREFETCH for u in nodes_of(plan))


def tiles_for(program, target):
    return eval(chosen(plan_for(program, target))[0], vars(uop_kernelize))


@pytest.mark.parametrize(("columns", "packed"), [(32, False), (64, True)])
def test_a_panel_is_not_copied_if_it_is_dense_already(columns, packed):
    works = []
    with options(scheduler=lambda work, _: works.append(work)):
        plan_for((matmul, (56, 1000), (1000, columns)), ZEN_5)
    model = Model(works[0], works[0].axis("i1"))
    assert model.estimate(Blocking(56, 32, 1000, rows=14, vectors=2)).pack_panel == packed


@pytest.mark.parametrize(
    ("rows", "terms", "tall"), [(28, 96, True), (29, 96, False), (28, 1024, False)]
)
def test_a_tile_is_tall_only_if_its_rows_are_evenly_spaced_and_share_no_set(rows, terms, tall):
    assert (tiles_for((matmul, (rows, terms), (terms, 32)), ZEN_5).rows > 8) == tall


@pytest.mark.parametrize(("rows", "columns"), [(16, 24), (17, 24), (16, 25)])
def test_an_update_by_a_transposed_operand_takes_squares_only_if_none_overlap(rows, columns):
    x, step = data(rows, columns), data(columns, rows)
    graph = Graph.of([x, step], [x * 0.5 + swap(step)], over={0: 0})

    def run():
        return check_graph(
            graph, [u.arg.data.ravel() for u in (x, step)], Context("exact", 1, AVX2)
        )

    divides = rows % 8 == columns % 8 == 0
    assert any("Squares" in line for line in schedules_of(run())) == divides
    if not divides:
        squares = options(scheduler=lambda *_: Squares("i0", "i1", 8))
        with squares, pytest.raises(StageError, match="update an element twice"):
            run()


@pytest.mark.parametrize(
    ("program", "change"),
    [
        ("square product", {"l2_bytes": 64 << 10}),
        ("square product", {"registers": 32}),
        ("transposed product", {"cores": 32}),
        ("few rows", {"line_bytes": 4096}),
        ("few rows", {"ports": 1}),
        ("column sums", {"latency": 8}),
        ("softmax", {"l1_bytes": 128 << 10}),
    ],
)
def test_the_choice_follows_the_target(program, change):
    assert chosen(plan_for(program, replace(AVX2, **change))) != chosen(plan_for(program, AVX2))


def test_a_target_with_tiny_caches_and_few_registers_still_gets_right_answers():
    tiny = replace(AVX2, registers=2, l1_bytes=64, l2_bytes=128)
    check(softmax(matmul(data(9, 70), data(70, 11))), context=Context("fast", 1, tiny))


# ---- Contractions are recognised by reuse

BY_REUSE = {
    "scaled": lambda x, y: fold(x * y * 0.5, Op.ADD, 2),
    "weighted": lambda x, y: fold(x * y * broadcast(data(x.shape[2]), x.shape), Op.ADD, 2),
    "squared distances": lambda x, y: fold((x - y) * (x - y), Op.ADD, 2),
    "absolute distances": lambda x, y: fold((x - y).apply(Op.ABS), Op.ADD, 2),
    "longest path": lambda x, y: fold(x + y, Op.MAX, 2),
    "two panels": lambda x, y: fold((x * y).maximum(y * 3 - x), Op.ADD, 2),
    "count": lambda x, y: fold(x.lt(y).cast(dtypes.i32), Op.ADD, 2),
    "masked": lambda x, y: fold(x.lt(0).where(y, 0), Op.ADD, 2),
}


@pytest.mark.parametrize("numerics", ["exact", "fast"])
@pytest.mark.parametrize("name", BY_REUSE)
def test_a_fold_that_can_reuse_its_operands_is_tiled(name, numerics):
    y = BY_REUSE[name](*pairs(data(7, 70), data(11, 70)))
    assert "Tiles(" in schedules_of(check(y, context=Context(numerics, 1, AVX2)))[0]


def test_a_scale_is_taken_out_of_a_sum_of_products_in_fast_numerics_only():
    def multiplications_for_each_term(numerics):
        y = BY_REUSE["scaled"](*pairs(data(64, 64), data(48, 64)))
        (update,) = filter(
            is_multiply_add, nodes_of(plan_of(y, context=Context(numerics, 1, AVX2)))
        )
        return sum(u.op is Op.MUL and u.dtype.is_float for u in toposort([update]))

    assert list(map(multiplications_for_each_term, ("fast", "exact"))) == [1, 2]


def test_long_distances_keep_no_partial_sums():
    plan = plan_for((distances, (100, 5000), (90, 5000)), AVX2)
    assert len(plan.kernels) == 1 and len(plan.buffers) == 3


def test_a_subtraction_stores_no_negated_copy_of_its_operand():
    x, y = pairs(data(40, 30), -data(50, 30))
    assert len(plan_of(fold((x + y) * (x + y), Op.ADD, 2)).buffers) == 3


def test_what_could_fault_on_a_tiles_edge_or_has_no_reuse_is_not_tiled():
    x, y = pairs(data(7, 9, dtype=np.int32), data(11, 9, dtype=np.int32).maximum(1))
    a, b = pairs(data(7, 9), data(11, 9))
    for term in (x // y, a * b * data(7, 11, 9), (a * b).apply(Op.TANH)):
        assert not any("Tiles(" in line for line in schedules_of(check(fold(term, Op.ADD, 2))))


# ---- Bits never depend on cores


@pytest.mark.parametrize("machine", MACHINES)
def test_the_cores_change_neither_the_lanes_nor_the_order_of_a_sum(machine):
    rng = np.random.default_rng(0)
    sizes = [(64, 1500, 96), *rng.integers(20, 2000, (6, 3)).tolist()]
    for m, k, n in sizes:
        orders = set()
        for threads, cores in [(False, 1), (True, 2), (True, 3), (True, 64)]:
            target = replace(MACHINES[machine], threads=threads, cores=cores)
            tiles = eval(chosen(plan_for((matmul, (m, k), (k, n)), target))[0], vars(uop_kernelize))
            orders.add((tiles.lane, tiles.lanes, tiles.depth))
        assert len(orders) == 1, (m, k, n)


# ---- Candidates


@pytest.mark.parametrize("program", [*PROGRAMS, (attention, *[(2, 200, 16)] * 3)])
def test_every_kind_of_nest_has_rivals_and_all_are_legal(program):
    counts = []

    def inspect(work, context):
        rivals = uop_kernelize.candidates(work, context)
        assert rivals[0] == uop_kernelize.schedule(work, context)
        assert [why_illegal(rival, work) for rival in rivals] == [None] * len(rivals)
        assert len({(r.lane, r.depth) for r in rivals if isinstance(r, Tiles)}) <= 1
        counts.append(len(rivals))

    with options(scheduler=inspect):
        plan_for(program, AVX2)
    assert max(counts) >= 3
