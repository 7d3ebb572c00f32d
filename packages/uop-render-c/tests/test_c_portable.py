"""Portable C: standard, small, and with no loop that the plan does not have."""

import ctypes
import re
import shutil
import subprocess

import numpy as np
import pytest
from c_plans import UNROLL, Builder, axes, context, matmul
from test_c_elementwise import edges
from test_c_loops import add_reloads, add_sums, add_transposes

from uop_ir import MATH_OPS, Kernel, Op, Plan, Storage, UOp, dtypes
from uop_render_c import render

f32 = dtypes.f32


def run(folder, source, arrays, compiler="gcc", times=1):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    (folder / "a.c").write_text(source)
    flags = "-std=c11 -pedantic -Wall -Wextra -Werror -O2 -ffp-contract=off -shared -fPIC"
    subprocess.run([compiler, *flags.split(), "a.c", "-o", "a.so", "-lm"], cwd=folder, check=True)
    arrays = [array.copy() for array in arrays]
    for _ in range(times):
        ctypes.CDLL(str(folder / "a.so")).kernel(*(ctypes.c_void_p(a.ctypes.data) for a in arrays))
    return arrays


def test_the_target_has_no_vectors_or_threads():
    target = context(portable=True).target
    assert (target.vector_bytes, target.threads) == (0, False)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_any_plan_is_standard_c(tmp_path, compiler):
    builder, settings = Builder(), context(portable=True)
    matmul(builder, 7, 4, 3, lanes=2)
    for add in (add_transposes, add_sums, add_reloads):
        add(builder)
    for op in (Op.EXP2, Op.LOG2, Op.SQRT, Op.SIN):
        builder.map(op, lambda x, op=op: x.apply(op), edges(f32), lanes=4)
    source = render(builder.plan, settings)
    assert not re.search(r"\b(while|do|goto|malloc|vector_size)\b", source)
    builder.compare(run(tmp_path, source, builder.arrays, compiler), builder.expected(settings)[1])


def test_fast_math_is_standard_c_too(tmp_path):
    builder = Builder()
    for op in sorted(MATH_OPS - {Op.POW}):
        builder.map(op, lambda x, op=op: x.apply(op), np.float32([0.3, 7]), lanes=2)
    source = render(builder.plan, context("fast", portable=True))
    found = run(tmp_path, source, builder.arrays, "clang")
    np.testing.assert_allclose(found, builder.expected(context())[1], rtol=1e-5)


def test_copies_and_zeros_need_no_loop(tmp_path):
    a, b, (u,) = UOp.buffer(0, f32, 32), UOp.buffer(1, f32, 32), axes((30, UNROLL))
    copy = (u.end(a.at(u + 1).store(b.at(u).load())),)
    bump = (a.at(0).store(a.at(0).load() + 1.0),)
    kernels = [("in", copy, (3, 0)), ("bump", bump, (3, 0)), ("out", copy, (1, 3))]
    given = Storage(f32, 32, 0), Storage(f32, 32, 2), Storage(dtypes.bool, 1, 7)
    plan = Plan(
        (*given, Storage(f32, 32, zeroed=True)),
        tuple(Kernel(name, (a, b), body, args) for name, body, args in kernels),
    )
    source = render(plan, context(portable=True))
    assert re.search(r"void kernel\(float \*b0, float \*b1, bool \*b2\)", source)
    assert "for" not in source
    assert len(source) < 900
    x = np.arange(32, dtype=np.float32)
    found = run(tmp_path, source, [x, x * 0, np.zeros(1, bool)], times=2)[1]
    assert found.tolist() == [0, 1, *range(29), 0]
