"""The standard's own node cases: none is wrong, and none crashes.

A seeded share is run, with a case for every op. ONNX_CASES=all runs them all.
"""

import functools
import os
import random
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from uop_onnx import backend

pytestmark = pytest.mark.slow

EXTRA = 100  # the share has so many cases beyond one for each op
DRAWS = re.compile(r"bernoulli|training_dropout(?!_zero_ratio)|random|multinomial")


@functools.cache
def accepted():
    with warnings.catch_warnings(action="ignore"):
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    return [c for c in cases if not DRAWS.search(c.name) and backend.is_compatible(c.model)]


def share():
    shuffled = random.Random(0).sample(accepted(), len(accepted()))
    if os.environ.get("ONNX_CASES") == "all":
        return shuffled
    by_op = {c.model.graph.node[0].op_type: c for c in shuffled if len(c.model.graph.node) == 1}
    return [*by_op.values(), *shuffled[:EXTRA]]


def array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def check(case):
    for inputs, outputs in case.data_sets:
        results = backend.prepare(case.model).run([*map(array, inputs)])
        for got, want in zip(results, map(array, outputs), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
                continue
            # A 16-bit float may be off by a few of its last places, and a sum by its terms' error.
            rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-8}.get(want.dtype.name, 0))
            got, want = got.astype(float), want.astype(float)
            largest = np.abs(want[np.abs(want) < 1e4]).max(initial=1)
            np.testing.assert_allclose(got, want, rtol, max(case.atol, 1e-6 * largest))


def test_cases():
    assert len(accepted()) >= 1800
    failures = {}
    for case in share():
        try:
            check(case)
        except Exception as error:
            failures[case.name] = repr(error)[:300]
    assert failures == {}
