"""The op table against NumPy, and its gradients against finite differences in float64."""

import functools

import numpy as np
import pytest
from tensor_op_table import CASES, build, is_real, run_together, value_and_gradients, weights_for

import uop_ir
from uop_tensor import Tensor, dtypes

SETUPS = [
    pytest.param(1, False, id="tuned"),
    pytest.param(0, True, id="plain-permuted"),
    pytest.param(1, True, id="tuned-permuted", marks=pytest.mark.slow),
    pytest.param(0, False, id="plain", marks=pytest.mark.slow),
]
results = {}


def result(name, setup, compute):
    if (name, setup) not in results:
        results.update({(k, setup): v for k, v in run_together(name, compute).items()})
    return results[name, setup]


def in_float64(name):
    return [x.astype(np.float64) if is_real(x) else x for x in CASES[name].arrays(name)]


def loss(name, arrays):
    y = CASES[name].numpy(*arrays)
    return (y * weights_for(np.shape(y))).sum()


@functools.cache
def finite_differences(name, step=1e-6):
    arrays, found = in_float64(name), []
    for x in filter(is_real, arrays):
        slopes = np.zeros_like(x)
        for at in np.ndindex(x.shape):
            middle = x[at]
            for sign in (1, -1):
                x[at] = middle + sign * step
                slopes[at] += sign * loss(name, arrays) / (2 * step)
            x[at] = middle
        found.append(slopes)
    return found


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("opt", "permuted"), SETUPS)
def test_value_and_gradient(name, opt, permuted):
    with uop_ir.options(opt=opt):
        got, *grads = result(name, (opt, permuted), lambda k: value_and_gradients(k, permuted))
    want = np.asarray(CASES[name].numpy(*in_float64(name)))
    assert (got.shape, got.dtype.kind) == (want.shape, want.dtype.kind)
    if is_real(want):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_array_equal(got, want)
    if CASES[name].smooth and is_real(want):
        for grad, slopes in zip(grads, finite_differences(name), strict=True):
            np.testing.assert_allclose(grad.T if permuted else grad, slopes, rtol=1e-4, atol=2e-5)


def directions(name, seed):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, x.shape) for x in in_float64(name) if is_real(x)]


def curvature(name):
    """The loss's second derivative along two directions, from the gradient of its gradient."""
    y, params = build(name, dtype=dtypes.f64)
    if not (y.requires_grad and CASES[name].smooth):
        return []
    total = (y * Tensor(weights_for(y.shape))).sum()
    for seed in (1, 2):
        total.backward(params)
        total = sum((p.grad * d).sum() for p, d in zip(params, directions(name, seed), strict=True))
        for p in params:
            p.grad = None
    return [total]


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k in CASES if CASES[k].smooth and CASES[k].inputs])
def test_gradient_of_gradient(name, step=2e-5):
    got = result(name, "second", curvature)
    if not got:
        assert not is_real(np.asarray(CASES[name].numpy(*in_float64(name)))) or name == "one_hot"
        return
    want = 0
    for a, b in [(1, 1), (1, -1), (-1, 1), (-1, -1)]:
        arrays = in_float64(name)
        moves = zip(filter(is_real, arrays), directions(name, 1), directions(name, 2), strict=True)
        for x, u, v in moves:
            x += step * (a * u + b * v)
        want += a * b * loss(name, arrays) / (4 * step**2)
    assert got[0] == pytest.approx(want, rel=1e-4, abs=2e-3)


# These are not functions of their inputs' values, and have tests of their own.
NOT_OPS = {
    *("shape", "dtype", "ndim", "numel", "size", "uop", "numpy", "item", "tolist", "from_dlpack"),
    *("realize", "realize_all", "assign", "backward", "grad", "is_leaf", "data", "dim"),
    *("requires_grad", "requires_grad_", "manual_seed", "allclose"),
    *("randn", "uniform", "rand", "randint", "kaiming", "rand_like", "randn_like"),
}


def test_every_public_op_is_in_the_table():
    used = {name for case in CASES.values() for name in case.ours.__code__.co_names}
    used |= {name for name, case in CASES.items() if "getattr" in case.ours.__code__.co_names}
    public = {name for name in dir(Tensor) if not name.startswith("_")}
    assert public - used == NOT_OPS
