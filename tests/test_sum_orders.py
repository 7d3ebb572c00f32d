"""A plan that takes its sizes at run time gives the bits of the plan for those sizes alone,
for about the same work.

`UOP_FUZZ=20 pytest tests/test_sum_orders.py` draws twenty times as many sizes.
"""

import os
import random

import numpy as np
import pytest
from plan_counts import data, operations_at

import uop_ir
from uop_ir import Graph, Op, UOp, Window, band_of, dtypes
from uop_tensor import Tensor

ROUNDS = int(os.environ.get("UOP_FUZZ", "1"))


class Form:
    """Builds a program on axes that have letters for names, and perhaps run-time lengths."""

    def __init__(self, sizes, changing=""):
        self.sizes, self.inputs, self.names = sizes, [], []
        self.table = UOp.param(0, dtypes.i64, (len(sizes),))
        self.lengths = {a: self.table.index(k) for k, a in enumerate(sizes) if a in changing}

    def shape(self, axes):
        return tuple(self.sizes[a] for a in axes)

    def input(self, axes):
        self.inputs.append(UOp.param(1 + len(self.inputs), dtypes.f32, self.shape(axes)))
        self.names.append(axes)
        return self.inputs[-1]

    def spread(self, x, axes, to):
        x = x.permute([axes.index(a) for a in to if a in axes])
        return x.reshape(tuple(self.sizes[a] if a in axes else 1 for a in to)).expand(
            self.shape(to)
        )

    def fold(self, x, axes, kept, op=Op.ADD):
        order = [a for a in axes if a not in kept] + list(kept)
        x = x.permute([axes.index(a) for a in order])
        return x.reduce(op, len(axes) - len(kept), [self.lengths.get(a) for a in order])

    def product(self, a, b, spec):
        left, right, kept = spec.replace("->", ",").split(",")
        axes = "".join(dict.fromkeys(left + right))
        return self.fold(self.spread(a, left, axes) * self.spread(b, right, axes), axes, kept)

    def softmax(self, x, axes):
        rest = axes[:-1]
        e = (x - self.spread(self.fold(x, axes, rest, Op.MAX), rest, axes)).apply(Op.EXP)
        return e.apply(Op.FDIV, self.spread(self.fold(e, axes, rest), rest, axes))


def summed(axes, kept, op=Op.ADD):
    return lambda f: (f.fold(f.input(axes), axes, kept, op), kept)


def product(spec):
    left, right, kept = spec.replace("->", ",").split(",")
    return lambda f: (f.product(f.input(left), f.input(right), spec), kept)


def attention(f):
    p = f.softmax(f.product(f.input("amd"), f.input("and"), "amd,and->amn"), "amn")
    return f.product(p, f.input("and"), "amn,and->amd"), "amd"


def normed(f):
    x = f.input("mn")
    d = x - f.spread(f.fold(x, "mn", "m"), "m", "mn") * 0.01
    y = d * f.spread(f.fold(d * d, "mn", "m").apply(Op.SQRT), "m", "mn")
    return f.product(y, f.input("kn"), "mn,kn->mk"), "mk"


def channel_sums(f):
    """The convolution leaves its result channels-last, so the sum's terms lie across its lanes."""
    x = f.input("achw").pad([(0, 0), (0, 0), (0, 0), (2, 0)])
    patches = UOp(Op.WINDOW, (x,), Window((3,), (1,), (1,)))
    y = f.product(patches, f.input("oct"), "achwt,oct->aohw")
    return f.fold(y, "aohw", "o"), "o"


# Each program, with the largest capacity of each axis. A capital marks an axis that never changes.
PROGRAMS = {
    "all": (summed("n", ""), dict(n=70000)),
    "all of a matrix": (summed("mn", ""), dict(m=600, n=100)),
    "rows": (summed("mn", "m"), dict(m=40, n=20000)),
    "columns": (summed("mn", "n"), dict(m=6000, n=100)),
    "middle": (summed("amn", "an"), dict(a=8, m=300, n=40)),
    "leading": (summed("amn", "n"), dict(a=200, m=100, n=20)),
    "channels": (summed("achw", "c"), dict(a=40, c=20, h=30, w=30)),
    "greatest": (summed("mn", "m", Op.MAX), dict(m=8, n=70000)),
    "greatest of columns": (summed("mn", "n", Op.MAX), dict(m=300, n=100)),
    "product": (product("mk,kn->mn"), dict(m=200, k=3000, n=200)),
    "transposed product": (product("mk,nk->mn"), dict(m=100, k=3000, n=300)),
    "weight gradient": (product("akm,akn->mn"), dict(a=40, k=200, m=100, n=100)),
    "batch of rows": (product("amk,kn->amn"), dict(a=20, m=100, k=100, n=100)),
    "matrix by vector": (product("mk,k->m"), dict(m=100, k=12000)),
    "vector by matrix": (product("k,kn->n"), dict(k=3000, n=300)),
    "attention": (attention, dict(a=8, m=200, n=200, d=40)),
    "layer norm": (normed, dict(m=300, n=200, k=50)),
    "convolution": (channel_sums, dict(a=20, c=8, h=20, w=40, o=40, T=3)),
}


