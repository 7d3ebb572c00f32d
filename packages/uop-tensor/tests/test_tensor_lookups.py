"""Labels and other indices that are data."""

import math

import numpy as np
import pytest
from pytest import raises
from tensor_checks import close, grad, grid, inf, nan, ones, param, same

from uop_tensor import Tensor, jit
from uop_tensor.nn import AdamW, Embedding


def test_cross_entropy_with_masked_logit():
    close(Tensor([[0.0, 0.0, -inf]]).cross_entropy(Tensor([0])), 0.6931472)


@pytest.mark.parametrize("label", [3, -1])
def test_cross_entropy_bad_label(label):
    with raises(IndexError):
        grid().cross_entropy(Tensor([0, label])).item()


def test_cross_entropy_bad_computed_label():
    with raises(IndexError):
        grid().cross_entropy(Tensor([0, 2]) + 1).item()


def test_cross_entropy_int64_label_is_not_narrowed():
    with raises(IndexError):
        grid().cross_entropy(Tensor(np.array([0, 2**32], np.int64))).item()


def test_bad_label_raises_when_only_the_gradient_is_read():
    with raises(IndexError):
        grad(lambda w: w.cross_entropy(Tensor([2])), [[0.0, 1.0]]).numpy()


def test_bad_label_raises_on_a_cached_plan_and_recovers():
    def loss(y):
        return Tensor([[0.0, 0.0]]).cross_entropy(Tensor([y]))

    close(loss(0), 0.6931472)
    with raises(IndexError):
        loss(2).item()
    close(loss(1), 0.6931472)


def test_bad_label_leaves_weights_unchanged():
    w = param([[1.0, 2.0]])
    opt = AdamW([w], lr=0.1, wd=0.5)
    with raises(IndexError):
        loss = w.cross_entropy(Tensor([2]))
        loss.backward([w])
        opt.step(loss)
        loss.item()
    same(w, [[1.0, 2.0]])


def test_cross_entropy_column_of_labels():
    with raises(ValueError):
        grid().cross_entropy(Tensor([[0], [1]])).item()


def test_one_hot_out_of_range():
    with raises(IndexError):
        Tensor([3]).one_hot(3).numpy()


@pytest.mark.parametrize("token", [4, -1])
def test_embedding_out_of_range(token):
    with raises(IndexError):
        Embedding(4, 2)(Tensor([token])).numpy()


def test_embedding_ignores_other_rows():
    e = Embedding(2, 1)
    e.weight.assign(Tensor([[1.0], [inf]]))
    same(e(Tensor([0])), [[1.0]])


def test_tensor_index_out_of_range():
    with raises(IndexError):
        Tensor([1.0, 2.0])[Tensor([0, 2])].numpy()


def test_gather_out_of_range():
    with raises(IndexError):
        grid().gather(1, Tensor([[0], [3]])).numpy()


def test_repeated_tokens_add_their_gradients():
    e = Embedding(3, 1)
    e(Tensor([1, 1, 2])).sum().backward([e.weight])
    same(e.weight.grad, [[0.0], [2.0], [1.0]])


OUT_OF_RANGE = {
    "one axis of two": lambda i: grid()[i * 0, i],
    "negative": lambda i: grid()[:, -i - 1],
    "gather negative": lambda i: grid().gather(1, -i.reshape(1, 1)),
    "scatter_add": lambda i: grid().scatter_add(1, i.reshape(1, 1), ones(1, 1)),
    "narrow": lambda i: grid().narrow(1, i, 1),
    "update": lambda i: grid().update_slice(ones(2, 1), i, 1),
    "update constant": lambda i: grid().update_slice(ones(2, 2), 2, 1),
    "empty table": lambda i: ones(0, 2)[i],
    "multiplied away": lambda i: Tensor([1, 2])[i] * 0,
    "wide": lambda i: grid()[(i.long() - 3) + 2**32],
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_out_of_range(name):
    with raises(IndexError):
        OUT_OF_RANGE[name](Tensor([3])).numpy()


def test_float_labels_are_refused():
    with raises(TypeError):
        grid().cross_entropy(Tensor([0.0, 1.0]))


def test_ignored_labels_count_for_nothing():
    w = param([[0.0, 0.0], [5.0, -inf]])
    loss = w.cross_entropy(Tensor([0, -100])).backward()
    close(loss, math.log(2))
    same(w.grad, [[-0.5, 0.5], [0, 0]])


def test_byte_labels_with_many_classes():
    close(Tensor.zeros(1, 300).cross_entropy(Tensor(np.array([255], np.uint8))), math.log(300))


def test_of_several_writes_to_one_place_the_last_counts():
    same(Tensor([1.0, 2.0]).scatter(0, Tensor([0, 0, 0]), Tensor([nan, 5.0, 4.0])), [4, 2])


@pytest.mark.parametrize("wrap", [lambda f: f, jit], ids=["plain", "jit"])
def test_a_bad_index_is_named(wrap):
    table = Tensor(np.zeros((4, 3), np.float32))
    loss = wrap(lambda ids, y: (table.embedding(ids) + table[ids * 2 - 1]).cross_entropy(y))
    loss(Tensor([0, 1]), Tensor([0, 1])).item()
    cases = {"9, at .1.": ([0, 9], [0, 0]), "5, at .0.": ([3, 0], [0, 0]), "-7": ([0, 0], [-7, 0])}
    for named, (ids, labels) in cases.items():
        with raises(IndexError, match=f"it is {named}"):
            loss(Tensor(ids), Tensor(labels)).item()


@pytest.mark.slow
def test_a_bad_index_that_comes_from_a_large_product_is_named():
    x = Tensor(np.ones((200, 200), np.float32))
    with raises(IndexError, match="it is 200, at"):
        x[(x @ x).int()[0]].numpy()
