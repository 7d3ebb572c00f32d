"""Branches, loops, recurrent layers, and models whose shapes depend on their data."""

import numpy as np
import pytest
from onnx_models import arrays, check, compiled_graphs, load, normal, proto

import uop_ir
from uop_tensor import JitError, Tensor, jit

BRANCH = """(float[2] x) => (float[?] y) <float zero = {0}> {
    total = ReduceSum<keepdims = 0>(x)
    positive = Greater(total, zero)
    y = If(positive) <then_branch = t () => (float[?] p) <float[2] w = {2, 3}> { p = Mul(x, w) },
                      else_branch = e () => (float[?] q) <float[2] w = {5, 7}> { q = %s(x, w) }>
}"""


def test_a_branch_follows_the_data_and_has_weights_of_its_own():
    model = load(BRANCH % "Concat<axis = 0>")
    assert model([1.0, 1]).tolist() == [2, 3] and model([-1.0, 0]).tolist() == [-1, 0, 5, 7]
    model([4.0, 5]).sum().backward()
    taken, other = model.weights.values()
    assert taken.grad.tolist() == [4, 5] and other.grad is None
    with pytest.raises(JitError, match=r"node 2 \(If\) needs the numbers of a tensor"):
        jit(model)(Tensor([1.0, 1]))


def test_under_jit_branches_of_one_shape_are_both_computed():
    model = jit(load(BRANCH % "Add"))
    assert [model(Tensor([x, x])).tolist() for x in (1.0, -1.0)] == [[2, 3], [4, 6]]


COUNTED = """(float[2] x) => (float[2] y, float[?, 2] all) <bool go = {1}> {
    y, all = Loop(n, go, x) <body = b (int64 k, bool c, float[2] h)
            => (bool d, float[2] next, float[2] row) {
        d = Identity(c)
        f = Cast<to = 1>(k)
        scaled = Mul(h, w)
        row = Add(scaled, f)
        next = Tanh(row)
    }>
}"""


def by_hand(x, w, n):
    rows = []
    for k in range(n):
        rows.append(x * w + k)
        x = np.tanh(rows[-1])
    return x, np.array(rows, np.float32).reshape(n, 2)


@pytest.mark.parametrize("n", [0, 2, 50])
def test_a_counted_loop(n):
    x, w = normal(2), np.float32([0.5, -3])
    results = jit(load(COUNTED, n=np.int64(n), w=w))(x)
    for got, want in zip(arrays(results), by_hand(x, w, n), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, strict=True)


def test_the_body_of_a_long_loop_is_compiled_once(monkeypatch):
    graphs = compiled_graphs(monkeypatch)
    load(COUNTED.replace("Tanh", "Sin"), n=np.int64(1000), w=normal(2))(normal(2))
    assert 0 < max(len(uop_ir.toposort(graph.roots)) for graph in graphs) < 200


def test_a_loop_ends_when_its_data_says_and_its_state_may_grow():
    text = """(int64[1] n) => (int64[1] last, int64[?] path)
            <bool go = {1}, int64[1] one = {1}, int64[1] two = {2}> {
        last, path = Loop("", go, n, n) <body = b (int64 k, bool c, int64[1] m, int64[?] p)
                => (bool d, int64[1] half, int64[?] q) {
            half = Div(m, two)
            q = Concat<axis = 0>(p, half)
            d = Greater(half, one)
        }>
    }"""
    model = load(text)
    assert [model([n]).path.tolist() for n in (20, 3)] == [[20, 10, 5, 2, 1], [3, 1]]


@pytest.mark.parametrize("length", [3, 9])
def test_scan_along_another_axis_and_backwards(length):
    text = """(float[2] start, float[2, n] xs) => (float[2] total, float[2, n] sums) {
        total, sums = Scan(start, xs) <num_scan_inputs = 1,
            scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = b (float[2] s, float[2] x) => (t, u) { t = Add(s, x) u = Identity(t) }>
    }"""
    xs = np.arange(2 * length, dtype=np.float32).reshape(2, length)
    total, sums = arrays(load(text)([0.0, 0], xs))
    assert total.tolist() == xs.sum(1).tolist()
    assert sums.tolist() == xs[:, ::-1].cumsum(1)[:, ::-1].tolist()


@pytest.mark.parametrize(("op", "gates"), [("LSTM<", 4), ("GRU<linear_before_reset = 1, ", 3)])
def test_each_sequence_of_a_batch_stops_at_its_own_length(op, gates):
    text = f"""(float[t, n, 3] x, int32[n] lengths) => (float[t, 2, n, 2] y, float[2, n, 2] h) {{
        y, h = {op}hidden_size = 2, direction = "bidirectional">(x, w, r, b, %s)
    }}"""
    weights = {
        "w": normal(2, 2 * gates, 3),
        "r": normal(2, 2 * gates, 2),
        "b": normal(2, 4 * gates),
    }
    x, lengths = normal(5, 2, 3), np.int32([5, 3])
    y, h = arrays(load(text % "lengths", **weights)(x, lengths))
    alone = x[:3, 1:], lengths[1:]
    want = check(proto(text % '""', **weights), *alone)(*alone)
    np.testing.assert_allclose(y[:3, :, 1:], want.y.numpy(), atol=1e-6)
    np.testing.assert_allclose(h[:, 1:], want.h.numpy(), atol=1e-6)
    assert not y[3:, :, 1].any() and y[3:, :, 0].all()


def test_a_shape_that_depends_on_data_and_sequences_inside():
    text = """(float[n, 2] x) => (float[?, 2] y) <int64 one = {1}, float zero = {0}> {
        squashed = Tanh(x)
        columns = SplitToSequence<axis = 1, keepdims = 0>(squashed)
        second = SequenceAt(columns, one)
        kept = Greater(second, zero)
        y = Compress<axis = 0>(squashed, kept)
    }"""
    model = load(text)
    for x in (normal(6, 2), -abs(normal(6, 2))):
        np.testing.assert_allclose(
            model(x).numpy(), np.tanh(x[x[:, 1] > 0]), rtol=1e-6, strict=True
        )
