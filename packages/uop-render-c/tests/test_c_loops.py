"""Loops, addresses, registers and transposes: against the interpreter, and as text."""

import dataclasses
import itertools
import platform
import re
import shutil
import subprocess

import numpy as np
import pytest
from c_plans import LOOP, THREAD, UNROLL, VECTOR, Builder, axes, context, matmul, nest

from uop_ir import Note, Op, UOp, dtypes
from uop_render_c import render
from uop_render_c.runtime.compiler import FLAGS

f32, i32, i64 = dtypes.f32, dtypes.i32, dtypes.i64


def noise(size, dtype=f32):
    values = np.random.default_rng(size).uniform(0, 200, size)
    return values < 100 if dtype is dtypes.bool else values.astype(dtype.numpy)


def add_transposes(builder):
    sizes = [(f32, w) for w in (2, 4, 8, 16)] + [(dtypes.f64, 4), (dtypes.bf16, 8)]
    for dtype, w in [*sizes, (dtypes.u8, 16), (dtypes.bool, 8)]:
        count = 2 * w + 1 if w < 16 else w
        x, out = builder.buffer(noise(w * 37, dtype)), builder.output(dtype, count * w)
        u, lane = axes((count, UNROLL), (w, VECTOR))
        read = x.at(lane.apply(Op.MIN, w - 2) * 37 + u + 2).load()
        builder.kernel(f"t_{dtype}_{w}", nest([u, lane], out.at(u * w + lane).store(read)))


def add_strides(builder):
    for stride, dtype in itertools.product((-1, 0, 2, 3), (f32, dtypes.bool)):
        x, out = builder.buffer(noise(46, dtype)), builder.output(dtype, 32)
        i, lane = axes((2, LOOP), (8, VECTOR))
        at = (i * 8 + lane) * stride + (45 - 15 * max(stride, 0))
        builder.kernel(f"by{stride}", nest([i, lane], out.at(i + lane * 4).store(x.at(at).load())))
    x, ids, out = builder.buffer(noise(9)), builder.buffer(noise(16, i32)), builder.output(f32, 16)
    i, lane = axes((2, LOOP), (8, VECTOR))
    at = i * 8 + lane
    gathered = x.at(ids.at(at).load().cast(i64).apply(Op.MAX, 0) % 9).load()
    builder.kernel("gather", nest([i, lane], out.at(at).store(gathered + at.cast(f32))))


