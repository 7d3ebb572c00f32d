"""A Python loop over time steps: the driver rolls it up, so neither its work nor its code explodes.

The interpreter takes each graph as it was written, and is the reference.
"""

import numpy as np
import pytest
from plan_counts import code_size, data, operations

import uop_ir
from uop_ir import Op
from uop_tensor import Tensor, grad, nn, plan, scan
from uop_tensor.engine.realize import commit


def normal(*shape, seed=0):
    return Tensor(np.random.default_rng(seed).standard_normal(shape) * 0.4, requires_grad=True)


def lstm(steps):
    cell, xs, state, outputs = nn.LSTMCell(4, 8), normal(steps, 3, 4), None, []
    for x in xs:
        state = cell(x, state)
        outputs.append(state[0])
    return Tensor.stack(outputs).square().sum(), [xs, *nn.parameters(cell)]


def two_layers_and_a_loss_in_each_step(steps):
    table, u, v, w, head = (normal(6, 6, seed=k) for k in range(5))
    ids = Tensor(np.arange(3 * steps + 3).reshape(3, -1) * 7 % 6)
    a, b, loss = Tensor.zeros(3, 6), Tensor.zeros(3, 6), 0
    for t in range(steps):
        a = (table[ids[:, t]] + a @ u).tanh()
        b = (a @ v + b @ w).tanh()
        loss = loss + (b @ head).cross_entropy(ids[:, t + 1])
    return loss, [table, u, v, w, head]


def both_directions_without_a_batch(steps):
    xs, w = normal(steps, 5), normal(5, 5, seed=1)

    def run(order):
        h = Tensor.ones(5)
        return {t: (h := (xs[t] + w @ h).tanh()) for t in order}

    ahead, behind = run(range(steps)), run(reversed(range(steps)))
    rows = [(ahead[t] * behind[t])[:, None] for t in range(steps)]
    return Tensor.cat(rows, 1).cumsum(1).square().sum(), [xs, w]


def a_simulation_that_reads_the_time(steps):
    x, v, stiffness = normal(4), normal(4, seed=1), normal(4, 4, seed=2)
    start = x
    for t in range(steps):
        x, v = x + 0.1 * v, v - 0.1 * (stiffness @ x).sin() + 0.01 * (Tensor.arange(4) == t)
    return x.square().sum(), [start, stiffness]


def overlapping_windows(steps):
    signal, w = normal(2, steps + 3), normal(4, 3, seed=1)
    rows = [(signal[:, t : t + 4] @ w).tanh() for t in range(steps)]
    return Tensor.stack(rows, 1).cumsum(1).square().sum(), [signal, w]


def discounted_returns(steps):
    rewards, total, returns = normal(4 * steps, 2), 0, []
    for t in reversed(range(4 * steps)):
        returns.insert(0, total := rewards[t] + 0.9 * total)
    return Tensor.stack(returns).square().sum(), [rewards]


def separate_inputs_and_dropout(steps):
    w, h = normal(8, 8), Tensor.zeros(3, 8)
    for t in range(steps):
        h = (normal(3, 8, seed=t).detach() + h.dropout(0.2, training=True) @ w).tanh()
    return h.sum(), [w]


def a_state_that_is_reset(steps):
    xs, w, h, loss = normal(steps, 2, 4), normal(4, 4, seed=1), Tensor.zeros(2, 4), 0
    for t, x in enumerate(xs):
        h = (x + (h * 0.5 if t == 2 else h) @ w).tanh()
        loss = loss + h.sum() * (t + 0.5)
    return loss, [xs, w]


def scattered_tiles(steps):
    x = normal(steps, 3, 9)
    tiles = [x[t * 5 % steps : t * 5 % steps + 1, :, t % 7 : t % 7 + 2] for t in range(2 * steps)]
    return sum(tile.sin().sum() * k for k, tile in enumerate(tiles)), [x]


def filled_row_by_row(steps):
    xs, w, out = normal(steps, 3, 8), normal(8, 8, seed=1), Tensor.zeros(steps + 2, 3, 8)
    for t in range(steps):
        out = out.update_slice((xs[t] + out[t] @ w).tanh()[None], t + 1)
    return out.square().sum(), [xs, w]


def rows_written_twice_and_read_between(steps):
    start, row, seen = normal(3, 4 * steps), normal(3, 2, seed=1), 0
    out = start
    for t in range(2 * steps):
        out = out.update_slice(row * t, t * 3 % (steps + 2) * 2, 1)
        seen = seen + out[1:, t].sin().sum() + out[:, 2 * t : 2 * t + 2].square().sum()
    return (out * start).sum() + seen, [start, row]


def runge_kutta(steps):
    y, w = normal(3, 4), normal(4, 4, seed=1)
    for _ in range(steps):
        slopes = [(y @ w).tanh()]
        for size in (0.05, 0.05, 0.1):
            slopes.append(((y + size * slopes[-1]) @ w).tanh())
        y = y + (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]) / 60
    return y.square().sum(), [w]


REGULAR = [lstm, two_layers_and_a_loss_in_each_step, both_directions_without_a_batch]
REGULAR += [a_simulation_that_reads_the_time, overlapping_windows, discounted_returns]
REGULAR += [filled_row_by_row, runge_kutta]
# The first takes two turns for each rolled step. The other is not rolled, and so is kept short.
LENGTHS = {a_simulation_that_reads_the_time: 20, rows_written_twice_and_read_between: 5}


