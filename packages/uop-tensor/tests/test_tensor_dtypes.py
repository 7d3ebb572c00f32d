"""Data types, and promotion between them."""

import numpy as np
import pytest
from pytest import raises
from tensor_checks import INT_MAX, INT_MIN, close, inf, nan, same, together

from uop_tensor import Tensor, dtypes


def test_default_dtypes():
    assert [Tensor(v).dtype for v in (np.ones(1), [1], [True])] == [
        dtypes.f32,
        dtypes.i32,
        dtypes.bool,
    ]


def test_uint32_array_keeps_values():
    same(Tensor(np.array([3_000_000_000], np.uint32)), [3_000_000_000])


def test_python_int_too_big_for_i32():
    with raises((OverflowError, ValueError)):
        Tensor([2**31], dtypes.i32).numpy()


def test_string_array_is_refused():
    with raises(TypeError):
        Tensor(np.array(["1", "2"])).numpy()


def test_int_minus_float():
    same(Tensor([1, 2, 3]) - 0.5, [0.5, 1.5, 2.5])


def test_int_true_division():
    same(Tensor([1, 2, 3]) / 2, [0.5, 1.0, 1.5])


def test_int_minimum_float():
    same(Tensor([1, 2]).minimum(1.5), [1.0, 1.5])


def test_int_times_numpy_float32():
    same(Tensor([1, 2]) * np.float32(0.5), [0.5, 1.0])


def test_int_tensor_plus_float_tensor():
    same(Tensor([1, 2]) + Tensor([0.5, 0.5]), [1.5, 2.5])


def test_where_int_tensor_float_scalar():
    same(Tensor([True, False]).where(Tensor([1, 2]), 0.5), [1.0, 0.5])


def test_where_scalar_then_int_tensor():
    same(Tensor([True, False]).where(0, Tensor([1, 2])), [0, 2])


def test_where_int_scalars_stay_exact():
    assert Tensor([True]).where(16777217, 0).item() == 16777217


def test_bool_times_int():
    same(Tensor([True, False]) * 5, [5, 0])


def test_logical_not_of_numbers():
    same(Tensor([0.0, 1.0, 2.0]).logical_not(), [True, False, False])


def test_int_sum_does_not_wrap():
    assert Tensor([2**30] * 4).sum().item() == 4294967296


def test_min_with_int_min():
    assert Tensor([INT_MIN, 0]).min().item() == INT_MIN


def test_minimum_with_int_min():
    same(Tensor([INT_MIN]).minimum(0), [INT_MIN])


def test_sqrt_of_int():
    close(Tensor([2, 4]).sqrt(), [1.4142135, 2.0])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("u1", "u8"),
        ("i1", "i32"),
        ("i2", "i32"),
        ("u2", "i32"),
        ("i4", "i32"),
        ("u4", "i64"),
        ("i8", "i64"),
        ("u8", "i64"),
        ("f2", "f32"),
        ("f8", "f32"),
        ("?", "bool"),
    ],
)
def test_numpy_types(theirs, ours):
    t = Tensor(np.array([0, 1], theirs))
    assert (t.dtype.name, t.tolist()) == (ours, [0, 1])


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        ([2**63], None),
        ([2**70], None),
        ([256], dtypes.u8),
        ([-1], dtypes.u8),
        ([nan], dtypes.i32),
        ([1e10], dtypes.i32),
        (np.array([2**63], np.uint64), None),
        ([2.0**63], dtypes.i64),
    ],
)
def test_data_that_does_not_fit_is_refused(data, dtype):
    with raises(OverflowError):
        Tensor(data, dtype)


@pytest.mark.parametrize("data", [None, [1j], "12", [object()], {1: 2}])
def test_data_that_is_not_real_is_refused(data):
    with raises(TypeError):
        Tensor(data)


def test_a_dtype_must_be_ours():
    with raises(TypeError, match=r"dtypes\.f32"):
        Tensor([1], np.float32)


def test_large_python_ints_keep_their_values():
    x = Tensor([3])
    same(Tensor([2**40]), [2**40])
    together({x * 2**40: [3 * 2**40], x < 2**40: [True], Tensor([200], dtypes.u8) < 300: [True]})


def test_comparing_integers_narrows_neither():
    same(Tensor([1]) < Tensor(2**32), [True])


def test_f64_keeps_its_precision():
    x = Tensor([0.1], dtypes.f64)
    together({x + 0.2: [0.1 + 0.2], x * np.array([0.3]): [0.1 * 0.3], x / 3: [0.1 / 3]})


@pytest.mark.parametrize("dtype", [dtypes.f16, dtypes.bf16])
def test_storage_types_add_up_in_f32(dtype):
    x = Tensor.ones(4096, dtype=dtype).requires_grad_()
    results = [x.sum(), x @ x, x.mean(), x.softmax().sum()]
    (x * 3).sum().backward()
    assert {t.dtype for t in [*results, x.grad]} == {dtype}
    together(dict(zip([*results, x.grad.max()], [4096, 4096, 1, 1, 3], strict=True)))


def test_floats_saturate_when_cast_to_integers():
    x = Tensor([nan, inf, -inf, 3e9, -3e9, -1.9, 255.9, 2147483520.0])
    together(
        {
            x.int(): [0, INT_MAX, INT_MIN, INT_MAX, INT_MIN, -1, 255, 2147483520],
            x.cast(dtypes.u8): [0, 255, 0, 255, 0, 0, 255, 255],
            x.long(): [0, 2**63 - 1, -(2**63), 3 * 10**9, -3 * 10**9, -1, 255, 2147483520],
            x.bool(): [True] * 8,
        }
    )


def test_bool_arithmetic():
    a, b = Tensor([True, True, False]), Tensor([True, False, False])
    together(
        {
            a + b: [True, True, False],
            a * b: [True, False, False],
            ~a: [False, False, True],
            a > b: [False, True, False],
            a.min(): False,
            a.max(): True,
            a.mean(): np.float32(2 / 3),
        }
    )


@pytest.mark.parametrize(
    "f",
    [
        lambda m: m - m,
        lambda m: -m,
        lambda m: m @ m,
        lambda m: m.float() & 1,
        lambda m: ~m.float(),
        lambda m: m.int().where(1, 2),
        lambda m: m + "1",
    ],
)
def test_operands_of_the_wrong_kind(f):
    with raises(TypeError):
        f(Tensor([True]))
