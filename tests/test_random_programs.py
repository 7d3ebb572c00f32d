"""Every stage against the interpreter, on seeded random programs.

A failure shows the smallest program that the shrinker found. `UOP_FUZZ=20` runs twenty times as
many programs.
"""

import itertools
import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import uop_ir
from uop_ir import (
    FaultError,
    Graph,
    Op,
    UOp,
    dtypes,
    format_uir,
    interpret,
    interpret_plan,
    toposort,
)
from uop_ir.fuzz import Feature, Sample, generate, shrink

SCALE = int(os.environ.get("UOP_FUZZ", "1"))
SMALL = ~Feature.LARGE
SAFE = SMALL & ~Feature.FAULTS
LARGE = Feature.LARGE | Feature.SHAPES | Feature.REDUCTIONS

# Only a hand-written loop is ever PARALLEL.
SCHEDULED_KINDS = set(uop_ir.AxisKind) - {uop_ir.AxisKind.PARALLEL}


def samples(allowed, always=Feature.SCALARS, steps=12):
    """Some runs have every feature and some have a few, which meet each other more often."""
    masks = st.sampled_from([-1, ~Feature.EXTENSIONS.value]) | st.integers(0, allowed.value)
    features = masks.map(lambda mask: Feature(mask & allowed.value) | always)
    return st.builds(generate, st.integers(0, 2**32), features, st.just(steps))


def for_each(strategy, count, salt, test):
    """Hypothesis draws the programs; ours is the better shrinker for them."""
    rules = settings(
        max_examples=count * SCALE,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )

    @seed(salt)
    @rules
    @given(strategy)
    def run(sample):
        if test(sample):
            small = shrink(sample, test, attempts=60)
            data = {
                b: x for b, x in zip(small.graph.buffers, small.data, strict=True) if x.size < 99
            }
            pytest.fail(f"{test(small)}\n{format_uir(small.graph, data)}", pytrace=False)

    run()


def compiled_differs(sample):
    return sample.difference(uop_ir.compile(sample.graph).run)


CONFIGURATIONS = list(itertools.product(["gcc", "clang"], [0, 1], [1, 2]))


@pytest.mark.parametrize("cc, opt, threads", CONFIGURATIONS)
@pytest.mark.parametrize(
    "always, count",
    [
        pytest.param(Feature.SCALARS, 2, id="small"),
        pytest.param(LARGE, 1, id="large"),
        pytest.param(Feature.SHAPES, 5, id="more small", marks=pytest.mark.slow),
        pytest.param(LARGE, 6, id="more large", marks=pytest.mark.slow),
    ],
)
def test_compiled_code_has_the_interpreters_bits(cc, opt, threads, always, count, monkeypatch):
    if not shutil.which(cc):
        pytest.skip(f"{cc} is not installed")
    monkeypatch.setenv("CC", cc)
    # Hypothesis always starts with its simplest example, so that one is not counted.
    salt = CONFIGURATIONS.index((cc, opt, threads)) * 100 + count
    with uop_ir.options(numerics="exact", opt=opt, threads=threads):
        for_each(samples(SMALL, always), count + 1, salt, compiled_differs)


@pytest.mark.parametrize("cc", ["gcc", "clang"])
def test_a_padded_row_chosen_at_run_time(cc, monkeypatch):
    """One scalar condition picks between a whole vector of memory and zeros."""
    if not shutil.which(cc):
        pytest.skip(f"{cc} is not installed")
    monkeypatch.setenv("CC", cc)
    x, row = UOp.param(0, dtypes.i32, (3, 33)), UOp.param(1, dtypes.i32)
    y = UOp(Op.INDEX, (x.pad([(1, 0), (1, 0)]), row))
    for k in (0, 2):
        data = (np.arange(99, dtype=np.int32), np.array([k], np.int32), np.ones(34, np.int32))
        assert compiled_differs(Sample(Graph.of([x, row], [y]), data)) is None


def test_large_programs_get_vectors_tiles_and_threads():
    """Without this, the test above could pass on plain loops alone."""
    kinds = set()
    with uop_ir.options(numerics="exact", opt=1, threads=2):
        for k in range(10):
            plan, *_ = uop_ir.make_plan(generate(k, LARGE).graph)
            nodes = toposort([statement for kernel in plan.kernels for statement in kernel.body])
            kinds |= {u.arg.kind for u in nodes if u.op is Op.RANGE}
    assert kinds == SCHEDULED_KINDS


@pytest.mark.parametrize("opt, portable", [(0, False), (1, False), (1, True)])
def test_plans_have_the_interpreters_bits_and_stay_in_their_memory(opt, portable):
    def differs(sample):
        plan, context, _ = uop_ir.make_plan(sample.graph, portable=portable)

        def run(arrays):
            if interpret_plan(plan, arrays, context) >= 0:
                raise FaultError("a check failed")

        return sample.difference(run)

    with uop_ir.options(numerics="exact", opt=opt):
        for_each(samples(SMALL), 30, opt + portable, differs)


def test_simplify_preserves_bits():
    def differs(sample):
        graph = uop_ir.lower_loops(sample.graph)
        simpler = graph.with_roots(uop_ir.simplify(graph.roots))
        return sample.difference(lambda arrays: interpret(simpler, arrays))

    for_each(samples(SAFE, steps=20), 80, 0, differs)


def test_intervals_are_sound():
    def unsound(sample):
        graph = uop_ir.lower_loops(sample.graph)
        nodes = toposort(uop_ir.inline_calls(graph.roots))
        whole = [u for u in nodes if u.dtype.kind in ("int", "bool") and u.size and not u.is_memory]
        inputs = {}
        for buffer, data in zip(graph.buffers, sample.data, strict=True):
            copy = UOp.alloc(-1 - buffer.arg, buffer.dtype, buffer.size)
            inputs[buffer] = copy.after(copy.store(UOp.array(data)))
        values = uop_ir.evaluate(uop_ir.substitute(whole, inputs))
        for node, value in zip(whole, values, strict=True):
            if not node.bounds[0] <= int(value.min()) <= int(value.max()) <= node.bounds[1]:
                return f"{node} has bounds {node.bounds}, but holds {value}"
        return None

    for_each(samples(SAFE, Feature.SPECIALS, steps=20), 80, 0, unsound)


def test_print_then_parse_is_the_identity():
    def differs(sample):
        graph = sample.graph
        module = uop_ir.parse(format_uir(graph, dict(zip(graph.buffers, sample.data, strict=True))))
        read = Graph(module.buffers, tuple(module[f"out{k}"] for k in range(len(graph.roots))))
        if renumbered(read) != renumbered(graph):
            return "the graph changed"
        pairs = zip(module.arrays(), sample.data, strict=True)
        return any(repr(a.tolist()) != repr(b.tolist()) for a, b in pairs) and "the data changed"

    for_each(samples(SMALL), 80, 0, differs)


def renumbered(graph):
    """The buffers and roots, with allocs and ranges numbered in the order of a walk."""
    numbers = itertools.count()

    def number(u):
        if u.op is Op.ALLOC:
            return UOp.alloc(next(numbers), u.dtype, u.size)
        return UOp.range(u.src[0], next(numbers), u.arg.kind) if u.op is Op.RANGE else None

    return graph.buffers, uop_ir.transform(graph.roots, number)
