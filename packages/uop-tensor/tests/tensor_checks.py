"""Small helpers for the tests of tensors.

An error may come when the graph is built or when it is read, so each `raises` block does both.
"""

import contextlib
from unittest import mock

import numpy as np
import pytest

import uop_ir
from uop_tensor import Tensor
from uop_tensor.engine import run
from uop_tensor.engine.cache import Cache

nan, inf = float("nan"), float("inf")
INT_MIN, INT_MAX = -(2**31), 2**31 - 1
BAD_AXIS = (ValueError, IndexError)  # NumPy's AxisError is both; torch raises IndexError


def same(t, want):
    assert t.shape == np.shape(want)
    np.testing.assert_array_equal(t.numpy(), want)


def close(t, want, rtol=1e-5, atol=0.0):
    assert t.shape == np.shape(want)
    np.testing.assert_allclose(t.numpy(), want, rtol=rtol, atol=atol)


def param(v):
    return Tensor(v, requires_grad=True)


def grad(f, v):
    w = param(v)
    f(w).sum().backward([w])
    return w.grad


def ones(*shape):
    return Tensor(np.ones(shape, np.float32))


def grid():
    return Tensor([[0.0, 1.0, 2.0], [3.0, 4.0, 5.0]])


def together(expected):
    """Compare several tensors with their values, all computed by one plan."""
    Tensor.realize_all(*expected)
    for t, want in expected.items():
        same(t, want)


@contextlib.contextmanager
def compiles():
    """A list of what is compiled inside the block."""
    built, real = [], uop_ir.compile
    with mock.patch.object(
        uop_ir, "compile", lambda *a, **k: built.append(real(*a, **k)) or built[-1]
    ):
        yield built


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    """Each test starts, and `forget()` starts again, as a process that has seen no shape."""

    def forget():
        monkeypatch.setattr(run, "families", Cache(256))
        monkeypatch.setattr(run.steps, "variants", Cache(256))

    forget()
    return forget
