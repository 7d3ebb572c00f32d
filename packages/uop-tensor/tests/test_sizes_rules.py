"""A padded graph gives the bits of the true one, whatever its padding holds.

Both run in the interpreter, so many programs and sizes cost little.
"""

import numpy as np
import pytest

import uop_ir
from uop_ir import FaultError, UOp
from uop_tensor import Tensor
from uop_tensor.engine.sizes.form import split_record
from uop_tensor.engine.sizes.pattern import Pattern
from uop_tensor.engine.sizes.plan import PaddedPlan
from uop_tensor.engine.value import Walk, params_for


def data(*shape, grad=False):
    values = np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)
    return Tensor(values, requires_grad=grad)


def labels(n, below):
    return Tensor(np.random.default_rng(n).integers(0, below, n))


def seeded(f):
    Tensor.manual_seed(0)
    return f()


# Each takes x of shape (m, n, 4).
PROGRAMS = {
    "sum": lambda x, m, n: x.sum((0, 1)),
    "mean": lambda x, m, n: x.mean(1),
    "variance": lambda x, m, n: x.var((0, 1), unbiased=True),
    "max": lambda x, m, n: (-x.abs()).amax(1),
    "product": lambda x, m, n: x.prod(1),
    "argmin": lambda x, m, n: x.argmin(1) + x[:, 0],
    "softmax": lambda x, m, n: x.softmax(1),
    "layer norm": lambda x, m, n: x.transpose(1, 2).layer_norm(),
    "linear": lambda x, m, n: x @ data(4, 5),
    "attention": lambda x, m, n: x.scaled_dot_product_attention(x, x, is_causal=True),
    "python number": lambda x, m, n: x / n**0.5 + m,
    "flatten": lambda x, m, n: x.reshape(-1).cumsum(0),
    "swap by reshape": lambda x, m, n: x.reshape(n, 2, m, 2),
    "upsampling": lambda x, m, n: x.permute(2, 0, 1)[None].interpolate(scale_factor=2),
    "inner merge": lambda x, m, n: x.permute(2, 0, 1).reshape(2, -1).cumsum(1),
    "flip": lambda x, m, n: x.flip((0, 1)) * x,
    "roll": lambda x, m, n: x.roll(n // 3, 1),
    "cat": lambda x, m, n: Tensor.cat([x, data(m, 3, 4), x[:, 1:]], 1),
    "stack": lambda x, m, n: Tensor.stack([x, x * 2], 1),
    "repeat": lambda x, m, n: x.repeat(1, 2, 1),
    "pad": lambda x, m, n: x.pad((0, 0, 2, 3)),
    "pad by a size": lambda x, m, n: x.pad((0, 0, n // 2, 2)),
    "pad to a size": lambda x, m, n: x.pad((0, 0, 0, 50 - n), value=2.0),
    "ends": lambda x, m, n: x[:, -1] + x[:, n // 2],
    "halves": lambda x, m, n: x[:, n - n // 2 :] * x[:, : n // 2],
    "table": lambda x, m, n: x + data(40, 4)[:n] * data(40, 4)[-n:],
    "lookup": lambda x, m, n: x[:, labels(n + 3, n) - n],
    "gather": lambda x, m, n: x.gather(1, x.argsort(1)),
    "embedding": lambda x, m, n: x[0].embedding(labels(m, n)),
    "scatter": lambda x, m, n: x[0].scatter(0, labels(4 * m, n).reshape(m, 4), x[:, 0]),
    "update": lambda x, m, n: data(m, 50, 4).update_slice(x, Tensor(50 - n), 1),
    "update a changing axis": lambda x, m, n: x.update_slice(x[:, :2] * 3, n - 2, 1),
    "sort": lambda x, m, n: x.sort(1, descending=True).values,
    "sort integers": lambda x, m, n: x[:, (labels(n, 2) * (2**63 - 1)).argsort()],
    "topk": lambda x, m, n: x.topk(2, 1).values,
    "cumprod": lambda x, m, n: x.cumprod(1),
    "triangle": lambda x, m, n: x[:, :, 0].tril(),
    "convolution": lambda x, m, n: x.permute(2, 0, 1)[None].conv2d(data(2, 4, 3, 3), padding=1),
    "strided": lambda x, m, n: x.transpose(1, 2).conv1d(data(2, 4, 3), stride=2, padding=1),
    "pooling": lambda x, m, n: x.permute(2, 0, 1)[None].max_pool2d(2),
    "cross entropy": lambda x, m, n: x[..., 0].cross_entropy(labels(m, n)),
    "division": lambda x, m, n: x * (7 // (labels(n, 3) + 1))[:, None],
    "cast": lambda x, m, n: x * (x * 9).int(),
    "dropout": lambda x, m, n: seeded(lambda: x.dropout(0.5, True)),
}
# Within these, no capacity need grow, and no quotient by 2 or 3 falls to 1.
SIZES = [(5, 19), (7, 31), (6, 23), (7, 21)]


def record(program, m, n):
    x = data(m, n, 4, grad=True)
    y = program(x, m, n)
    (y * y).sum().backward()
    walk = Walk([y._value, x.grad._value])
    return walk, *split_record(walk, walk.inputs)


def arrays_of(walk):
    return [x.block.array.reshape(x.type[1]) for x in walk.inputs]


def evaluate(outputs, params, arrays):
    given = dict(zip(params, map(UOp.array, arrays), strict=True))
    return uop_ir.evaluate(uop_ir.substitute(outputs, given))


def with_garbage(array, shape):
    whole = np.full(shape, np.nan if array.dtype.kind == "f" else 0, array.dtype)
    if array.dtype.kind == "i":
        whole.reshape(-1)[::2] = np.iinfo(array.dtype).min
    whole[tuple(map(slice, array.shape))] = array
    return whole


def run_padded(walk, pattern, numbers):
    plan = PaddedPlan(walk, walk.inputs, pattern, numbers, {})
    arrays = [with_garbage(a, x.shape) for a, x in zip(arrays_of(walk), plan.inputs, strict=False)]
    found = evaluate(plan.outputs, plan.inputs, [*arrays, plan.values_in(numbers)])
    return [y[tuple(map(slice, x.type[1]))] for y, x in zip(found, walk.roots, strict=True)]


@pytest.mark.parametrize("name", PROGRAMS)
def test_padding_changes_no_value_and_no_gradient(name):
    by_form = {}
    for m, n in SIZES:
        walk, form, numbers = record(PROGRAMS[name], m, n)
        by_form.setdefault(form, []).append((walk, numbers))
    records = max(by_form.values(), key=len)
    assert len(records) >= 2, "the form must not change with every size"
    pattern = Pattern(records[0][1])
    for _, numbers in records:
        pattern = pattern.widened(numbers)
    for walk, numbers in records[-2:]:
        params = params_for(walk.inputs)
        wanted = evaluate(walk.lower(params), params.values(), arrays_of(walk))
        for got, want in zip(run_padded(walk, pattern, numbers), wanted, strict=True):
            assert (got.shape, got.tobytes()) == (want.shape, want.tobytes())


@pytest.mark.parametrize(
    "program",
    [
        lambda x, n: x[Tensor([n])],
        lambda x, n: x.narrow(0, Tensor(n - 1), 2),
        lambda x, n: x.update_slice(x[:2], Tensor(n - 1)),
        lambda x, n: Tensor(uop_ir.UOp.index(x.uop, Tensor(n).uop)),
        lambda x, n: 1 // (Tensor.arange(n) - (n - 1)),
    ],
)
def test_a_fault_past_the_true_size_is_not_hidden_by_the_capacity(program):
    walks = [Walk([program(data(n), n)._value]) for n in (19, 21)]
    first, second = (split_record(walk, walk.inputs)[1] for walk in walks)
    with pytest.raises(FaultError):
        run_padded(walks[1], Pattern(first).widened(second), second)


def test_a_plan_that_leans_on_two_sizes_being_related_serves_no_others():
    def numbers_of(old, new):
        walk = Walk([data(*old).reshape(new)._value])
        return walk, split_record(walk, walk.inputs)[1]

    _, first = numbers_of((40, 36), (20, 2, 36))
    walk, second = numbers_of((48, 40), (24, 2, 40))
    _, related = numbers_of((44, 38), (22, 2, 38))
    plan = PaddedPlan(walk, walk.inputs, Pattern(first).widened(second), second, {})
    assert all(u.op is not uop_ir.Op.GATHER for u in uop_ir.toposort(plan.outputs))
    assert plan.values_in(related) is not None

    _, first = numbers_of((40, 36), (20, 2, 18, 2))
    walk, second = numbers_of((48, 40), (24, 2, 20, 2))
    _, unrelated = numbers_of((40, 44), (22, 2, 20, 2))
    plan = PaddedPlan(walk, walk.inputs, Pattern(first).widened(second), second, {})
    assert plan.pattern.values_in(unrelated) is not None
    assert plan.values_in(unrelated) is None


def test_a_pattern_keeps_apart_numbers_that_once_differed():
    pattern = Pattern(np.array([7, 3, 7, 14])).widened(np.array([9, 3, 9, 18]))
    assert pattern.values_in(np.array([5, 3, 5, 11])).tolist() == [5, 11]
    assert pattern.values_in(np.array([5, 3, 6, 10])) is None
    assert pattern.values_in(np.array([5, 4, 5, 10])) is None
    wider = pattern.widened(np.array([5, 4, 6, 5]))
    assert wider.values_in(np.array([1, 2, 3, 4])).tolist() == [1, 2, 3, 4]