def results_of(program, steps):
    loss, params = program(steps)
    return [loss, *grad(loss, params)]


@pytest.mark.parametrize(
    "program, numerics",
    [(f, "fast") for f in (*REGULAR, separate_inputs_and_dropout, a_state_that_is_reset)]
    + [(f, "exact") for f in (both_directions_without_a_batch, filled_row_by_row)]
    + [(f, "exact") for f in (scattered_tiles, rows_written_twice_and_read_between)],
)
def test_the_results_are_those_of_the_steps_as_written(program, numerics):
    with uop_ir.options(numerics=numerics):
        found = results_of(program, LENGTHS.get(program, 14))
        expected = uop_ir.evaluate([x.uop for x in found], uop_ir.Context(numerics))
        notes = " ".join(f"{k.name} {k.note.ops}" for k in plan(*found).kernels)
        commit([], found)
    assert any(name in notes for name in ("repeat", "scatter", "cat"))
    for compiled, right in zip(found, expected, strict=True):
        if numerics == "exact":
            assert compiled.numpy().tobytes() == right.tobytes()
        np.testing.assert_allclose(compiled.numpy(), right, rtol=1e-4, atol=1e-5 * abs(right).max())


@pytest.mark.parametrize(
    "program", [lstm, *(pytest.param(f, marks=pytest.mark.slow) for f in REGULAR[1:])]
)
def test_code_does_not_grow_with_the_steps(program):
    short, long = (plan(*results_of(program, steps)) for steps in (20, 50))
    assert code_size(long) <= 1.3 * code_size(short)
    assert operations(long) <= 4 * operations(short)


def test_a_fault_in_a_rolled_step_is_reported():
    table, h = normal(5, 4), Tensor.zeros(4)
    for i in Tensor([0, 1, 2, 3, 4, 0, 1, 9, 3, 4, 0, 1]):
        h = (table[i] + h.softmax(0)).tanh()
    assert any(kernel.name.startswith("repeat") for kernel in plan(h).kernels)
    with pytest.raises(IndexError, match="it is 9"):
        h.numpy()


def test_a_fault_in_a_row_that_is_written_and_never_read_is_reported():
    table, out = normal(5, 4), Tensor.zeros(12, 4)
    for t, i in enumerate(Tensor([0, 1, 2, 3, 4, 0, 1, 9, 3, 4, 0, 1])):
        out = out.update_slice(table[i][None], t)
    out = out[2]
    with pytest.raises(IndexError):
        out.numpy()


def test_the_layers_of_a_deep_model_and_a_fusing_chain_are_left_alone():
    x = y = data(64, 1024)
    for _ in range(40):
        y = y * y + 0.25
    deep = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))(x[:, :32])
    assert not any(kernel.name.startswith("repeat") for kernel in plan(y, deep).kernels)


def test_the_gradient_through_every_row_of_a_tensor_is_linear_work():
    def work(n):
        x = data(n, 64, requires_grad=True)
        Tensor.stack([row.tanh() for row in x.unbind(0)]).sum().backward()
        return operations(plan(x.grad))

    assert work(200) <= 15 * work(20)


def test_the_gradient_through_slices_in_no_order_is_linear_work():
    short, long = (operations(plan(results_of(scattered_tiles, n)[1])) for n in (22, 66))
    assert long <= 4.5 * short


def test_the_steps_of_an_unrolled_recurrence_share_their_code():
    cell, embed = nn.Linear(64, 64), nn.Linear(8, 64)

    def size(steps):
        h, xs, outputs = Tensor.zeros(32, 64), embed(data(steps, 32, 8)), []
        for t in range(steps):
            outputs.append(h := (xs[t] + cell(h)).tanh())
        params = nn.parameters([cell, embed])
        for p in params:
            p.grad = None
        Tensor.stack(outputs).square().mean().backward()
        return code_size(plan(*[p.grad for p in params]))

    assert size(100) <= 3 * size(10)


def test_a_scan_patches_its_carry_in_place():
    def decode(n):
        def step(cache, t):
            before = cache[t]
            cache = cache.update_slice((before + cache[(t + 1) % n])[None].sin(), (t + 1) % n)
            return cache, before - cache[t * 3 % n]

        return scan(step, data(n, 16), Tensor.arange(n))

    assert operations(plan(*decode(200))) <= 15 * operations(plan(*decode(20)))
    found = decode(9)
    expected = uop_ir.evaluate([x.uop for x in found], uop_ir.Context("fast"))
    commit([], list(found))
    for compiled, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(compiled.numpy(), right, atol=1e-5)


def test_no_step_packs_the_weights_again():
    layer = nn.LSTM(8, 128)
    y = layer(data(5, 32, 8))[0]
    (loop,) = (kernel for kernel in plan(y).kernels if kernel.name.startswith("repeat"))
    stores = [u for u in uop_ir.toposort(loop.body[-1:]) if u.op is Op.STORE]
    copied = [u.src[1].src[0].src[0] for u in stores if u.src[1].op is Op.LOAD]
    assert all(x.size != layer.weight_hh_l0.size for x in copied)
    (right,) = uop_ir.evaluate([y.uop], uop_ir.Context("fast"))
    np.testing.assert_allclose(y.numpy(), right, atol=1e-5)


def test_the_steps_of_a_large_stencil_are_rolled_up():
    u = data(200, 200)
    for _ in range(40):
        p = u.pad([(1, 1), (1, 1)])
        u = (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) / 4
    assert len(plan(u).kernels) < 10
