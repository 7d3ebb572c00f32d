"""`scan` gives what the Python loop does: values, gradients and faults."""

import dataclasses

import numpy as np
import pytest

import uop_ir
from uop_tensor import Function, JitError, Tensor, dtypes, grad, jit, nn, no_grad, plan, scan
from uop_tensor.engine.realize import commit


def normal(*shape, seed=0, dtype=dtypes.f32):
    values = np.random.default_rng(seed).standard_normal(shape) * 0.4
    return Tensor(values, dtype, requires_grad=True)


def python_loop(body, carry, xs, reverse=False):
    ys = {}
    for t in range(len(xs))[:: -1 if reverse else 1]:
        carry, ys[t] = body(carry, xs[t])
    return carry, Tensor.stack([ys[t] for t in sorted(ys)])


def interpreted(tensors):
    return uop_ir.evaluate([t.uop for t in tensors], uop_ir.Context("fast"))


def assert_same(found, expected, tolerance=2e-5):
    """The compiled `found` and the interpreted `found` both agree with `expected`."""
    wanted, unrun = interpreted(expected), interpreted(found)
    commit([], found)  # as one plan
    for compiled, slow, right in zip(found, unrun, wanted, strict=True):
        np.testing.assert_allclose(compiled.numpy(), right, rtol=tolerance, atol=tolerance)
        np.testing.assert_allclose(slow, right, rtol=tolerance, atol=tolerance)


