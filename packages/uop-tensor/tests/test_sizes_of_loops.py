"""`scan` and the recurrent layers, with a length and a batch that change."""

import numpy as np
import pytest
import tensor_checks
from tensor_checks import compiles

import uop_ir
from uop_tensor import Tensor, grad, jit, nn, scan

forget = tensor_checks.forget  # a fixture that every test here uses


def normal(*shape):
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return Tensor(values * 0.5, requires_grad=True)


def mixing_the_batch(xs, w, reverse=False):
    def step(h, x):
        h = (x + h.softmax(0) @ w - h.mean(0)).tanh()
        return h, h.max(0)

    last, ys = scan(step, xs[0] * 0.5, xs, reverse=reverse)
    return last.square().mean() + ys.cumsum(0).mean()


def backwards(xs, w):
    return mixing_the_batch(xs, w, reverse=True)


def one_loop_in_another(xs, w):
    def outer(total, x):
        inner, _ = scan(lambda h, row: ((h @ w + row).sin(), None), total, x)
        return inner, inner

    return scan(outer, Tensor.zeros(3), xs)[1].square().mean()


def only_a_length(xs, w):
    return scan(lambda h, _: ((h @ w).cos(), None), xs.mean(0), length=len(xs))[0].mean()


def written_out(xs, w):
    h, rows = xs.mean(0), []
    for t in range(12):
        rows.append(h := (xs[t] + h @ w).tanh())
    return Tensor.stack(rows).square().mean()


def results_of(program, steps, batch):
    xs, w = normal(steps, batch, 3), normal(3, 3)
    loss = program(xs, w)
    return [loss, *grad(loss, [xs, w])]


@pytest.mark.parametrize(
    "program", [mixing_the_batch, backwards, one_loop_in_another, only_a_length, written_out]
)
def test_a_padded_loop_gives_the_results_of_the_true_size(program):
    with compiles() as built:
        for sizes in [(21, 5), (19, 6), (17, 2), (32, 7), (25, 4)]:
            found = results_of(program, *sizes)
            expected = uop_ir.evaluate([x.uop for x in found], uop_ir.Context("fast"))
            Tensor.realize_all(*found)
            for x, right in zip(found, expected, strict=True):
                np.testing.assert_allclose(
                    x.numpy(), right, rtol=1e-4, atol=1e-5 * abs(right).max()
                )
    assert len(built) == 2


@pytest.mark.slow
@pytest.mark.parametrize("numerics", ["exact", "fast"])
@pytest.mark.parametrize("program", [backwards, written_out])
def test_bits_do_not_depend_on_the_lengths_seen_before(program, numerics, forget):
    def bits(*sizes):
        Tensor.realize_all(*(found := results_of(program, *sizes)))
        return [x.numpy().tobytes() for x in found]

    with uop_ir.options(numerics=numerics):
        alone = bits(23, 19)
        forget()
        assert [bits(*sizes) for sizes in [(18, 21), (27, 18), (23, 19)]][-1] == alone


def test_a_python_loop_is_rolled_up_alike_when_its_batch_changes(forget):
    def bits(batch):
        xs, w, h, rows = normal(12, batch, 3), normal(3, 3), Tensor.zeros(batch, 3), []
        for x in xs:
            rows.append(h := (x + h @ w).tanh())
        return grad(Tensor.stack(rows).square().mean(), w)[0].numpy().tobytes()

    alone = bits(3)
    forget()
    assert [bits(2), bits(3)][-1] == alone


def test_a_fixed_place_past_the_true_size_is_an_error():
    def fifth(n):
        return Tensor(np.arange(n)).update_slice(Tensor([9]).long(), 4).sum().item()

    assert [fifth(n) for n in (7, 6, 5)] == [26, 20, 15]
    with pytest.raises((IndexError, ValueError)):
        fifth(4)


@pytest.mark.parametrize("layer, wrapper", [(nn.LSTM, jit), (nn.GRU, lambda f: f)])
def test_a_layer_trains_on_many_lengths_with_two_plans(layer, wrapper):
    model = layer(3, 4, batch_first=True, bidirectional=True)
    opt = nn.SGD(nn.parameters(model), lr=0.1)

    def loss_of(x, lengths):
        return model(x, lengths=lengths)[0].square().mean()

    @wrapper
    def step(x, lengths):
        opt.zero_grad()
        (loss := loss_of(x, lengths)).backward()
        opt.step(loss)
        return loss

    Tensor.realize_all(*nn.parameters(model))
    with compiles() as built:
        for batch, steps in [(5, 20), (6, 22), (7, 17), (2, 31), (5, 29), (6, 18)]:
            given = normal(batch, steps, 3).detach(), Tensor(np.arange(batch) * 5 % steps + 1)
            (right,) = uop_ir.evaluate([loss_of(*given).uop], uop_ir.Context("fast"))
            assert step(*given).item() == pytest.approx(right.item(), rel=1e-5)
    assert len(built) == 2


def test_only_the_true_rows_can_fault():
    def total(divisors):
        return scan(lambda h, x: (h + 12 // x, None), Tensor(0), Tensor(divisors))[0].item()

    with compiles() as built:
        assert [total([1, 2, 3, 4, 6, 12, 1][:n]) for n in (3, 7, 5, 6)] == [22, 40, 27, 28]
    assert len(built) == 2
    with pytest.raises(ZeroDivisionError):
        total([1, 2, 3, 4, 0])
