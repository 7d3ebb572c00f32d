"""Attention over a cache costs by the part that is filled, and gives what the whole mask does."""

import numpy as np
import pytest
from plan_counts import data

import uop_ir
from uop_ir.driver import compiled
from uop_ir.interpreter import plans
from uop_tensor import Tensor, jit, plan
from uop_tensor.engine import run
from uop_tensor.engine.cache import Cache

INF = float("inf")


def fused(q, k, v, visible):
    return q.scaled_dot_product_attention(k, v, visible)


def filled(q, k, v, visible):
    return ((q @ k.transpose(-1, -2)).masked_fill(~visible, -INF) / 8**0.5).softmax(-1) @ v


def added(q, k, v, visible):
    return (q @ k.transpose(-1, -2) * 8**-0.5 + visible.where(0.0, -INF)).softmax(-1) @ v


def rows(at):
    return at + Tensor.arange(3)[:, None]


# Each gives a mask for three queries, from the places of the keys and a position.
MASKS = {
    "up to": lambda j, at: j <= at,
    "below": lambda j, at: j < at + 1,
    "causal": lambda j, at: j <= rows(at),
    "a window": lambda j, at: (rows(at) >= j) & (j > rows(at) - 9),
    "a batch": lambda j, at: j <= at,
}
OTHER_MASKS = {
    "from": lambda j, at: j >= at,
    "all but": lambda j, at: j != at,
    "either end": lambda j, at: (j <= at) | (j > 90),
    "backwards": lambda j, at: j.flip(0) <= at,
    "nowhere": lambda j, at: j < at - 50,
    "wrapping": lambda j, at: j <= rows(at + (2**31 - 2)),
}


