"""Small plans built by hand, and ways to run them."""

import dataclasses

import numpy as np

from uop_ir import AxisKind, Context, Kernel, Op, Plan, Storage, UOp, dtypes, interpret_plan
from uop_render_c import load, render

LOOP, UNROLL, VECTOR, THREAD = AxisKind.LOOP, AxisKind.UNROLL, AxisKind.VECTOR, AxisKind.THREAD


def context(numerics="exact", threads=2, portable=False):
    plain = Context(numerics, threads=threads, portable=portable)
    return dataclasses.replace(plain, target=render.target(plain))


def axes(*specs):
    """A range for each (count, kind)."""
    return [UOp.range(count, k, kind) for k, (count, kind) in enumerate(specs)]


def nest(ranges, *statements):
    for axis in reversed(ranges):
        statements = (axis.end(*statements),)
    return statements[0]


class Builder:
    """Collects kernels, each with its own arrays, into one plan: one compile tests many cases."""

    def __init__(self):
        self.arrays, self.kernels, self._params, self.owners = [], [], [], []

    def buffer(self, array):
        array = np.array(array).reshape(-1)
        param = UOp.buffer(len(self._params), dtypes.from_numpy(array.dtype), array.size)
        self._params.append(param)
        self.arrays.append(array)
        return param

    def output(self, dtype, size):
        return self.buffer(np.zeros(size, dtype.numpy))

    def kernel(self, name, *body):
        args = tuple(range(len(self.arrays) - len(self._params), len(self.arrays)))
        self.kernels.append(Kernel(name, tuple(self._params), body, args))
        self.owners += [name] * len(args)
        self._params = []

    def map(self, name, function, *inputs, lanes):
        """A kernel that applies `function` to each element. Its output is the last array."""
        size, sources = len(inputs[0]), [self.buffer(x) for x in inputs]
        outer, lane = axes((size // lanes, LOOP), (lanes, VECTOR))
        at = outer * lanes + lane
        value = function(*(source.at(at).load() for source in sources))
        self.kernel(name, nest([outer, lane], self.output(value.dtype, size).at(at).store(value)))

    @property
    def plan(self):
        buffers = (
            Storage(dtypes.from_numpy(a.dtype), a.size, k) for k, a in enumerate(self.arrays)
        )
        return Plan(tuple(buffers), tuple(self.kernels))

    def program(self, settings):
        return load(self.plan, render(self.plan, settings), settings)

    def run(self, settings):
        arrays = [array.copy() for array in self.arrays]
        return self.program(settings).run(arrays), arrays

    def expected(self, settings):
        arrays = [array.copy() for array in self.arrays]
        return interpret_plan(self.plan, arrays, settings), arrays

    def compare(self, found, expected):
        wrong = {
            owner: (k, a[~same][:3], b[~same][:3])
            for k, (owner, a, b) in enumerate(zip(self.owners, found, expected, strict=True))
            if not (same := same_bits(a, b)).all()
        }
        assert not wrong, wrong

    def check(self, settings):
        """Compiled code must leave every array, and fail the checks, as the interpreter does."""
        (fault, found), (verdict, expected) = self.run(settings), self.expected(settings)
        self.compare(found, expected)
        assert fault == verdict


def same_bits(a, b):
    """For each element, whether the bits are equal. Any NaN equals any NaN."""
    with np.errstate(invalid="ignore"):
        return (a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")) | ((a != a) & (b != b))


def matmul(builder, m, n, depth, lanes=8, seed=0):
    """A threaded product in tiles of 6 rows by 2 vectors, whose last rows are clamped."""
    rng = np.random.default_rng(seed)
    a, b = (builder.buffer(rng.standard_normal(k, np.float32)) for k in (m * depth, depth * n))
    out, acc = builder.output(dtypes.f32, m * n), UOp.alloc(0, dtypes.f32, 12 * lanes)
    across = n // (2 * lanes)
    t, k, i, j, lane = axes(
        (-(-m // 6) * across, THREAD), (depth, LOOP), (6, UNROLL), (2, UNROLL), (lanes, VECTOR)
    )
    row = (t // across * 6 + i).apply(Op.MIN, m - 1)
    column = t % across * (2 * lanes) + j * lanes + lane
    cell, tile = acc.at((i * 2 + j) * lanes + lane), [i, j, lane]
    product = a.at(row * depth + k).load() * b.at(k * n + column).load()
    body = t.end(
        nest(tile, cell.store(-0.0)),
        nest([k, *tile], cell.store(cell.load() + product)),
        nest(tile, out.at(row * n + column).store(cell.load())),
    )
    builder.kernel("matmul", body)
