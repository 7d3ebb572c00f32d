"""Ten times the program takes about ten times the work and memory, from text to C.

Work is counted in function calls, which unlike seconds are the same on every run.
"""

import cProfile
import gc
import tracemalloc

import pytest

import uop_ir
from uop_ir.driver.pipeline import render_plan

HEAD = """
%in = buffer 64 slot=0 dtype=f32
%out = buffer 64 slot=1 dtype=f32
%flat = load %in
%x0 = reshape %flat shape=[8 8]
"""
TAIL = """
%y = reshape %x{n} shape=[64]
%write = store %out %y
%done = after %out %write
"""
# Each step makes %x{j} from %x{k}, and has a constant of its own.
CONSTANT = "%c{k} = expand {j}.5 shape=[8 8]\n"
STEPS = {
    "elementwise": "%a{k} = mul %x{k} %c{k}\n%x{j} = max %a{k} %x0",
    "layers": "%a{k} = matmul %x{k} %x0\n%x{j} = max %a{k} %c{k}",
    "branches": "%a{k} = add %x0 %c{k}\n%b{k} = matmul %a{k} %x0\n%x{j} = add %x{k} %b{k}",
    "views": "%a{k} = permute %x{k} order=[1 0]\n%x{j} = add %a{k} %x{k}",
    "stores": """%m{k} = alloc 64 dtype=f32
        %f{k} = reshape %x{k} shape=[64]
        %s{k} = store %m{k} %f{k}
        %v{k} = after %m{k} %s{k}
        %l{k} = load %v{k}
        %r{k} = reshape %l{k} shape=[8 8]
        %x{j} = add %r{k} %x0""",
}


def compile_steps(step, n):
    text = HEAD + "\n".join((CONSTANT + step).format(k=k, j=k + 1) for k in range(n))
    module = uop_ir.parse(text + TAIL.format(n=n))
    plan, context, _ = uop_ir.make_plan(module.graph([module["done"]]))
    assert plan.kernels
    return render_plan(plan, context)


def calls(step, n):
    profile = cProfile.Profile()
    profile.runcall(compile_steps, step, n)
    return sum(entry.callcount for entry in profile.getstats())


def peak_bytes(step, n):
    gc.collect()
    tracemalloc.start()
    try:
        compile_steps(step, n)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, cost", [*((name, calls) for name in STEPS), ("elementwise", peak_bytes)]
)
def test_cost_grows_in_proportion(name, cost):
    compile_steps(STEPS[name], 2)  # imports
    n = 100 if name == "elementwise" else 12
    assert cost(STEPS[name], 10 * n) < 15 * cost(STEPS[name], n)