def position(mask, at):
    return Tensor([[[at]], [[at // 2]]] if mask == "a batch" else at)


def expected(q, k, v, visible):
    scores = q.numpy().astype(float) @ k.numpy().swapaxes(-1, -2) / 8**0.5
    weights = np.exp(scores) * visible.numpy()
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v.numpy()


@pytest.fixture
def forget(monkeypatch):
    """Start again as a process that has seen no shape, so that the next one is not padded."""

    def forget():
        monkeypatch.setattr(run, "families", Cache(256))
        monkeypatch.setattr(run.steps, "variants", Cache(256))

    return forget


@pytest.fixture
def stores_of(monkeypatch):
    """Counts the floats that an action's plans store, by running them in the interpreter too."""
    stores, translate = [], plans._Translation._store

    def counting(self, node):
        store = translate(self, node)
        return (lambda: stores.append(store())) if node.src[1].dtype.is_float else store

    def interpret(program, buffers):
        assert plans.interpret_plan(program.plan, [*map(np.copy, buffers)], program.context) == -1

    def count(action):
        stores.clear()
        with monkeypatch.context() as patch:
            patch.setattr(plans._Translation, "_store", counting)
            patch.setattr(compiled, "OBSERVERS", [interpret])
            action()
        return len(stores)

    return count


@pytest.mark.parametrize(
    ("attend", "mask"), [*((fused, mask) for mask in MASKS), (filled, "causal"), (added, "up to")]
)
def test_attention_costs_by_the_part_that_is_visible(attend, mask, stores_of, forget):
    def work(capacity):
        forget()
        q, k, v = data(2, 3, 8), data(2, capacity, 8), data(2, capacity, 8).flip(1).realize()
        places = Tensor.arange(capacity)
        step = jit(lambda at: attend(q, k, v, MASKS[mask](Tensor.arange(capacity), at)))
        for at in (position(mask, at) for at in (0, 15, 16, 63, 64, 300, capacity - 1, 10**6)):
            wanted = expected(q, k, v, MASKS[mask](places, at))
            np.testing.assert_allclose(step(at).numpy(), wanted, atol=1e-5)
        return stores_of(lambda: step(position(mask, 20)))

    assert work(8192) <= 1.1 * work(512)


@pytest.mark.parametrize("mask", OTHER_MASKS)
def test_other_masks_hide_no_more_than_they_say(mask):
    q, k, v = data(2, 3, 8), data(2, 100, 8), data(2, 100, 8).flip(1).realize()
    step = jit(lambda at: fused(q, k, v, OTHER_MASKS[mask](Tensor.arange(100), at)))
    for at in map(Tensor, (0, 40, 99)):
        wanted = expected(q, k, v, OTHER_MASKS[mask](Tensor.arange(100), at))
        np.testing.assert_allclose(step(at).numpy(), wanted, atol=1e-5)


def test_a_prompt_at_any_position_skips_what_is_above_its_diagonal(forget):
    def mask(at):
        return Tensor.arange(256) <= Tensor(at) + Tensor.arange(256)[:, None]

    forget()
    q, k, v = data(1, 256, 8), data(1, 256, 8), data(1, 256, 8).flip(1).realize()
    for at in (0, 37, -100, 300, -(2**31), 2**31 - 100):
        wanted = expected(q, k, v, mask(at))
        np.testing.assert_allclose(fused(q, k, v, mask(at)).numpy(), wanted, atol=1e-5)
    # Some loop's count comes from both the position and the tile's number.
    (tiles,) = plan(fused(q, k, v, mask(5))).kernels[0].body
    loops = [u for u in uop_ir.toposort([tiles]) if u.op is uop_ir.Op.RANGE]
    counts = [uop_ir.toposort(loop.src) for loop in loops]
    assert any(tiles.src[-1] in c and any(u.op is uop_ir.Op.LOAD for u in c) for c in counts)


def test_a_token_costs_the_same_whatever_the_capacity(stores_of, forget):
    def work(capacity):
        forget()
        keys, values, at = Tensor.zeros(2, capacity, 8), Tensor.zeros(2, capacity, 8), Tensor(20)

        @jit
        def step(q, row):
            keys.assign(keys.update_slice(row, at, 1))
            values.assign(values.update_slice(row, at, 1))
            visible = Tensor.arange(capacity) <= at
            at.assign(at + 1)
            return q.scaled_dot_product_attention(keys, values, visible, enable_gqa=True)

        q, row = data(6, 1, 8), data(2, 1, 8)
        return step(q, row).tolist(), stores_of(lambda: step(q, row))

    (small, few), (large, many) = work(512), work(8192)
    assert small == large and many <= 1.1 * few


@pytest.mark.parametrize(("queries", "capacity"), [(1, 100), (1, 9001), (37, 2000)])
def test_stopping_changes_no_bit(queries, capacity, forget):
    def mask(at):
        return Tensor.arange(capacity) <= Tensor(at) + Tensor.arange(queries)[:, None]

    forget()
    q, k = data(2, queries, 8), data(2, capacity, 8)
    for at in (0, 21, capacity // 2 + 3, capacity - 2):
        assert fused(q, k, k, mask(at)).tolist() == fused(q, k, k, mask(at).realize()).tolist()


@pytest.mark.parametrize("causal", [False, True])
def test_a_padded_plan_gives_the_bits_of_the_true_sizes(causal, forget):
    def attend(queries, capacity):
        q, k = data(2, queries, 8), data(2, capacity, 8)
        visible = Tensor.arange(capacity) <= Tensor(2030) + Tensor.arange(queries)[:, None]
        return q.scaled_dot_product_attention(k, k, None if causal else visible, causal).tolist()

    forget()
    alone = attend(37, 5000)
    forget()
    attend(20, 3000)
    assert attend(37, 5000) == alone


def test_masked_weights_and_gradients_are_whole():
    def results(numerics):
        q, k, v = (data(2, n, 8, requires_grad=True) for n in (3, 100, 100))
        visible = Tensor.arange(100) <= rows(Tensor(40))
        with uop_ir.options(numerics=numerics):
            weights = (q @ k.transpose(-1, -2)).masked_fill(~visible, -INF).softmax(-1)
            (weights @ v).square().sum().backward()
            found = weights, q.grad, k.grad, v.grad
            return Tensor.cat([x.flatten() for x in found]).numpy()

    np.testing.assert_allclose(results("fast"), results("exact"), atol=1e-4)


def test_exact_numerics_skip_nothing():
    q, k, v = data(2, 3, 8), data(2, 100, 8), data(2, 100, 8)
    v[:, 99] = INF
    with uop_ir.options(numerics="exact"):
        assert fused(q, k, v, Tensor.arange(100) <= Tensor(40)).isnan().all()