def add_windows(builder):
    """Offsets that are in a row in some vectors and not in others."""
    offsets = {
        "clamp": lambda k: (k - 3).maximum(0).apply(Op.MIN, 29),
        "rows": lambda k: k // 11 * 13 + k % 11,
        "repeat": lambda k: k % 11,
        "halves": lambda k: k // 2,
        "padded rows": lambda k: (k // 11 - 1).maximum(0) * 10 + (k % 11 - 1).maximum(0),
        "zigzag": lambda k: k // 2 * 2 + (k % 8 // 2 % 3).apply(Op.MIN, 1) + k % 2,
        "ends match": lambda k: (k - 9).maximum(0).apply(Op.MIN, 1) * -1 + k + k // 13,
    }
    for name, offset in offsets.items():
        x, out = builder.buffer(noise(64)), builder.output(f32, 40)
        i, lane = axes((5, LOOP), (8, VECTOR))
        at = i * 8 + lane
        value = (at - 3).lt(0).where(UOp.const(0, f32), x.at(offset(at)).load())
        builder.kernel(name, nest([i, lane], out.at(at).store(value)))


def add_sums(builder):
    """Lanes of a vector accumulator read as scalars and as halves, and a guarded tail."""
    x, out, acc = builder.buffer(noise(40)), builder.output(f32, 6), UOp.alloc(0, f32, 8)
    total = UOp.alloc(1, f32, 1).at(0)
    k, lane, u, half = axes((5, LOOP), (8, VECTOR), (8, UNROLL), (4, VECTOR))
    builder.kernel(
        "horizontal",
        lane.end(acc.at(lane).store(0.0)),
        nest([k, lane], acc.at(lane).store(acc.at(lane).load() + x.at(k * 8 + lane).load())),
        total.store(0.0),
        u.end(total.store(total.load() + acc.at(u).load())),
        out.at(0).store(total.load()),
        acc.at(3).store(total.load()),
        half.end(out.at(half + 1).store(acc.at(half).load() * acc.at(half + 4).load())),
    )
    x, out = builder.buffer(noise(10)), builder.output(f32, 12)
    (t,) = axes((4, THREAD))
    row = UOp.range((t * -3 + 10).apply(Op.MIN, 3), 1)
    guard = UOp.range(t.lt(2).cast(i64), 2)
    cell = out.at(t * 3 + row)
    builder.kernel(
        "dynamic",
        t.end(
            row.end(cell.store(x.at((t * 3 + row).apply(Op.MIN, 9)).load())),
            guard.end(out.at(t * 3).store(-1.0)),
        ),
    )


def add_extremes(builder):
    """A running maximum that starts at INT_MIN, of values that are negations."""
    for term in (lambda x: x.cast(dtypes.bool).cast(i32), lambda x: -x.lt(99.0).cast(i32)):
        x, out = builder.buffer(noise(16)), builder.output(i32, 8)
        k, lane = axes((2, LOOP), (8, VECTOR))
        best = UOp.alloc(0, i32, 8).at(lane)
        step = best.store(best.load().maximum(term(x.at(k * 8 + lane).load())))
        start, stop = best.store(-(2**31)), out.at(lane).store(best.load())
        builder.kernel("extreme", lane.end(start), nest([k, lane], step), lane.end(stop))


def add_choices(builder):
    """A scalar condition between vectors, and tile rows read from what the kernel wrote."""
    for dtype in dtypes.all:
        x, out = builder.buffer(noise(24, dtype)), builder.output(dtype, 24)
        i, lane = axes((3, LOOP), (8, VECTOR))
        value = i.lt(2).where(x.at(i * 8 + lane).load(), 0)
        builder.kernel(f"choose_{dtype}", nest([i, lane], out.at(i * 8 + lane).store(value)))
    x, out = builder.buffer(noise(40)), builder.output(f32, 24)
    t, k, u, lane = axes((2, LOOP), (8, LOOP), (3, UNROLL), (8, VECTOR))
    cell, scalar = out.at(u * 8 + lane), x.at((t * 3 + u).apply(Op.MIN, 4) * 8 + k).load()
    bump = x.at(t * 24 + k).store(x.at(t * 24 + k).load() + 1.0)
    builder.kernel("rows", nest([t, k], bump, nest([u, lane], cell.store(cell.load() + scalar))))


def add_reloads(builder):
    """A load is shared only until its memory is written, in a loop as well."""
    x = builder.buffer(np.int32([3, 1, 1, 1]))
    first, twice = x.at(0).load(), x.at(1).load() * 2
    r = UOp.range(first, 0)
    builder.kernel(
        "reload",
        x.at(2).store(twice),
        x.at(1).store(twice + twice),
        r.end(x.at(1).store(twice), x.at(0).store(first + 1)),
        x.at(3).store(twice + first),
    )
    x = builder.buffer(noise(9))
    (u,) = axes((8, UNROLL))
    builder.kernel("smear", u.end(x.at(u + 1).store(x.at(u).load())))


def add_parts(builder):
    """Large scratch in threads, and a statement after them."""
    x, out = builder.buffer(noise(64)), builder.output(f32, 33)
    big = UOp.alloc(0, f32, 3_000_000)
    t, i = axes((32, THREAD), (64, LOOP))
    spread = t.end(
        i.end(big.at(i * 40_000).store(x.at(i).load() + t.cast(f32))),
        out.at(t).store(big.at(t * 80_000).load()),
    )
    builder.kernel("parts", spread, out.at(32).store(out.at(0).load() + out.at(31).load()))


def add_checks(builder):
    for code, bad, kind in [(7, 3, THREAD), (4, 61, THREAD), (2, 99, LOOP), (5, 0, LOOP)]:
        x = builder.buffer(np.arange(64) != bad)
        t, lane = axes((8, kind), (8, VECTOR))
        builder.kernel("check", nest([t, lane], UOp(Op.CHECK, (x.at(t * 8 + lane).load(),), code)))


def everything():
    builder = Builder()
    matmul(builder, 13, 32, 5)
    for add in (add_transposes, add_strides, add_windows, add_sums, add_reloads, add_parts):
        add(builder)
    add_extremes(builder)
    add_choices(builder)
    add_checks(builder)
    return builder


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_loops_match_the_interpreter(monkeypatch, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", f"{compiler} -Wall -Wextra -Werror")
    everything().check(context(threads=3))


def test_an_alloc_outlives_a_thread_loop():
    builder, kept = Builder(), UOp.alloc(0, f32, 1).at(0)
    x, (t,) = builder.buffer(np.float32([5, 6, 7])), axes((2, THREAD))
    swap = kept.store(x.at(0).load()), t.end(x.at(t).store(1.0)), x.at(2).store(kept.load())
    builder.kernel("kept", *swap)
    assert builder.run(context())[1][0].tolist() == [1, 1, 5]


def test_only_accumulations_are_fused():
    builder, x = Builder(), noise(8) * np.float32(1e15)
    builder.map("cancel", lambda a, b: a * a - b * b, x, x, lanes=8)
    matmul(builder, 13, 32, 50)
    _, (*_, difference, a, b, product) = builder.run(context("fast"))
    assert not difference.any()
    expected = a.reshape(13, 50).astype(float) @ b.reshape(50, 32)
    np.testing.assert_allclose(product.reshape(13, 32), expected, atol=1e-5)
    assert "fma" not in render(builder.plan, context("exact"))


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_a_matmul_step_is_two_loads_six_broadcasts_and_twelve_fmas(compiler):
    if platform.machine() != "x86_64" or not shutil.which(compiler):
        pytest.skip(f"needs {compiler} for x86-64")

    builder = Builder()
    matmul(builder, 100, 64, 301)
    command = [compiler, *FLAGS, "-march=haswell", "-S", "-xc", "-", "-o", "-"]
    source = render(builder.plan, context("fast"))
    text = subprocess.run(command, input=source, capture_output=True, text=True, check=True).stdout
    (loop,) = [
        block for block in re.split(r"^\.L\w+:|\tj\w+\t", text, flags=re.M) if "vfm" in block
    ]
    found = re.findall(r"^\t(v[a-z]+)", loop, re.M)
    assert sorted(found) == ["vbroadcastss"] * 6 + ["vfmadd"] * 12 + ["vmovups"] * 2
    assert "%rsp" not in loop


def test_a_transpose_loads_vectors():
    builder = Builder()
    x, out = builder.buffer(noise(800)), builder.output(f32, 64)
    u, lane = axes((8, UNROLL), (8, VECTOR))
    builder.kernel("t", nest([u, lane], out.at(u * 8 + lane).store(x.at(lane * 100 + u).load())))
    source = render(builder.plan, context())
    assert source.count("p0[") == source.count("at_f32x8(&p0[") == 8


def test_equal_kernels_share_a_function():
    builder = Builder()
    for _ in range(3):
        builder.map("twice", lambda x: x * 2, noise(8), lanes=8)
    assert render(builder.plan, context()).count("* splat_f32x8(2.0f)") == 1
    builder.check(context())


def test_names_never_become_code():
    builder, attack = Builder(), 'é */ int main( "\\\n#error ??/'
    builder.map(attack, lambda x: x * 2, noise(8), lanes=8)
    builder.kernels[0] = dataclasses.replace(builder.kernels[0], note=Note(attack))
    assert "#error" not in render(builder.plan, context())
    builder.check(context())


def test_depth_costs_no_recursion():
    builder = Builder()
    x = builder.buffer(np.int32([1]))
    value = x.at(0).load()
    for k in range(1500):
        value = value * 3 ^ k
    builder.kernel("deep", nest(axes(*[(1, LOOP)] * 1100), x.at(0).store(value)))
    expected = 1
    for k in range(1500):
        expected = i32.convert(expected * 3) ^ k
    assert builder.run(context())[1][0][0] == expected
