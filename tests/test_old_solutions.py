"""The lab solutions of an earlier release run programs whose features came after them.

Each is read from the repository's history, swapped in, and held to the results of our own stage.
"""

import functools
import subprocess
from pathlib import Path

import numpy as np
import pytest

import uop_ir
from uop_ir.course.lab import FUNCTIONS
from uop_ir.driver.compiled import OBSERVERS
from uop_tensor import Tensor, dtypes, jit, nn, no_grad, scan

RELEASE = "7bc10a2"
KINDS = ["autodiff", "expander", "simplifier", "kernelizer", "renderer", "runtime"]


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def changing_sizes():
    w = Tensor(normal(3, 2), requires_grad=True)

    @jit
    def step(x):
        w.grad = None
        y = (x @ w).softmax(0)
        (y.flip(0) * y).mean().backward()
        return y.flatten(), w.grad

    ran = []
    OBSERVERS.append(lambda compiled, _: ran.append(compiled))
    try:
        for n in (5, 7, 8, 6):
            yield from step(Tensor(normal(n, 3)))
    finally:
        OBSERVERS.pop()
    assert ran[-1] is ran[-2], "the last sizes should share a padded plan"
    for n in (2, 3, 4):
        x = Tensor(normal(6, 2))
        yield x[Tensor(np.arange(6) < n)].floor().sum(0)


def scans():
    w = Tensor(normal(3, 3), requires_grad=True)
    xs = Tensor(normal(9, 3), requires_grad=True)
    last, states = scan(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs)
    (last.sum() + states.square().mean()).backward()
    Tensor.realize_all(states, w.grad, xs.grad)
    yield from (states, w.grad, xs.grad)


def updates_in_place():
    cache, w = Tensor(normal(2048, 16)), Tensor(normal(16, 1024), requires_grad=True)
    optimizer = nn.SGD([w], lr=0.1, momentum=0.9)

    @jit
    def step(row, position):
        with no_grad():
            cache.assign(cache.update_slice(row, position))
        loss = (cache[:4] @ w).sigmoid().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss)
        return loss

    for position in range(3):
        held = cache.detach() if position == 2 else Tensor(0)
        yield step(Tensor(normal(1, 16) + position), Tensor(position))
        yield held
    with pytest.raises(IndexError):
        step(Tensor(normal(1, 16)), Tensor(2048)).realize()
    yield from (cache, w)


def narrow_integers():
    codes = Tensor(np.array([[-128, 127, -1], [5, 100, -77]], np.int8), dtypes.i8)
    w = Tensor([1.0, 2.0, 3.0], requires_grad=True)
    ((codes * 3).float() * w).exp2().clip(0, 9).sum().backward()
    Tensor.manual_seed(0)
    layer = nn.Linear(32, 4)
    found = [codes * 3, codes.cast(dtypes.u16) + 7, codes.cast(dtypes.i16) * 300 >> 2, w.grad]
    found.append(nn.quantize(layer, bits=4)(Tensor(normal(2, 32))))
    Tensor.realize_all(*found)
    yield from found


def results_of(program):
    return [np.array(tensor.numpy()) for tensor in program()]


expected_of = functools.cache(results_of)


def old_solution(kind):
    command = ["git", "show", f"{RELEASE}:examples/labs/my_{kind}.py"]
    try:
        source = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"this copy of the repository lacks the commit {RELEASE}")
    exec(source, names := {"__name__": f"my_{kind}"})
    return names[FUNCTIONS[kind]]


@pytest.mark.parametrize("program", [changing_sizes, scans, updates_in_place, narrow_integers])
@pytest.mark.parametrize("kind", KINDS)
def test_an_old_solution_runs_a_new_program(kind, program):
    solution, calls = old_solution(kind), []

    @functools.wraps(solution)
    def counted(*given):
        calls.append(kind)
        return solution(*given)

    with uop_ir.options(**{kind: counted}):
        found = results_of(program)
    assert calls
    for got, right in zip(found, expected_of(program), strict=True):
        assert (got.dtype, got.shape) == (right.dtype, right.shape)
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16], ids=str)
def test_an_old_autodiff_adds_up_the_gradients_of_a_16_bit_value(dtype):
    x = Tensor([1.0, 2.0], dtype, requires_grad=True)
    with uop_ir.options(autodiff=old_solution("autodiff")):
        (x.flip(0).float() * Tensor([3.0, 5.0]) + x.float()).sum().backward()
        assert x.grad.tolist() == [6.0, 4.0]
