"""The driver, with small stages that stand in for those of the other packages."""

from dataclasses import replace

import numpy as np
import pytest

from uop_ir import (
    AxisKind,
    Context,
    FaultError,
    Graph,
    Kernel,
    Note,
    Op,
    Plan,
    StageError,
    Storage,
    Target,
    UOp,
    compile,
    dtypes,
    evaluate,
    format_plan,
    gradients,
    interpret_plan,
    make_plan,
    options,
    simplify,
    toposort,
    transform,
    verify_plan,
)
from uop_ir.ops import CORE_KERNEL_OPS, ELEMENTWISE_OPS
from uop_ir.swap.boundary import PAGE_VALUE_OPS
from uop_ir.swap.registry import load_stage

f32, i32 = dtypes.f32, dtypes.i32
x, n = UOp.param(0, f32, (4,)), UOp.param(0, i32, (4,))


def kernelize(graph, context):
    """One loop for each root. It takes elementwise programs on vectors of 4."""
    i = UOp.range(4, 0)

    def scalar(node):
        if node.op is Op.LOAD:
            return node.src[0].at(i).load()
        if node.op is Op.EXPAND:
            return node.src[0]
        return node.with_src(tuple(map(scalar, node.src)))

    def statement(root):
        if root.op is Op.CHECK:
            return scalar(root)
        return root.src[0].at(i).store(scalar(root.src[1].src[1]))

    args, note = tuple(range(len(graph.buffers))), Note("all", 4)
    kernels = [
        Kernel("e_4", graph.buffers, (i.end(statement(r)),), args, note) for r in graph.roots
    ]
    return Plan(tuple(Storage(b.dtype, b.size, b.arg) for b in graph.buffers), tuple(kernels))


kernelize.ops = ELEMENTWISE_OPS


def render(plan, context):
    return "source of\n" + format_plan(plan)


class Load:
    def __init__(self, plan, source, context):
        self.plan, self.context = plan, context

    def run(self, buffers, start=0, stop=None):
        part = replace(self.plan, kernels=self.plan.kernels[start:stop])
        return interpret_plan(part, buffers, self.context)


@pytest.fixture(autouse=True)
def _small_stages():
    with options(kernelizer=kernelize, renderer=render, runtime=Load, numerics="exact", debug=0):
        yield


def run(node, values, leaf=x):
    buffers = [np.array(values, leaf.dtype.numpy), np.zeros(4, node.dtype.numpy)]
    compile(Graph.of([leaf], [node])).run(buffers)
    return buffers[1].tolist()


def kernel_ops(plan):
    return {u.op for k in plan.kernels for u in toposort(k.body)}


def test_a_renderer_gets_only_the_ops_that_it_takes():
    graph = Graph.of([x], [x.apply(Op.ABS).apply(Op.FDIV, 3.0).apply(Op.FLOOR)])
    assert kernel_ops(make_plan(graph)[0]) <= CORE_KERNEL_OPS

    def wider(plan, context):
        return ""

    wider.ops, wider.target = {Op.ABS}, lambda context: Target(32, ops=frozenset({Op.FDIV}))
    with options(renderer=wider):
        plan, context, _ = make_plan(graph)
    assert kernel_ops(plan) - CORE_KERNEL_OPS == context.target.ops == {Op.ABS, Op.FDIV}
    assert context.target.vector_bytes == 32


def test_an_array_leaf_is_bound_for_the_caller():
    assert run(x + UOp.array(np.arange(8, dtype="f4")[::2]), [1, 1, 1, 1]) == [1, 3, 5, 7]


