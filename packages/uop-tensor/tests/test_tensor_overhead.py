"""What a call and a step cost in Python, counted in function calls."""

import sys

import numpy as np
import pytest

from uop_tensor import Tensor, jit, nn


def python_calls(run):
    for _ in range(3):
        run()
    counts = []
    for _ in range(3):  # now and then, a call also counts the cores
        calls, outer = [], sys.getprofile()
        sys.setprofile(lambda frame, event, _, calls=calls: event == "call" and calls.append(1))
        try:
            run()
        finally:
            sys.setprofile(outer)
        counts.append(len(calls))
    return min(counts)


def test_a_jitted_call_does_little():
    x, add = Tensor([1.0] * 16), jit(lambda a, b: a + b)
    assert python_calls(lambda: add(x, x)) <= 22


def test_guards_cost_no_python_call_for_each_layer():
    def cost(depth):
        layers = [nn.Linear(2, 2) for _ in range(depth)]
        x, forward = Tensor([[1.0, 2.0]]), jit(lambda x: nn.Sequential(*layers)(x).detach())
        return python_calls(lambda: forward(x))

    assert cost(4) == cost(1)


@pytest.mark.parametrize(("compiler", "most"), [(jit, 155), (lambda step: step, 600)])
def test_a_training_step_does_little(compiler, most):
    model = nn.Sequential(nn.Linear(3, 4), Tensor.relu, nn.Linear(4, 2))
    opt, x, y = nn.AdamW(nn.parameters(model)), np.ones((2, 3), np.float32), np.array([0, 1])

    @compiler
    def step(x, y):
        loss = model(x).cross_entropy(y)
        opt.zero_grad()
        loss.backward()
        opt.step(loss)
        return loss

    assert python_calls(lambda: step(Tensor(x), Tensor(y)).item()) <= most
