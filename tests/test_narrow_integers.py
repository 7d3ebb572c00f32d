"""i8, i16 and u16: their values, and that a stage which does not list them never meets them."""

from types import SimpleNamespace

import numpy as np
import pytest

import uop_ir
import uop_kernelize
import uop_render_c
from uop_ir import Op, dtypes, toposort
from uop_ir.autodiff import autodiff as our_autodiff
from uop_ir.fuzz import Feature, generate
from uop_tensor import Tensor, nn

NARROW = [dtypes.i8, dtypes.i16, dtypes.u16]


def dtypes_in(roots):
    nodes = toposort(roots)
    inside = [s for u in nodes if u.op is Op.KERNEL for s in (*u.arg.params, *u.arg.body)]
    return {u.dtype for u in nodes + toposort(inside)}


def old_stages(seen):
    """Ours, as a student who has not heard of the narrow integers would offer them."""

    def autodiff(y, xs, context):
        seen.update(dtypes_in([y, *xs]))
        return our_autodiff(y, xs, context)

    def simplifier(roots, context):
        seen.update(dtypes_in(roots))
        return roots

    def kernelizer(graph, context):
        seen.update(dtypes_in([*graph.buffers, *graph.roots]))
        return uop_kernelize.kernelize(graph, context)

    def renderer(plan, context):
        seen.update(storage.dtype for storage in plan.buffers)
        seen.update(dtypes_in([s for kernel in plan.kernels for s in kernel.body]))
        return uop_render_c.render(plan, context)

    def runtime(plan, source, context):
        seen.update(storage.dtype for storage in plan.buffers)
        return uop_render_c.load(plan, source, context)

    return {f.__name__: f for f in (autodiff, simplifier, kernelizer, renderer, runtime)}


@pytest.mark.parametrize("kind", ["autodiff", "simplifier", "kernelizer", "renderer", "runtime"])
def test_an_old_stage_trains_on_narrow_data(kind):
    seen, codes = set(), np.array([[-128, 127, -1], [5, 100, -77]], np.int8)
    with uop_ir.options(**{kind: old_stages(seen)[kind]}):
        q, w = Tensor(codes, dtypes.i8), Tensor([1.0, 2.0, 3.0], requires_grad=True)
        tripled, wide = q * 3, q.cast(dtypes.u16) + 7
        (tripled.float() * w).sum().backward()
        Tensor.realize_all(w.grad, tripled, wide)
    assert w.grad.tolist() == (codes * np.int8(3)).sum(0).tolist()
    assert tripled.numpy().tobytes() == (codes * np.int8(3)).tobytes()
    assert wide.numpy().tobytes() == (codes.astype(np.uint16) + np.uint16(7)).tobytes()
    assert dtypes.f32 in seen and seen.isdisjoint(NARROW)


def test_a_stage_that_lists_them_meets_them():
    seen = set()
    kernelizer = old_stages(seen)["kernelizer"]
    kernelizer.dtypes = dtypes.all
    with uop_ir.options(kernelizer=kernelizer):
        assert (Tensor([100, -3], dtypes.i8) * 2).tolist() == [-56, -6]
    assert dtypes.i8 in seen


def interpreting(plan, source, context):
    return SimpleNamespace(run=lambda buffers, *_: uop_ir.interpret_plan(plan, buffers, context))


def test_widening_keeps_the_meaning_of_random_programs():
    seen, drawn = set(), set()
    with uop_ir.options(kernelizer=old_stages(seen)["kernelizer"], runtime=interpreting):
        for seed in range(40):
            sample = generate(seed, ~(Feature.LARGE | Feature.MATH), 10)
            drawn |= dtypes_in(sample.graph.roots)
            assert not sample.difference(uop_ir.compile(sample.graph).run), seed
    assert drawn.issuperset(NARROW) and seen.isdisjoint(NARROW)


@pytest.mark.parametrize(
    "a, b, both",
    [("u8", "i8", "i16"), ("u8", "u16", "u16"), ("i8", "u16", "i32"), ("i16", "u16", "i32")],
)
def test_promotion_holds_both_operands(a, b, both):
    a, b = getattr(dtypes, a), getattr(dtypes, b)
    larger = Tensor(list(a.limits), a).maximum(Tensor(list(b.limits), b))
    assert (larger.dtype.name, larger.tolist()) == (both, list(map(max, a.limits, b.limits)))


@pytest.mark.parametrize("dtype", NARROW)
def test_they_are_asked_for_by_name_and_then_kept(dtype, tmp_path):
    array = np.array(dtype.limits, dtype.numpy)
    assert Tensor(array).dtype is dtypes.i32
    nn.save({"x": Tensor(array, dtype)}, tmp_path / "x.safetensors")
    for back in (nn.load(tmp_path / "x.safetensors")["x"], Tensor.from_dlpack(array)):
        assert (back.dtype, back.tolist()) == (dtype, array.tolist())
