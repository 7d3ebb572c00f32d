"""The tuned schedules as C, at sizes that need blocks, threads and tails, against float64."""

import numpy as np
import pytest

import uop_ir
from uop_tensor import Tensor, plan


def randn(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def causal_weights(q, k):
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    return softmax(np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf))


def conv(x, w):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w, optimize=True)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=4e-6 * np.nanmax(abs(want)))


def matmul(a, b):
    return a @ b


# Each case: our function, NumPy's if it differs, and the shapes of the inputs.
CASES = {
    "primes": (matmul, None, [(263, 1031), (1031, 277)]),
    "flat": (matmul, None, [(13, 523), (523, 1033)]),
    "deep": (matmul, None, [(11, 20011), (20011, 13)]),
    "a_transposed": (lambda a, b: a.T @ b, None, [(300, 512), (300, 139)]),
    "a_turned_in_slices": (lambda a, b: a.T @ b, None, [(1031, 263), (1031, 531)]),
    "b_transposed": (lambda a, b: a @ b.T, None, [(67, 1100), (301, 1100)]),
    "batched": (matmul, None, [(13, 29, 47), (13, 47, 19)]),
    "matrix_vector": (matmul, None, [(523, 2053), (2053,)]),
    "vector_matrix": (matmul, None, [(1021,), (1021, 4093)]),
    "conv": (lambda x, w: x.conv2d(w, padding=1), conv, [(3, 131, 13, 11), (37, 131, 3, 3)]),
    "softmax_prefetching": (Tensor.softmax, softmax, [(701, 333)]),
    "product_prefetching": (matmul, None, [(521, 19), (19, 509)]),
    "narrow_strips": (matmul, None, [(517, 1013), (1013, 301)]),
    "strips_with_epilogue": (
        lambda a, b, c: (a.T @ b.T + c) * c[0],
        None,
        [(29, 211), (83, 29), (211, 83)],
    ),
    "scaled_product": (lambda a, b: (a[:, None] * b * 0.5).sum(-1), None, [(131, 263), (77, 263)]),
    "distances": (lambda a, b: ((a[:, None] - b) ** 2).sum(-1), None, [(131, 1103), (77, 1103)]),
    "softmax_long": (Tensor.softmax, softmax, [(5, 50257)]),
    "softmax_short": (Tensor.softmax, softmax, [(10007, 11)]),
    "softmax_of_columns": (lambda x: x.T.softmax(), lambda x: softmax(x.T), [(301, 523)]),
    "column_sums": (lambda x: x.sum(0), None, [(2003, 131)]),
    "attention": (
        lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=True),
        lambda q, k, v: causal_weights(q, k) @ v,
        [(3, 211, 23), (3, 211, 23), (3, 211, 17)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_float64_with_the_same_bits_on_any_number_of_threads(name):
    ours, theirs, shapes = CASES[name]
    inputs = [randn(*shape) * (1 + k) for k, shape in enumerate(shapes)]
    results = []
    for threads in (1, 3):
        with uop_ir.options(threads=threads):
            results.append(ours(*map(Tensor, inputs)).numpy())
    close(results[0], (theirs or ours)(*(x.astype(np.float64) for x in inputs)))
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("rows", [47, 48, 49, 131])
def test_overlapping_strips_update_an_operand_once_and_in_exact_order(rows):
    a, b, c = randn(rows, 21), randn(21, 37), randn(rows, 37)
    want = np.add.accumulate(a[:, :, None] * b, axis=1)[:, -1] + c
    total = Tensor(c)
    with uop_ir.options(numerics="exact"):
        assert total.assign(Tensor(a) @ Tensor(b) + total).numpy().tobytes() == want.tobytes()


@pytest.mark.parametrize(
    "term", [lambda x, y: (-((x - y) ** 2)).exp(), lambda x, y: (x * y).tanh(), lambda x, y: x * y]
)
def test_a_long_sum_of_broadcast_operands_stays_accurate(term):
    x, y = Tensor(np.full((4100, 1), 0.1, np.float32)), Tensor(np.full((1, 30000), 3, np.float32))
    close(term(x, y).sum(1).numpy(), 30000 * term(x[:1], y[:, :1]).item())


def test_masked_blocks_are_skipped_and_nan_still_fills_its_row():
    q, k = randn(4, 200, 16), randn(4, 200, 16)[::-1]
    q[1, 5, 0] = np.nan
    scores = Tensor(q) @ Tensor(k).T / 4
    steps = Tensor.arange(200)
    weights = (steps[:, None] >= steps).where(scores, -np.inf).softmax()
    mixed = weights @ Tensor(k)
    (kernel,) = plan(weights, mixed).kernels
    counts = [u.src[0] for u in uop_ir.toposort(kernel.body) if u.op is uop_ir.Op.RANGE]
    assert any(count.op is not uop_ir.Op.CONST for count in counts)
    Tensor.realize_all(weights, mixed)
    want = causal_weights(q.astype(np.float64), k)
    close(weights.numpy(), want)
    close(mixed.numpy(), want @ k)


SEARCHED = ["a_transposed", "conv", "matrix_vector", "column_sums", "softmax_prefetching"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SEARCHED, "elementwise"])
def test_every_kind_of_kernel_is_searched_and_its_variants_have_the_same_bits(name, monkeypatch):
    f, _, shapes = CASES.get(name, (lambda x: x.T.tanh() * 3, None, [(301, 523)]))
    inputs = [Tensor(randn(*shape)) for shape in shapes]
    value, default, bodies = f(*inputs).uop, f(*inputs).numpy(), set()
    graph = uop_ir.Graph.of([x.uop for x in inputs], [value])
    for variant in (1, 4, 5, 6):

        def fastest(version, count, context, variant=variant):
            bodies.add(version(variant).body)
            return variant

        monkeypatch.setattr(uop_ir, "fastest", fastest)
        result = np.empty_like(default)
        # No plan is kept on disk for a swapped scheduler, and this one leaves everything to ours.
        with uop_ir.options(opt=2, scheduler=lambda work, context: None):
            compiled = uop_ir.compile(graph, default_numerics="fast")
        compiled.run([*(x.numpy() for x in inputs), result])
        assert result.tobytes() == default.tobytes()
    assert len(bodies) >= 3


@pytest.mark.slow
def test_search_keeps_the_bits_and_remembers_its_verdict(tmp_path, monkeypatch):
    from uop_ir.driver import stopwatch

    monkeypatch.setenv("UOP_CACHE", str(tmp_path))
    a, b = Tensor(randn(300, 257)), Tensor(randn(300, 139))
    default = (a.T @ b).numpy()
    with uop_ir.options(opt=2):
        searched = plan(a.T @ b)
        assert (a.T @ b).numpy().tobytes() == default.tobytes()
        (record,) = stopwatch.verdict_folder().iterdir()
        monkeypatch.setattr(stopwatch, "_contest", None)
        graph = uop_ir.Graph.of([a.uop, b.uop], [(a.T @ b).uop])
        remembered = uop_ir.make_plan(graph, default_numerics="fast")[0]
        assert remembered.kernels[0].body == searched.kernels[0].body
        for variant in range(1, 4):
            record.write_text(str(variant))
            result = np.empty_like(default)
            uop_ir.compile(graph, default_numerics="fast").run([a.numpy(), b.numpy(), result])
            assert result.tobytes() == default.tobytes()


def test_search_keeps_the_default_unless_a_rival_wins_twice(tmp_path, monkeypatch):
    from uop_ir.driver import stopwatch

    monkeypatch.setenv("UOP_CACHE", str(tmp_path))
    (kernel,) = plan(Tensor([1.0]) + 1).kernels
    for count, contests, verdict in [
        (2, [{0: 1, 1: 0.99}], 0),
        (3, [{0: 1, 1: 2, 2: 0.5}, {0: 1, 2: 1.1}], 0),
        (4, [{0: 1, 1: 0.5, 2: 2, 3: 2}, {0: 1, 1: 0.6}], 1),
    ]:
        monkeypatch.setattr(stopwatch, "_contest", lambda *_, left=contests: left.pop(0))
        assert stopwatch.fastest(lambda _: kernel, count, uop_ir.Context()) == verdict
