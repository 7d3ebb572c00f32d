"""How tensors meet Python and NumPy."""

import copy
import itertools
import pickle
import types
from pathlib import Path

import numpy as np
import pytest
from pytest import raises
from tensor_checks import (
    param,
    same,
    together,
)

from uop_tensor import GradientError, Tensor, dtypes, jit, no_grad


def test_truth_of_many_elements():
    with raises(ValueError):
        bool(Tensor([1.0, 2.0]))


def test_eq_operator_is_elementwise():
    same(Tensor([1, 2]) == Tensor([1, 3]), [True, False])


def test_ne_operator_is_elementwise():
    same(Tensor([1, 2]) != 2, [True, False])


def test_iteration_stops():
    assert [r.item() for r in itertools.islice(Tensor([1, 2, 3]), 10)] == [1, 2, 3]


def test_np_asarray():
    assert np.asarray(Tensor([1.0, 2.0])).tolist() == [1.0, 2.0]


def test_numpy_scalar_on_the_left():
    same(np.float32(2) * Tensor([1.0, 2.0]), [2.0, 4.0])


def test_tensors_are_dict_keys():
    a, b = Tensor([1.0, 2.0]), Tensor([1.0, 2.0])
    assert {a: "a", b: "b"}[b] == "b"


def test_numbers_and_text():
    x = Tensor([2.5])
    assert (float(x), int(x), bool(x), len(x), repr(x)) == (2.5, 2, True, 1, "<Tensor (1,) f32>")
    assert f"{x:.2f} {Tensor(3)} {x}" == "2.50 3 <Tensor (1,) f32>"
    assert "abc"[Tensor(1)] == "b"


def test_a_scalar_has_no_rows():
    for f in (len, iter):
        with raises(TypeError):
            f(Tensor(1.0))


def test_array_on_the_left():
    x = Tensor([1.0, 2.0])
    together({np.ones(2) - x: [0, -1], np.ones((1, 2)) @ x: [3], np.ones(2) < x: [False, True]})


def test_comparing_with_a_stranger():
    assert Tensor([1]) not in [None, "a"]


def test_nothing_outside_shares_a_tensors_memory():
    source = np.ones(5000, np.float32)
    x = Tensor(source)
    for array in (source, x.numpy(), np.asarray(x), np.from_dlpack(x)):
        if array.flags.writeable:
            array[:] = 7
    assert (x.numpy() == 1).all()


def test_print_and_notebooks_show_values():
    x = param([[1.5, 2.0], [3.0, 4.0]])
    assert str(x) == "Tensor([[1.5, 2. ],\n        [3. , 4. ]], dtype=f32, requires_grad=True)"
    assert str(Tensor(2.5, dtypes.bf16)) == "Tensor(2.5, dtype=bf16)"
    assert str(Tensor(np.arange(5000))).endswith("4999], shape=(5000,), dtype=i64)")
    shown = []
    x._repr_pretty_(types.SimpleNamespace(text=shown.append), False)
    jit(lambda y: shown.append(str(y)))(x)
    assert shown == [str(x), "<Tensor (2, 2) f32>"]


def test_augmented_assignment_makes_a_new_tensor_but_updates_a_parameter():
    x = kept = Tensor([1.0])
    x += 1
    w = held = param([1.0])
    with raises(GradientError):
        w -= 1
    with no_grad():
        w -= 3
    assert w is held and w.is_leaf and w.requires_grad
    together({x: [2], kept: [1], w: [-2]})


@pytest.mark.parametrize("dtype", dtypes.all)
def test_pickle_keeps_dtype_and_shape(dtype):
    for data in (1, [[1, 0]], np.zeros((0, 2))):
        x = Tensor(data, dtype)
        y = pickle.loads(pickle.dumps(x))
        assert (y.dtype, y.shape, y.tolist()) == (dtype, x.shape, x.tolist())


def test_tensors_pickled_by_the_first_release_still_load():
    """The file was written by commit 7bc10a2. It is never to be regenerated."""
    found = pickle.loads((Path(__file__).parent / "fixtures" / "tensors-1.pickle").read_bytes())
    for name in ("bool", "u8", "i32", "i64", "f16", "bf16", "f32", "f64"):
        x = found[name]
        assert x.dtype is getattr(dtypes, name) and x.tolist() == [[1, 0, 1], [0, 0, 1]]
    assert found["mask"].sum().item() == 33  # its bytes are 255
    w = found["parameter"]
    assert w.requires_grad and w is found["tied"] and w.grad.tolist() == [3, -4]
    w.sum().backward()
    assert w.grad.tolist() == [4, -3]
    assert found["layer"](Tensor([[1.0, 1.0]])).tolist() == [[3.5]]


def test_deepcopy_keeps_ties_and_gradients():
    w = param([1.0])
    w.grad = Tensor([5.0])
    a, b = copy.deepcopy([w, w])
    assert a is b and a is not w and a.grad.tolist() == [5]