class Clipped(Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return g.clip(-0.1, 0.1)


def bodies(loop, w):
    def nested(h, x):
        inner, rows = loop(lambda v, row: ((v @ w + row).tanh(), v * x.sum()), h[0], x)
        return h * 0.5 + rows, inner

    def with_a_gradient_inside(h, x):
        force = grad(lambda q: (q @ w).sin().sum())(h)
        return h - 0.1 * force + x, force

    return {
        "shared weight": lambda h, x: ((x + h @ w.T).tanh(), (h @ w).square()),
        "weight changed in the body": lambda h, x: ((h @ (w * w).softmax(0)) * x, h),
        "lookup": lambda h, x: (h * w[(x > 0).sum(1) % 6], w.sum(0) * x),
        "carry unused": lambda h, x: (x.exp(), x),
        "detached": lambda h, x: (h.detach() * w[0] + x, h * h),
        "own gradient": lambda h, x: (Clipped.apply(h @ w + x), h),
        "nested": nested,
        "gradient inside": with_a_gradient_inside,
    }


@pytest.mark.parametrize("k, name", list(enumerate(bodies(None, None))))
def test_values_and_gradients(k, name):
    w, first, xs = normal(6, 6), normal(3, 6, seed=1), normal(5, 3, 6, seed=2)

    def run(loop):
        last, ys = loop(bodies(loop, w)[name], first, xs, reverse=k % 2)
        loss = last.sin().sum() + ys.square().sum() + w.sum() + first.sum()
        return [last, ys, *grad(loss, [w, first, xs])]

    assert_same(run(scan), run(python_loop))


def test_second_derivatives():
    w, xs = normal(4, 4, dtype=dtypes.f64), normal(3, 4, dtype=dtypes.f64)

    def run(loop):
        last, ys = loop(lambda h, x: ((h @ w + x).tanh(), h.exp()), xs[0], xs)
        (slope,) = grad(last.sum() + ys.sum(), [w], create_graph=True)
        return list(grad(slope.square().sum(), [w, xs]))

    assert_same(run(scan), run(python_loop), 1e-12)


def test_exact_numerics_give_the_bits_of_the_python_loop():
    w, xs = normal(6, 6), normal(4, 6)
    with uop_ir.options(numerics="exact"):
        a, b = (f(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs) for f in (scan, python_loop))
        assert [x.numpy().tobytes() for x in a] == [x.numpy().tobytes() for x in b]


def test_trees_and_other_dtypes():
    @dataclasses.dataclass
    class Tally:
        total: Tensor
        rest: dict

    def body(tally, x):
        rest = {"odd": ~tally.rest["odd"], "none": None, "count": tally.rest["count"] + 1}
        return Tally(tally.total + x["a"] * x["b"][0], rest), (tally.rest["odd"], None, [7])

    start = Tally(Tensor(0.0, dtypes.f16), {"count": 0, "none": None, "odd": False})
    xs = {"a": Tensor([1, 2, 3], dtypes.f16), "b": (np.array([4, 5, 6], np.uint8),)}
    tally, (odd, none, [seven]) = scan(body, start, xs)
    assert (tally.total.item(), tally.total.dtype) == (32, dtypes.f16)
    assert (tally.rest["count"].item(), tally.rest["odd"].item()) == (3, True)
    assert (odd.tolist(), none, seven.tolist()) == ([False, True, False], None, [7, 7, 7])


@pytest.mark.parametrize("length, expected", [(0, 0), (1, 1), (30, 832040)])
def test_carries_may_swap(length, expected):
    (a, _), ys = scan(lambda c, _: ((c[1], c[0] + c[1]), c[0]), (0, 1), length=length)
    assert (a.item(), ys.shape) == (expected, (length,))


def test_empty_values():
    xs = Tensor.ones(4, 0).requires_grad_()
    (total, none), ys = scan(lambda c, x: ((c[0] + x.sum() + 1, c[1] * x), x * 2), (0.0, xs[0]), xs)
    total.backward()
    assert (total.item(), none.numpy().shape, ys.numpy().shape) == (4, (0,), (4, 0))
    assert xs.grad.numpy().shape == (4, 0)


def test_a_loop_of_empty_values_still_checks_its_offsets():
    def gradients(at):
        start, xs, at = normal(1, 0), normal(1, 0, 2), Tensor(at)

        def body(c, x):
            return c.update_slice((x[:1] + c[-1:]).tanh(), at, 0), None

        carry, _ = scan(body, start, xs.movedim(2, 0))
        found = grad((carry * normal(1, 0)).sum(), [start, xs])
        commit([], [carry, *found])
        return [x.numpy().shape for x in found]

    assert gradients(0) == [(1, 0), (1, 0, 2)]
    with pytest.raises(IndexError):
        gradients(1)


def test_a_carry_that_the_loss_ignores_adds_no_nan():
    w = normal(3)
    (h, _), _ = scan(lambda c, _: ((c[0] * w, (c[0] * 0).sqrt()), None), (w, w), length=2)
    np.testing.assert_allclose(grad(h.sum(), [w])[0].numpy(), 3 * w.numpy() ** 2, rtol=1e-5)


def test_the_body_runs_once_and_its_numbers_may_change():
    calls = []

    def power(base):
        return scan(lambda c, _: (c * base, calls.append(base)), 1.0, length=10)[0].item()

    assert [power(base) for base in (2.0, 3.0, 0.5)] == [1024, 59049, 2**-10]
    assert calls == [2.0, 3.0, 0.5]


def test_the_forward_loop_runs_once_and_no_step_adds_to_the_weights_gradient():
    w, xs = normal(64, 64), normal(20, 8, 64)
    last, _ = scan(lambda h, x: ((h @ w + x).tanh(), None), xs[0], xs)
    loops = [k for k in plan(last, *grad(last.sum(), [w])).kernels if k.name == "repeat_20"]
    assert len(loops) == 2
    assert all(k.params[p].size != 2 * 64 * 64 for k in loops for p in k.written)


def test_under_jit_it_follows_what_the_body_closes_over():
    layer, scale, xs = nn.Linear(4, 4), [1.0], normal(3, 2, 4).detach()
    opt = nn.SGD(nn.parameters(layer), lr=0.1)

    def loss_of(loop):
        return loop(lambda h, x: ((layer(h) + x * scale[0]).tanh(), h), xs[0], xs)[0].sum()

    @jit
    def step():
        opt.zero_grad()
        (loss := loss_of(scan)).backward()
        opt.step()
        return loss

    for scale[0] in (1.0, 1.0, 3.0):
        (expected,) = interpreted([loss_of(python_loop)])
        assert step().item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("wrapped", [lambda f: f, jit])
def test_each_step_draws_its_own_numbers(wrapped):
    @wrapped
    def masks(x):
        def inner(_, row):
            return None, row.dropout(0.5, training=True)

        ys = scan(lambda _, rows: scan(inner, None, rows), None, x)[1]
        return ys, grad(ys.sum(), [x])[0]

    x, seen = Tensor.ones(3, 4, 64).requires_grad_(), set()
    for _ in range(2):
        ys, slope = masks(x)
        assert ys.tolist() == slope.tolist()
        assert 0.85 < ys.numpy().mean() < 1.15
        seen |= {row.tobytes() for row in ys.numpy().reshape(12, 64)}
    assert len(seen) == 24


def test_a_fault_in_any_step_is_reported():
    table = Tensor([10, 20, 30])

    def total(rows, divisor):
        def inner(c, i):
            return c + table[i] // divisor, None

        return scan(lambda c, row: scan(inner, c, row), 0, Tensor(rows))[0]

    assert total([[0, 1], [2, -1]], Tensor(10)).item() == 9
    for rows, divisor, error in [([0, 3], 1, IndexError), ([0, 1], 0, ZeroDivisionError)]:
        failing = total([rows, [1, 1]], Tensor(divisor))
        with pytest.raises(uop_ir.FaultError):
            interpreted([failing])
        with pytest.raises(error):
            failing.item()


def test_no_grad_leaves_no_history():
    w = normal(2)
    with no_grad():
        assert not scan(lambda c, _: (c * w, None), w, length=2)[0].requires_grad


def test_the_text_of_a_loop_has_its_steps_written_out():
    _, ys = scan(lambda c, x: (c * 2 + x, c), 1, Tensor([1, 2, 3]), reverse=True)
    text = uop_ir.format_uir(ys.uop)
    assert uop_ir.evaluate([uop_ir.parse(text)["out"]])[0].tolist() == ys.tolist() == [12, 5, 1]


def test_mistakes_are_named():
    x, state = Tensor.ones(3, 2), Tensor.zeros(2)
    for error, words, call in [
        (TypeError, "a pair", lambda: scan(lambda c, r: c, state, x)),
        (TypeError, r"carry\[0\] starts as i32", lambda: scan(lambda c, r: ([r], r), [0], x)),
        (TypeError, "starts as a tuple", lambda: scan(lambda c, r: (r, r), (state, state), x)),
        (TypeError, "holds a str", lambda: scan(lambda c, r: (c, "y"), None, x)),
        (ValueError, r"\[2, 3\]", lambda: scan(lambda c, r: (c, r), None, (x, state))),
        (ValueError, "`length`", lambda: scan(lambda c, r: (c, r), state)),
        (ValueError, "0 or more", lambda: scan(lambda c, r: (c, r), state, length=-1)),
        (ValueError, "no rows", lambda: scan(lambda c, r: (c, r), state, x.sum())),
        (JitError, "no value", lambda: scan(lambda c, r: (c, r.sum().item()), None, x)),
        (JitError, "in the carry", lambda: scan(lambda c, r: (c, state.assign(r)), None, x)),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert state.tolist() == [0, 0]
