"""Kernels that are scheduled already get few of GCC's passes, and must not suffer for it."""

import re

import numpy as np
import pytest

import uop_ir
from uop_render_c import cpu, load
from uop_render_c.abi import CUT, SCHEDULED
from uop_tensor import Tensor

pytestmark = pytest.mark.skipif(not cpu.vector_unit()[0], reason="needs vectors")

PROGRAMS = {
    "product": lambda x: x @ x.T,
    "softmax": lambda x: x[:16].softmax(),
    "norm": lambda x: x[:16].layer_norm().gelu(),
    "convolution": lambda x: x.reshape(2, 4, 32, 48).conv2d(x[:32, :9].reshape(8, 4, 3, 3)).relu(),
}
VALUES = np.random.default_rng(0).standard_normal((96, 128), np.float32)


def compiled(program, numerics="fast"):
    x = Tensor(VALUES)
    graph = uop_ir.Graph.of([x.uop], [program(x).uop])
    with uop_ir.options(numerics=numerics, opt=1):
        return uop_ir.compile(graph)


def scheduled(source):
    return [piece.endswith(SCHEDULED) for piece in source.split(CUT)[1:-1]]


@pytest.mark.parametrize("name", PROGRAMS)
def test_few_passes_give_the_bits_of_all(name):
    few = compiled(PROGRAMS[name])
    assert any(scheduled(few.source))
    every = load(few.plan, few.source.replace(SCHEDULED, ""), few.context)
    a, b = (np.zeros(few.graph.buffers[1].size, np.float32) for _ in range(2))
    few.run([VALUES, a])
    every.run([VALUES, b, *few.constants])
    assert a.any()
    assert a.tobytes() == b.tobytes()


def test_scalar_loops_and_much_math_get_all_the_passes():
    assert not all(scheduled(compiled(lambda x: x.flatten().cumsum(0)).source))
    assert not any(scheduled(compiled(Tensor.exp, "exact").source))
    assert not any(scheduled(compiled(lambda x: (x[:, None] + x).exp()).source))


def test_a_kernel_that_does_most_of_a_long_plans_work_gets_all_the_passes():
    def product(x):
        tall = x.repeat(8, 1).contiguous()
        return tall @ tall.T

    assert scheduled(compiled(product).source) == [True, False]


def test_a_loss_and_a_lookup_use_no_vector_wider_than_a_register():
    labels = Tensor(np.arange(96), uop_ir.dtypes.i64)
    for program in (lambda x: x.cross_entropy(labels), lambda x: x[labels] * 2):
        assert f"i64x{cpu.vector_unit()[0] // 4}" not in compiled(program).source


def test_a_scalar_that_a_loop_leaves_alone_is_read_before_it():
    source = compiled(lambda x: x * x[:, :1]).source
    (loop,) = (x for x in re.findall(r"for \(.*\) \{\n([^{}]*)\}", source) if "splat_" in x)
    assert loop.count("p1[") == 1


def test_the_inner_loop_of_a_product_multiplies_no_index():
    source = compiled(PROGRAMS["product"]).source
    loops = [loop for loop in re.findall(r"for \(.*\) \{\n([^{}]*)\}", source) if "fma_" in loop]
    assert loops
    assert not any(" * " in loop for loop in loops)
