"""Random Python loops, with their gradients, mean the same before and after they are rolled up."""

import random

import numpy as np
import pytest

import uop_ir
from uop_ir import Op, toposort
from uop_ir.lower.slices import join_slices
from uop_ir.lower.updates import join_updates
from uop_ir.repeats.roll import roll_loops
from uop_tensor import Tensor, grad

# Each takes two values of shape (2, 3), the weights, and the number of the step.
OPS = [
    lambda a, b, w, t: a @ w + b,
    lambda a, b, w, t: a @ w.T,
    lambda a, b, w, t: a * b,
    lambda a, b, w, t: a - b * (t % 3),
    lambda a, b, w, t: a + b * 0.1 * t,
    lambda a, b, w, t: a.relu() + w[t % 3],
    lambda a, b, w, t: (a > b).where(a, -b),
    lambda a, b, w, t: a.flip(1) - b.sum(0),
    lambda a, b, w, t: a.detach() + b,
    lambda a, b, w, t: Tensor.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b, w, t: a.update_slice(b[:1], t % 2),
    lambda a, b, w, t: w[Tensor([t % 3, 1])] + a,
    lambda a, b, w, t: a if t == 4 else a @ w,
]


def program(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    steps = draw.choice([9, 12, 17, 35])
    shapes = [(2 * steps + 2, 2, 3), (2, steps + 2, 3), (3, 3)]
    leaves = [Tensor(numbers.standard_normal(s) * 0.5, requires_grad=True) for s in shapes]
    xs, across, w = leaves
    body = [(draw.choice(OPS), draw.random(), draw.random()) for _ in range(draw.randint(1, 4))]
    stride, lag, weight = draw.choice([1, 1, 2]), draw.choice([1, 1, 2]), draw.choice([0, 1, 1])
    order = list(range(steps))[:: draw.choice([1, -1])]
    states, filled, total = [xs[0], xs[1]], draw.choice([xs[: steps + 1], xs[: steps + 1] * 0]), 0
    for t in order:
        values = [xs[stride * t], across[:, t + 1], filled[t], states[-lag], states[-1]]
        for op, i, j in body:
            values.append(op(values[int(i**0.5 * len(values))], values[int(j * len(values))], w, t))
        states.append(h := (values[-1] @ w if weight else values[-1]).clamp(-2, 2))
        filled, total = filled.update_slice(h[None], t + 1), total + (h * values[-2]).sum()
    joined = Tensor.cat(states[draw.randint(0, 3) :], draw.randint(0, 1))
    results = [x for x in (total, filled, joined, states[steps // 2]) if draw.random() < 0.5] + [h]
    loss = sum(x.square().mean() for x in results)
    return [x.uop for x in (*results, *grad(loss, leaves, allow_unused=True)) if x is not None]


def check(seed):
    """Gives the number of loops that were found."""
    written, context = uop_ir.inline_calls(program(seed)), uop_ir.Context("exact")
    joined, expected = join_slices(join_updates(written)), uop_ir.evaluate(written, context)
    for found, right in zip(
        uop_ir.evaluate(roll_loops(joined, False), context), expected, strict=True
    ):
        assert found.tobytes() == right.tobytes()
    reordered = roll_loops(joined, True)
    for found, right in zip(uop_ir.evaluate(reordered, context), expected, strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-4, atol=1e-5 * abs(right).max())
    return sum(u.op is Op.REPEAT for u in toposort(reordered))


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 60), marks=pytest.mark.slow)])
def test_rolling_keeps_exact_bits_and_reordering_only_rounds_differently(seeds):
    assert sum(map(check, seeds)) >= len(seeds)
