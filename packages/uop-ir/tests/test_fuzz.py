"""The generator of random programs: valid, varied, repeatable, and able to expose a wrong stage."""

import numpy as np
import pytest

from uop_ir import (
    DOT_OPS,
    FaultError,
    Op,
    dtypes,
    format_uir,
    interpret,
    parse,
    toposort,
    transform,
)
from uop_ir.fuzz import Feature, generate, shrink
from uop_ir.ops import CORE_ALU_OPS, CORE_GRAPH_OPS

pytestmark = pytest.mark.filterwarnings("error")

SAFE = Feature.LANGUAGE | Feature.EXTENSIONS | Feature.NARROW


def nodes(features, count):
    graphs = [generate(seed, features).graph for seed in range(count)]
    return [u for graph in graphs for u in toposort(graph.roots, lambda u: u.src)]


def faults(sample):
    return isinstance(sample.outcome(lambda arrays: interpret(sample.graph, arrays)), FaultError)


def test_a_seed_names_one_program():
    first, again, other = (generate(seed, SAFE) for seed in (1, 1, 2))
    assert first.graph == again.graph != other.graph
    assert [x.tobytes() for x in first.data] == [x.tobytes() for x in again.data]


def test_every_op_and_dtype_turns_up():
    found = nodes(SAFE, 300)
    absent = {Op.ARRAY, Op.ASSERT, Op.CHECK, Op.KERNEL, Op.PREFETCH, *DOT_OPS}
    absent |= {Op.REPEAT, Op.LAST, Op.HISTORY}  # the Tensor fuzzer draws these, as scans
    assert set(Op) - {u.op for u in found} == absent
    assert {u.dtype for u in found} >= set(dtypes.all)


def test_features_are_limits():
    assert all(u.is_memory or not u.shape for u in nodes(Feature.SCALARS, 40))
    plain = {Op.CONST, Op.BUFFER, Op.SHRINK, Op.LOAD, Op.STORE, Op.AFTER, Op.STAGE, Op.DETACH}
    assert {u.op for u in nodes(Feature.SCALARS, 40)} <= CORE_ALU_OPS | plain
    found = nodes(Feature.LANGUAGE, 100)
    more = {Op.EXP2, Op.LOG2, Op.SQRT, Op.SIN, Op.RANGE, Op.END, Op.CALL, Op.PARAM}
    assert {u.op for u in found} <= CORE_GRAPH_OPS | more
    assert {u.dtype for u in found} == {dtypes.void, dtypes.bool, dtypes.i32, dtypes.f32}


def test_programs_fault_only_on_request():
    assert not any(faults(generate(seed, SAFE)) for seed in range(60))
    assert 0 < sum(faults(generate(seed, SAFE | Feature.FAULTS)) for seed in range(60)) < 30


def test_any_nan_will_do_but_no_other_bits():
    sample = generate(0, Feature.SCALARS)
    graph = sample.graph
    k = next(k for k, x in enumerate(sample.data) if x.dtype == np.float32)
    assert graph.buffers[k] not in [root.src[0] for root in graph.roots]

    def negating(arrays):
        interpret(graph, arrays)
        arrays[k] *= -1 if arrays[k][0] == 0 else 1
        arrays[k].view(np.uint32)[0] ^= np.isnan(arrays[k][0])

    sample.data[k][0] = np.nan
    assert sample.difference(negating) is None
    sample.data[k][0] = 0.0
    assert "expected 0.0, found -0.0" in sample.difference(negating)


def test_a_wrong_stage_is_caught_and_its_program_shrunk():
    def wrong(node):
        return node.src[0] if node.op is Op.MAX and node.dtype.is_float else None

    def fails(sample):
        graph = sample.graph.with_roots(transform(sample.graph.roots, wrong))
        return sample.difference(lambda arrays: interpret(graph, arrays))

    features = Feature.LANGUAGE & ~Feature.LOOPS
    caught = [s for s in (generate(seed, features, 20) for seed in range(12)) if fails(s)]
    assert len(caught) >= 4
    for sample in caught:
        small = shrink(sample, fails)
        assert fails(small)
        assert len(toposort(small.graph.roots)) <= 14
        parse(format_uir(small.graph))