def compiled(program, sizes, changing=""):
    """A function from the true sizes to the program's result, on the same seeded numbers."""
    form = Form(sizes, changing)
    y, kept = program(form)
    y = y.prefix([form.lengths.get(a) for a in kept])
    run = uop_ir.compile(Graph.of([form.table, *form.inputs], [y]), default_numerics="fast").run

    def call(true):
        def within(axes):
            return tuple(slice(true[a]) for a in axes)

        rng, arrays = np.random.default_rng(0), [np.array(list(true.values()))]
        for axes in form.names:
            x = np.full(form.shape(axes), np.nan, np.float32)
            x[within(axes)] = rng.standard_normal([true[a] for a in axes], np.float32)
            arrays.append(x.ravel())
        out = np.zeros(y.shape, np.float32)
        run([*arrays, out.reshape(-1)])
        return out[within(kept)], arrays

    return call, form, y


def drawn(rng, most):
    return rng.choice([rng.randint(2, min(most, 16)), *[rng.randint(max(most // 8, 2), most)] * 3])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("name", PROGRAMS)
def test_run_time_lengths_give_the_bits_of_static_sizes(name, seed):
    (program, most), rng = PROGRAMS[name], random.Random(f"{name} {seed}")
    free = [a for a in most if a.islower()]
    changing = rng.sample(free, rng.randint(1, len(free)))
    room = {a.lower(): drawn(rng, n) if a in free else n for a, n in most.items()}
    padded, form, y = compiled(program, room, changing)
    true = {a: rng.randint(band_of(n)[0], n) if a in changing else n for a, n in room.items()}
    found, arrays = padded(true)
    wanted, _ = compiled(program, true)[0](true)
    assert found.tobytes() == wanted.tobytes(), (room, true, changing)

    reference = np.zeros(y.shape, np.float32)
    graph = Graph.of([form.table, *form.inputs], [y])
    if max(u.size for u in uop_ir.toposort([y])) < 1 << 24:
        uop_ir.interpret(graph, [*arrays, reference.reshape(-1)], uop_ir.Context("fast"))
        reference = reference[tuple(map(slice, found.shape))]
        np.testing.assert_allclose(found, reference, atol=1e-4 * max(abs(reference).max(), 10))


@pytest.mark.parametrize("name", PROGRAMS)
def test_work_follows_the_run_time_lengths(name):
    """Each long axis in turn is filled to a quarter, so a loop that ran on would cost fourfold."""
    program, most = PROGRAMS[name]
    true = {a.lower(): n for a, n in most.items()}

    def operations(axis, times):
        form = Form(true | {axis: true[axis] * times}, axis if times > 1 else "")
        y, kept = program(form)
        graph = Graph.of([form.table, *form.inputs], [y.prefix(list(map(form.lengths.get, kept)))])
        return operations_at(uop_ir.make_plan(graph, default_numerics="fast")[0], [*true.values()])

    for axis in (a for a in most if a.islower() and most[a] >= 40):
        assert operations(axis, 4) < 1.5 * operations(axis, 1), axis


@pytest.mark.parametrize("rows", [2, 512])
def test_a_product_is_rounded_even_if_its_sum_reuses_the_memory_of_the_other_operand(rows):
    """In a tile of rows, `u` takes the place of `t`, and so looks like a fold's `t += x * s`."""

    def formula(x, sqrt, greatest):
        t = sqrt(x * x + 1)
        u = t + x * greatest(t)
        return u * greatest(u) + greatest(u * -1)

    x = data(rows, 300)
    found = formula(x, Tensor.sqrt, lambda a: a.amax(1, keepdim=True))
    wanted = formula(x.numpy(), np.sqrt, lambda a: a.max(1, keepdims=True))
    np.testing.assert_array_equal(found.numpy(), wanted)
