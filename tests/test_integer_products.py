"""Products of small integers in compiled C: exact, and by dot products where the target has any."""

import numpy as np
import pytest

import uop_ir
from uop_ir import DOT_OPS, Graph, Op, dtypes
from uop_tensor import Tensor


def extremes(dtype, *shape):
    """Most are at the ends of their range, where an instruction might saturate."""
    rng = np.random.default_rng(shape)
    anywhere = rng.integers(*dtype.limits, shape, endpoint=True)
    return np.where(rng.random(shape) < 0.8, rng.choice(dtype.limits, shape), anywhere)


def dots_in(y):
    plan, context, _ = uop_ir.make_plan(Graph.of([], [y.uop]), default_numerics="fast")
    used = {u.op for kernel in plan.kernels for u in uop_ir.toposort(kernel.body)}
    return used & DOT_OPS.keys(), context.target.ops & DOT_OPS.keys()


@pytest.mark.parametrize("left, right", [("u8", "i8"), ("i8", "i8"), ("u8", "u8"), ("i16", "u16")])
def test_a_product_is_exact_and_wraps(left, right):
    left, right = getattr(dtypes, left), getattr(dtypes, right)
    a, b = extremes(left, 13, 67), extremes(right, 67, 35)
    y = Tensor(a, left).int() @ Tensor(b, right).int()
    used, listed = dots_in(y)
    assert bool(used) == bool(listed) or left.itemsize == 2
    assert np.array_equal(y.numpy(), (a @ b).astype(np.int32))


def test_weights_of_half_the_range_are_exact():
    a, b = extremes(dtypes.u8, 13, 67), extremes(dtypes.i8, 67, 35).clip(-64, 64)
    y = Tensor(a, dtypes.u8).int() @ Tensor(b, dtypes.i8).maximum(-64).minimum(64).int()
    used, listed = dots_in(y)
    assert (Op.DOT_SATURATING in used) == (Op.DOT_SATURATING in listed)
    assert np.array_equal(y.numpy(), a @ b)


def test_a_sum_that_is_asked_for_in_i32_wraps():
    x = extremes(dtypes.i32, 5, 77)
    y = Tensor(x, dtypes.i32).sum(1, dtype=dtypes.i32)
    assert y.dtype is dtypes.i32 and np.array_equal(y.numpy(), x.sum(1).astype(np.int32))


def test_a_padded_convolution_with_a_zero_point_is_exact():
    x, w = extremes(dtypes.u8, 2, 5, 6, 7), extremes(dtypes.i8, 9, 5, 3, 3)
    centred = Tensor(x, dtypes.u8).int() - Tensor([255], dtypes.u8).int()
    y = centred.conv2d(Tensor(w, dtypes.i8).int(), padding=1)
    padded = np.pad(x - 255, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    assert np.array_equal(y.numpy(), np.einsum("nchwij,ocij->nohw", windows, w))


def test_a_renderer_that_lists_no_dot_meets_none():
    y = Tensor(extremes(dtypes.u8, 8, 8), dtypes.u8).int()
    with uop_ir.options(renderer=lambda plan, context: ""):
        assert dots_in(y @ y.T) == (set(), set())


@pytest.mark.parametrize("axis", range(3))
def test_a_size_that_changes_leaves_its_padding_out(axis):
    for size in (21, 26, 19):
        m, k, n = (size if place == axis else 12 for place in range(3))
        a, b = extremes(dtypes.u8, m, k), extremes(dtypes.i8, k, n)
        y = (Tensor(a, dtypes.u8).int() - 3) @ Tensor(b, dtypes.i8).int()
        assert np.array_equal(y.numpy(), (a - 3) @ b)
