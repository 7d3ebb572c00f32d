"""Special values and accuracy."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import INT_MIN, close, inf, nan, ones, param, same, together

import uop_ir
from uop_ir import Op, toposort
from uop_tensor import Tensor, dtypes, nn


def test_ge_nan():
    same(Tensor([nan, 1.0]) >= 0, [False, True])


def test_le_nan():
    same(Tensor([nan, -1.0]) <= 0, [False, True])


def test_minimum_keeps_nan():
    same(Tensor([nan, 1.0]).minimum(Tensor([1.0, nan])), [nan, nan])


def test_relu_keeps_nan():
    same(Tensor([nan, -1.0, 2.0]).relu(), [nan, 0.0, 2.0])


def test_abs_of_zero_is_positive():
    same(Tensor([0.0, -0.0]).abs().reciprocal(), [inf, inf])


def test_logsumexp_of_masked_row():
    assert Tensor([-inf, -inf]).logsumexp(-1).item() == -inf


def test_logsumexp_with_inf():
    assert Tensor([inf, 0.0]).logsumexp(-1).item() == inf


def test_zero_and_negative_zero_constants_differ():
    x = Tensor([1.0])
    same((x * 0.0).reciprocal(), [inf])
    same((x * -0.0).reciprocal(), [-inf])


def test_no_unsafe_float_folding():
    x = Tensor([inf, nan, 1.0])
    same(x * 0, [nan, nan, 0.0])
    same(x - x, [nan, nan, 0.0])
    same(x.eq(x), [True, False, True])


def test_tanh_near_zero():
    close(Tensor([1e-8, 1e-5]).tanh(), [1e-8, 1e-5])


def test_cos_at_rope_positions():
    close(Tensor([8191.0]).cos(), [-0.64639044], atol=1e-6)


def test_cos_of_large_argument():
    close(Tensor([1e8]).cos(), [-0.36338508], atol=1e-6)


def test_exp_of_large_argument():
    close(Tensor([70.0, 85.0]).exp(), [2.5154387e30, 8.2230127e36], rtol=1e-6)


def test_x_over_x_is_one():
    same(Tensor([41.0, 47.0]) / Tensor([41.0, 47.0]), [1.0, 1.0])


def test_divide_by_subnormal():
    same(Tensor([1e-39, 0.0]) / Tensor([1e-39, 1e-39]), [1.0, 0.0])


def test_mean_of_ones_is_one():
    assert ones(41).mean().item() == 1.0


def test_long_sum():
    close(Tensor(np.full(10**6, 0.1, np.float32)).sum(), 100000.0)


def test_long_mean_over_batchnorm_axes():
    close(Tensor(np.full((256, 2, 32, 32), 0.1, np.float32)).mean((0, 2, 3)), [0.1, 0.1])


def test_no_reassociation():
    same((Tensor([1.0]) + 1e8) - 1e8, [0.0])


def test_cast_round_trip_is_not_folded():
    same(Tensor([1.7, -1.7]).cast(dtypes.i32).float(), [1.0, -1.0])


def test_floor_division_and_modulo():
    same(Tensor([-7, 7]) // Tensor([2, -2]), [-4, -4])
    same(Tensor([-7, 7]) % Tensor([2, -2]), [1, -1])


def test_power_of_negative_and_zero():
    close(Tensor([-2.0, 0.0]) ** 3, [-8.0, 0.0])
    same(Tensor([-2.0, 0.0]) ** 0, [1.0, 1.0])


@pytest.mark.parametrize("dtype", [dtypes.f32, dtypes.f64])
def test_float_remainder_is_exact_for_large_quotients(dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(500) * 10.0 ** rng.integers(-30, 30, 500) for _ in range(2))
    x, y = Tensor(a, dtype), Tensor(b, dtype)
    same(x % y, x.numpy() % y.numpy())


def test_integer_division_faults():
    for f in (lambda x: 1 // x, lambda x: 1 % x):
        with raises(ZeroDivisionError):
            f(Tensor([1, 0])).numpy()
    same(Tensor([INT_MIN]) // Tensor([-1]), [INT_MIN])


def test_long_cumsum():
    close(Tensor(np.full(10**6, 0.1, np.float32)).cumsum(0)[-1], 100000.0)


def test_variance_far_from_zero():
    close((Tensor([1.0, 2.0, 3.0]) + 10000).var(), 2 / 3)


def test_sorting_puts_nan_last_and_keeps_ties_in_order():
    x = Tensor([1.0, nan, -inf, 1.0, inf])
    together({x.argsort(): [2, 0, 3, 4, 1], x.topk(4).indices: [1, 4, 0, 3], x.argmin(): 1})


def test_padded_max_pool_of_negative_numbers():
    same((-ones(1, 1, 2, 2)).max_pool2d(2, 2, 1), -np.ones((1, 1, 2, 2)))


def test_a_query_that_may_look_nowhere_gives_zeros():
    q, mask = param([[1.0], [2.0]]), Tensor([[True, False], [False, False]])
    y = q.scaled_dot_product_attention(q, q, mask)
    y.sum().backward()
    together({y: [[1], [0]], q.grad: [[1], [0]]})


def test_binary_losses_when_sure():
    p, x, target = param([0.0, 1.0, 0.0]), param([-200.0, 200.0, -200.0]), Tensor([0.0, 1.0, 1.0])
    losses = (
        p.binary_cross_entropy(target, reduction="sum"),
        x.binary_cross_entropy_with_logits(target, reduction="sum"),
    )
    sum(losses).backward()
    together({losses[0]: 100, losses[1]: 200, x.grad: [0, 0, -1], p.grad.isfinite(): [True] * 3})
    with raises(ValueError):
        x.binary_cross_entropy(target).item()


@pytest.mark.parametrize("dtype", [dtypes.i32, dtypes.i64, dtypes.f64])
def test_linspace_hits_whole_numbers(dtype):
    together({Tensor.linspace(a, b, abs(b - a) + 1, dtype=dtype): np.arange(a, b + s, s)
              for a, b, s in [(0, 49, 1), (999, 0, -1), (-70, 28, 1)]})  # fmt: skip


def test_integer_linspace_rounds_toward_zero_and_keeps_every_bit():
    big = 2**60 + 1
    expected = {
        (-5, 5, 4): [-5, -1, 1, 5],
        (big, big + 4, 3): [big, big + 2, big + 4],
        (0.5, 3.5, 3): [0, 2, 3],
        (7, 9, 1): [7],
    }
    together({Tensor.linspace(*args, dtype=dtypes.i64): line for args, line in expected.items()})


FILLS = {
    "pad": lambda x, v: x.pad(((1, 0),), value=v),
    "masked_fill": lambda x, v: x.masked_fill(x > 0, v),
    "scatter": lambda x, v: x.scatter(0, Tensor([0]), v),
    "full_like": lambda x, v: x.full_like(v),
    "linspace": lambda x, v: Tensor.linspace(v, 0, 2, dtype=x.dtype),
}


@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_a_value_that_the_dtype_cannot_hold(fill):
    for value in (256, -1, np.int64(300), inf, nan):
        with raises(OverflowError):
            fill(Tensor([1, 2], dtypes.u8), value)
    with pytest.warns(UserWarning, match="becomes infinite"):
        fill(Tensor([1, 2], dtypes.f16), -1e9)
    assert fill(Tensor([1, 2], dtypes.u8), 255).tolist()[0] == 255


def test_where_widens_for_an_integer_and_arange_refuses_to_wrap():
    same(Tensor([False]).where(Tensor([1], dtypes.u8), 256), [256])
    with pytest.warns(UserWarning, match="becomes infinite"):
        Tensor([False]).where(Tensor([1], dtypes.f16), 1e6)
    with raises(OverflowError):
        Tensor.arange(257, dtype=dtypes.u8)


def test_a_constant_row_has_no_spread():
    values = np.linspace(500.1, 2500.1, 32, dtype=np.float32)
    rows, zeros = Tensor(np.repeat(values[:, None], 771, 1)), np.zeros(32)
    variance, mean = rows.T.var_mean(0)
    together({rows.layer_norm(): np.zeros(rows.shape), variance: zeros, mean: values})
    with nn.train():
        same(nn.BatchNorm1d(32)(rows.T), np.zeros((771, 32)))


def test_each_spelling_of_a_norm_takes_two_sums():
    x = ones(4, 64)
    variance, mean = x.var_mean(1, keepdim=True)
    by_hand = (x - x.mean(1, True)) * (x.var(1, True) + 1e-5).rsqrt()
    for y in (x.layer_norm(), by_hand, (x - mean) * (variance + 1e-5).rsqrt()):
        assert sum(u.op is Op.REDUCE for u in toposort([y.uop])) == 2


def test_layer_norm_with_an_outlier_in_the_first_place():
    x = np.random.default_rng(0).standard_normal((4, 768), np.float32)
    x[:, 0], x[1] = 1e4, x[1] + 1e4
    wide = x.astype(np.float64)
    want = (wide - wide.mean(1)[:, None]) / np.sqrt(wide.var(1)[:, None] + 1e-5)
    close(Tensor(x).layer_norm(), want, atol=1e-5)


def test_atan2_is_accurate_all_round():
    angles = np.linspace(-3.14, 3.14, 1001)
    y, x = np.sin(angles), np.cos(angles)
    close(Tensor(y, dtypes.f64).atan2(Tensor(x, dtypes.f64)), np.arctan2(y, x), rtol=1e-15)


def test_allclose():
    x = Tensor([1.0, inf, nan])
    assert x.allclose(x + 1e-6, equal_nan=True) is True
    assert not x.allclose(x) and not Tensor([1], dtypes.u8).allclose(2, atol=0.5)


@pytest.mark.parametrize("source", [dtypes.f32, dtypes.f64], ids=str)
def test_a_cast_to_integers_saturates_in_one_pass(source):
    for dtype in (d for d in dtypes.all if d.is_int):
        low, high = dtype.limits
        ends = np.array([low, high, high + 1], source.numpy)
        near = [np.nextafter(ends, 0), ends, np.nextafter(ends, 2 * ends), [-0.9, 3e38, -3e38]]
        values = np.concatenate(near, dtype=source.numpy).tolist()
        y = Tensor([*values, np.inf, -np.inf, np.nan], source).cast(dtype)
        assert not any(map(uop_ir.may_fault, uop_ir.toposort(uop_ir.inline_calls([y.uop]))))
        assert y.tolist() == [min(max(int(v), low), high) for v in values] + [high, low, 0]
