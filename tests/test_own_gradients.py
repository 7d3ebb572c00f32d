"""A gradient of the user's own, with a student's autodiff stage in place of ours."""

from pathlib import Path

import pytest

import uop_ir
from uop_tensor import Function, Tensor, jit

LABS = Path(__file__).resolve().parent.parent / "examples" / "labs"


class Clipped(Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, g):
        return g.clip(-2, 2)


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
def test_a_students_autodiff_meets_no_new_op(wrap, monkeypatch):
    monkeypatch.syspath_prepend(LABS)
    w = Tensor([0.5, 3.0], requires_grad=True)

    def step(gradient):
        h = Clipped.apply(Clipped.apply(w * w) * w)
        h[:1] = h[:1] * 0.5
        h.backward(gradient=gradient)

    with uop_ir.options(autodiff="my_autodiff:gradients"):
        wrap(step)(Tensor([2.0, 10.0]))
    assert w.grad.tolist() == [3 * 0.5**2, 2 * 3**2 + 2 * 2 * 3]
