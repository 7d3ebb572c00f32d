"""What a jitted function may be given, and what `jit` gives for a model."""

import collections
import copy
import dataclasses
import pickle

import numpy as np
import pytest

from uop_tensor import JitError, Tensor, dtypes, jit, nn


def counted(f):
    traces = []
    return jit(lambda *args, **named: (traces.append(1), f(*args, **named))[1]), traces


@dataclasses.dataclass
class Batch:
    x: Tensor
    more: list


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: Tensor
    more: tuple


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, more: {"x": x, "more": more},
        lambda x, more: collections.OrderedDict(x=x, more=more),
        lambda x, more: collections.UserDict(x=x, more=more),
        Batch,
        lambda x, more: Frozen(x, tuple(more)),
    ],
)
def test_batches_in_containers_are_data(pack):
    def total(batch):
        x, more = (batch.x, batch.more) if hasattr(batch, "x") else (batch["x"], batch["more"])
        return type(batch), {"sum": [x + more[0] * more[1]]}

    f, traces = counted(total)
    for k in (1.0, 2.0, 3.0):
        batch = pack(Tensor([k]), [np.float32([k]), 10])
        kind, result = f(batch=batch)
        assert (kind, result["sum"][0].item()) == (type(batch), 11 * k)
    assert len(traces) == 1
    assert f(batch=pack(Tensor([1.0]), [np.float32([1]), 20]))[1]["sum"][0].item() == 21


def test_the_keys_of_a_dict_and_their_order_are_in_the_signature():
    f = jit(lambda d: next(iter(d.values())) * 10 + d.get("b", 0))
    one, two = Tensor([1.0]), Tensor([2.0])
    batches = [{"a": one, "b": two}, {"b": one, "a": two}, {"a": one, "c": two}]
    assert [f(batch).item() for batch in batches] == [12, 11, 10]


def test_tensors_in_a_list_can_be_assigned():
    f, cache = jit(lambda cache: cache[0].assign(cache[0] + 1)), [Tensor([0.0])]
    f(cache), f(cache)
    assert cache[0].item() == 2


@pytest.mark.parametrize("change", [lambda d: d.pop("y"), lambda d: d.update(y=d["y"] + 1)])
def test_changing_a_container_among_the_arguments_is_refused(change):
    with pytest.raises(JitError, match="changes a dict"):
        jit(change)({"y": Tensor([1.0])})
    jit(lambda d: change(dict(d)))({"y": Tensor([1.0])})


class Foreign:
    """Like a PyTorch tensor: it converts to an array, changes in place and hashes by identity."""

    def __init__(self, array):
        self.array = np.asarray(array, np.float32)

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_array_likes_are_data():
    (f, traces), batch = counted(lambda x: Tensor(x) + 1), Foreign([0])
    f(batch)
    batch.array += 5
    assert (f(batch).item(), f(Foreign([7])).item(), len(traces)) == (6, 8, 1)


def test_an_array_like_that_is_needed_as_it_is():
    f, batch = jit(lambda x: Tensor(x.array) + 1), Foreign([0])
    f(batch)
    batch.array += 5
    assert f(batch).item() == 6


NOW, THEN = 1.7e9 + 30, np.array([1.7e9 + 20, 1.7e9 + 21])


@pytest.mark.parametrize(
    "f",
    [
        lambda t: Tensor([NOW], dtypes.f64) - t,
        lambda t: t - Tensor(NOW, dtypes.f64),
        lambda t: Tensor([NOW], dtypes.f64) - t[0],
        lambda t: Tensor(t, dtypes.f64),
        lambda t: Tensor(t, dtypes.i64),
        lambda t: Tensor(t),
        lambda t: Tensor(t - t.min()),
        lambda t: Tensor([2.0]) * (NOW - t),
        lambda t: Tensor([2.0]) * t,
    ],
)
def test_a_float64_array_is_narrowed_only_where_it_is_without_jit(f):
    compiled = jit(f)
    for then in (THEN, THEN - [3, 1]):
        got, expected = compiled(then), f(then)
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("dtype", [dtypes.u8, dtypes.i32])
@pytest.mark.parametrize("f", [lambda x, k: k + x, lambda x, k: x.maximum(k + 1)])
def test_a_numpy_integer_promotes_by_its_value(f, dtype):
    compiled, x = jit(f), Tensor([7], dtype)
    for k in map(np.int64, (3, 300, 9, 2**40, -1000)):
        got, expected = compiled(x, k), f(x, k)
        assert (got.dtype, got.tolist()) == (expected.dtype, expected.tolist())


class Model:
    def __init__(self):
        self.w = Tensor([2.0], requires_grad=True)
        self.fast = jit(self.forward)

    def forward(self, x):
        return x * self.w

    __call__ = forward


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_runs_its_own_weights(clone):
    x, holder, whole = Tensor([1.0]), Model(), jit(Model())
    holder.fast(x), whole(x)
    held, twin = clone(holder), clone(whole)
    holder.w.assign([9.0]), whole.w.assign([9.0])
    assert [f(x).item() for f in (holder.fast, held.fast, whole, twin)] == [9, 2, 9, 2]


def test_a_jitted_model_shares_its_attributes():
    model = Model()
    fast = jit(model)
    fast.w = Tensor([7.0], requires_grad=True)
    assert fast(Tensor([1.0])).item() == model(Tensor([1.0])).item() == 7
    model.w = Tensor([8.0], requires_grad=True)
    assert fast.w is model.w and [*nn.state_dict(fast)] == ["w"]


def test_assigning_a_gradient_that_came_from_outside():
    w = Tensor([1.0], requires_grad=True)
    halve = jit(lambda: w.grad.assign(w.grad / 2))
    w.grad = Tensor([8.0])
    halve(), halve()
    assert w.grad.item() == 2