def test_a_failed_check_raises():
    assert run(n.like(12) // n, [1, 2, 3, 4], n) == [12, 6, 4, 3]
    with pytest.raises(FaultError, match="div by zero") as caught:
        run(n.like(12) // n, [1, 2, 0, 4], n)
    assert caught.value.kind == "division"


def test_a_failed_assert_is_known_by_its_position():
    buffer = UOp.buffer(0, i32, 4)
    v = buffer.load()
    roots = tuple(UOp(Op.ASSERT, (v, other)) for other in (v, v * v // v, v + 1, v + 2))
    with pytest.raises(FaultError) as caught:
        compile(Graph((buffer,), roots)).run([np.ones(4, "i4")])
    assert (caught.value.kind, caught.value.code) == ("assert", 2)


@pytest.mark.parametrize("level", range(5))
def test_debug_levels(level, capsys):
    with options(debug=level):
        assert run(x * 2.0, [1, 2, 3, 4]) == [2, 4, 6, 8]
    out, err = capsys.readouterr()
    assert out == ""
    shown = ["GFLOP/s" in err, "kernel 0: e_4" in err, "source of" in err]
    assert shown == [level >= 2, level >= 3, level >= 4]


def test_profile_runs_and_times_each_kernel():
    compiled = compile(Graph.of([x], [x + 1.0, x * x]))
    buffers = [np.full(4, 3, "f4"), np.zeros(4, "f4"), np.zeros(4, "f4")]
    times = compiled.profile(buffers, repeats=2)
    assert [t.kernel for t in times] == list(compiled.plan.kernels)
    assert times[0].gflops == 4 / times[0].seconds / 1e9
    assert (buffers[1][0], buffers[2][0]) == (4, 9)


def test_a_swapped_expander_beats_the_renderer_s_own_math():
    def takes_math(plan, context):
        return ""

    def expander(name, operands, context):
        return operands[0] + 1.0 if name == "sin" else None

    takes_math.ops = {Op.SIN}
    with options(renderer=takes_math, expander=expander):
        assert run(x.apply(Op.SIN), [0, 1, 2, 3]) == [1, 2, 3, 4]


class BadCode(Load):
    def run(self, buffers, start=0, stop=None):
        return None


@pytest.mark.parametrize(
    ("kind", "bad", "rule"),
    [
        ("simplifier", lambda roots, _: None, "returns a sequence of 1 nodes"),
        ("simplifier", lambda roots, _: [1], "each result is a UOp"),
        ("simplifier", lambda roots, _: [roots[0].cast(i32)], "dtype and shape.*<UOp cast"),
        ("simplifier", lambda roots, _: [UOp.param(99, f32, (4,))], "only on the inputs.*param 99"),
        ("kernelizer", lambda graph, _: [], "the result is a Plan"),
        ("kernelizer", lambda graph, _: Plan((), ()), "the graph's 2 buffers"),
        ("renderer", lambda plan, _: b"", "the result is a str"),
        ("runtime", lambda *_: 3, "has a `run` method"),
        ("runtime", BadCode, "returns -1 or the code"),
    ],
)
def test_a_malformed_result_names_the_stage_and_the_rule(kind, bad, rule):
    words = f"the {kind} .*test_driver:.* broke a rule: .*{rule}"
    with options(**{kind: bad}), pytest.raises(StageError, match=words):
        run(x * 2.0, [1, 2, 3, 4])


def test_an_exception_in_a_stage_keeps_its_traceback_and_names_the_stage():
    with options(renderer=lambda plan, _: 1 / 0), pytest.raises(ZeroDivisionError) as caught:
        run(x * 2.0, [1, 2, 3, 4])
    assert "raised in the renderer" in caught.value.__notes__[0]


def test_a_simplifier_sees_only_the_page_s_ops_and_works_around_the_others():
    def drop_ones(roots, context):
        assert {u.op for u in toposort(roots)} <= PAGE_VALUE_OPS
        return transform(roots, lambda u: u.src[0] if u.src[1:] == (x.like(1),) else None)

    with options(simplifier=drop_ones):
        assert simplify([(x * 1).apply(Op.TANH) * 1]) == [x.apply(Op.TANH)]
        assert run((x * 1).apply(Op.ABS) * 1, [-1, 2, -3, 4]) == [1, 2, 3, 4]
        with pytest.raises(FaultError):
            run(n // n, [0, 1, 1, 1], n)


def page_autodiff(y, xs, context):
    for u in toposort([y]):
        assert u.op in PAGE_VALUE_OPS
        assert u.dtype is f32 or not u.dtype.is_float
    return load_stage("autodiff", "default")(y, xs, context)


a = UOp.array(np.array([0.5, -1.5, 0.0, 2.0], "f4"))
b = UOp.array(np.array([1.0, 2.0, 3.0, 4.0], "f4"))
rows = UOp.array(np.array([3, 3, 0, 1], "i4"))
hidden = (a * b).apply(Op.TANH)
LOSSES = {
    "page only": a * a * b,
    "between": (hidden * a).apply(Op.SIN) + hidden,
    "back to back": a.apply(Op.EXP).apply(Op.FDIV, b).apply(Op.SIGMOID),
    "same operand twice": b.apply(Op.POW, b) + a,
    "gather": UOp(Op.GATHER, (a * b, rows)) * b,
    "f64": (a.cast(dtypes.f64) * b.cast(dtypes.f64)).cast(f32) * a,
    "all f64": (hidden + a).cast(dtypes.f64),
    "infinite slope behind detach": UOp(Op.DETACH, ((a * a).apply(Op.LOG).maximum(-9.0),)) * a,
    "product": (a + b).reduce(Op.MUL).expand((4,)),
    "no path": rows.cast(f32).apply(Op.TANH),
}


@pytest.mark.parametrize("name", LOSSES)
def test_an_autodiff_for_the_page_s_ops_differentiates_all_of_ours(name):
    y, xs = LOSSES[name].reduce(Op.ADD), [a, b, hidden, a * b]
    expected = evaluate(gradients(y, xs, Context()))
    with options(autodiff=page_autodiff):
        found = evaluate(gradients(y, xs, Context()))
    np.testing.assert_allclose(found, expected, rtol=1e-6, equal_nan=False)


def test_a_swapped_autodiff_is_what_differentiates_the_page_s_ops():
    def doubled(y, xs, context):
        return [g * 2.0 for g in page_autodiff(y, xs, context)]

    with options(autodiff=doubled):
        assert evaluate(gradients((a * b).reduce(Op.ADD), [a]))[0].tolist() == [2, 4, 6, 8]
    with options(autodiff=lambda y, xs, _: [y]), pytest.raises(StageError, match="the autodiff"):
        gradients(a.reduce(Op.ADD), [a])


# ---- The plan verifier

src, dst = UOp.buffer(0, f32, 4), UOp.buffer(1, f32, 4)
i, j = UOp.range(4, 0), UOp.range(4, 1)
thread, lane = UOp.range(4, 2, AxisKind.THREAD), UOp.range(4, 3, AxisKind.VECTOR)
MEMORY = (Storage(f32, 4, 0), Storage(f32, 4, 1), Storage(f32, 4), Storage(i32, 4))


def copy(to, at=None):
    return dst.at(to).store(src.at(to if at is None else at).load())


def plan_of(*body, params=(src, dst), args=(0, 1), name="k"):
    return Plan(MEMORY, (Kernel(name, params, body, args),))


def total(loop):
    return loop.end(dst.at(0).store(dst.at(0).load() + src.at(loop).load()))


BREACHES = {
    "only inside its loop": plan_of(i.end(copy(i, j))),
    "over the same range": plan_of(i.end(i.end(copy(i)))),
    "offsets 1..4": plan_of(i.end(copy(i, i + 1))),
    "offsets -1..2": plan_of(i.end(copy(i + -1, i))),
    "offsets 9..9": plan_of(copy(9)),
    "one of the kernel's params": plan_of(copy(0), params=(src,), args=(0,)),
    "param k is a BUFFER with slot k": plan_of(copy(0), params=(dst, src)),
    "an arg for each": plan_of(copy(0), args=(0,)),
    "a place in `plan.buffers`": plan_of(copy(0), args=(0, 7)),
    "differ from each other": plan_of(copy(0), args=(1, 1)),
    "its param's dtype": plan_of(copy(0), args=(0, 3)),
    "zeroed or written": plan_of(copy(0), args=(2, 1)),
    "only reads is not written": plan_of(copy(0), args=(1, 0)),
    "an identifier": plan_of(copy(0), name="a b"),
    "a statement is": plan_of(src.at(0).load()),
    "through a SHRINK": plan_of(dst.store(src.load())),
    "only core": plan_of(dst.at(0).store(UOp(Op.DETACH, (src.at(0).load(),)))),
    "an ALLOC is written": plan_of(dst.at(0).store(UOp.alloc(0, f32, 1).at(0).load())),
    "fault codes": plan_of(UOp(Op.CHECK, (src.at(0).load().lt(0),), 0)),
    "no op in a kernel faults": plan_of(i.end(copy(i, i // 0))),
    "body itself": plan_of(i.end(thread.end(copy(i, thread)))),
    "only stores and checks": plan_of(lane.end(i.end(copy(lane, i)))),
    "power of two": plan_of(UOp.range(3, 0, AxisKind.VECTOR).end(copy(0))),
    "is a constant": plan_of(i.end(UOp.range(i, 1, AxisKind.UNROLL).end(copy(i)))),
    "thread loop reads what another writes": plan_of(total(thread)),
    "vector loop reads what another writes": plan_of(total(lane)),
}


@pytest.mark.parametrize("rule", BREACHES)
def test_the_verifier_names_the_rule_and_the_kernel(rule):
    with pytest.raises(StageError, match=f"{rule}.* in kernel 0"):
        verify_plan(BREACHES[rule], Graph.of([x], [x]))


def test_the_verifier_accepts_what_only_looks_out_of_range():
    triangle = UOp.range(i.like(4) - i, 1)
    verify_plan(plan_of(i.end(triangle.end(copy(i + triangle))), total(i)))
    verify_plan(plan_of(i.end(copy(i, i * 2 - i))))


def test_format_plan():
    value = src.at(lane).load() + 0.1
    body = thread.end(lane.end(dst.at(thread).store(value * value)))
    plan = plan_of(body)
    assert format_plan(Plan(MEMORY[:3], plan.kernels * 2)).splitlines() == [
        "slot0: f32[4]",
        "slot1: f32[4]",
        "t2: f32[4]",
        "",
        "kernel 0: k(b0=slot0, b1=slot1)",
        "  for i0 in thread(4):",
        "    for i1 in vector(4):",
        "      v0 = b0[i1] + 0.1",
        "      b1[i0] = v0 * v0",
        "",
        "kernel 1: k(b0=slot0, b1=slot1)",
        "  as kernel 0",
    ]
