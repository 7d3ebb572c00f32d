"""`fast` math against float64."""

import math
import platform

import numpy as np
import pytest
from c_plans import Builder, context, same_bits

from uop_ir import Op, UOp

REFERENCES = {
    **{
        op: getattr(np, op)
        for op in ["exp2", "log2", "sqrt", "sin", "cos", "exp", "log", "expm1", "log1p", "tanh"]
    },
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x))),
    "erf": np.vectorize(math.erf),
}


def samples():
    """Floats of every size, more where the functions bend, and those near multiples of pi / 2."""
    rng = np.random.default_rng(0)
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 1e-45, -1e-45, 88.72, 88.73, -103.9]
    parts = [special, [127.99, 128, -149.4, 2**20], np.arange(1, 8193) ** 1.6 // 1 * (np.pi / 2)]
    parts += [rng.uniform(-reach, reach, 2**15) for reach in (1, 5, 160)]
    anything = rng.integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    return np.concatenate([*map(np.float32, parts), anything])


def ulps(found, true):
    """The error in units of the last place; infinite for a wrong NaN, infinity or sign."""
    rounded = true.astype(np.float32)
    unit = 2.0 ** np.maximum(np.frexp(true)[1] - 24, -149)
    error = np.where(true == 0, np.inf, abs(found - true) / unit)
    error[np.isnan(error) | (np.signbit(found) != np.signbit(true))] = np.inf
    return np.where(same_bits(found, rounded), 0, error)


@pytest.mark.parametrize(
    ("machine", "width"), [("native", 8), ("native", 16), ("no fused multiply-add", 4)]
)
def test_f32_is_within_three_ulp_and_the_same_in_scalars_and_vectors(monkeypatch, machine, width):
    if machine != "native":
        if platform.machine() != "x86_64":
            pytest.skip("needs x86-64")
        monkeypatch.setenv("CC", "cc -march=x86-64 -Wall -Wextra -Werror")
    builder, x = Builder(), samples()
    for name in REFERENCES:
        for lanes in (1, width):
            builder.map(name, lambda v, name=name: v.apply(Op(name)), x, lanes=lanes)
    arrays = builder.run(context("fast"))[1]
    for name, scalars, vectors in zip(REFERENCES, arrays[1::4], arrays[3::4], strict=True):
        with np.errstate(all="ignore"):
            error = ulps(vectors, REFERENCES[name](x.astype(np.float64)))
        assert error.max() <= 3, (name, x[error.argmax()], error.max())
        assert same_bits(scalars, vectors).all(), name


def test_f64_and_pow_follow_the_c_library():
    builder, x = Builder(), np.array([0.0, -0.0, 0.3, -2.0, 800.0, -800.0, np.inf, np.nan])
    for name in REFERENCES:
        builder.map(name, lambda v, name=name: v.apply(Op(name)), x, lanes=4)
    for base in (x, x.astype(np.float32)):
        builder.map("pow", lambda a, b: UOp(Op.POW, (a, b)), base, base[::-1] - 2, lanes=4)
    arrays = builder.run(context("fast"))[1]
    with np.errstate(all="ignore"):
        for reference, found in zip(REFERENCES.values(), arrays[1:-6:2], strict=True):
            np.testing.assert_allclose(found, reference(x), rtol=1e-15)
        for a, b, found in (arrays[-6:-3], arrays[-3:]):
            np.testing.assert_allclose(found, a**b, rtol=2 * np.finfo(a.dtype).eps)
