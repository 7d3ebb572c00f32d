"""A quick run of the Tensor fuzzer, and evidence that it can see a miscompile."""

import shutil
from dataclasses import replace

import pytest
from tensor_fuzz import Setup, can_sanitize, failures
from tensor_program_parts import DTYPES
from tensor_programs import generate

import uop_ir
from uop_ir import Op, UOp
from uop_ir.driver.compiled import OBSERVERS
from uop_render_c import render
from uop_tensor import plan

slow = pytest.mark.slow
SETUPS = [
    Setup("exact", "gcc"),
    Setup("fast", "clang", jit=True),
    Setup("fast", "gcc", sanitized=True),
    pytest.param(Setup("exact", "clang", sanitized=True), marks=slow),
    pytest.param(Setup("exact", "clang", jit=True, vector=(64, 32)), marks=slow),
    pytest.param(Setup("fast", "gcc", vector=(16, 32)), marks=slow),
]

ENDINGS = ["over", "tiny", "again"]
# Only a hand-written loop is ever PARALLEL.
SCHEDULED_KINDS = set(uop_ir.AxisKind) - {uop_ir.AxisKind.PARALLEL}


def check(seeds, setup):
    if not shutil.which(setup.cc):
        pytest.skip(f"{setup.cc} is not installed")
    if setup.sanitized and not can_sanitize(setup.cc):
        pytest.skip(f"{setup.cc} cannot run ASan and UBSan here")
    return failures([setup.calls(seed) for seed in seeds], setup)


@pytest.mark.parametrize("setup", SETUPS, ids=str)
def test_random_tensor_programs(setup):
    first = 100_000 + 15 * (sum(str(setup).encode()) % 1000)
    if reports := check(range(first, first + 15), setup):
        pytest.fail("\n\n".join(reports), pytrace=False)


@pytest.mark.parametrize("kind", ["state", *(pytest.param(k, marks=slow) for k in ENDINGS)])
def test_programs_that_are_called_again_run_in_place_or_padded(kind):
    ran = []
    OBSERVERS.append(lambda compiled, _: ran.append(compiled))
    try:
        reports = check(range(1, 4), Setup(jit=kind != "tiny", sanitized=True, kind=kind))
    finally:
        OBSERVERS.pop()
    if reports:
        pytest.fail("\n\n".join(reports), pytrace=False)
    if kind == "state":
        assert any(compiled.graph.spared for compiled in ran)
    else:
        nodes = uop_ir.toposort([root for compiled in set(ran) for root in compiled.graph.roots])
        assert any(u.op in (Op.PREFIX, Op.REDUCE_PREFIX) for u in nodes)


def test_the_sizes_reach_zero_one_and_both_sides_of_a_capacity():
    calls = (Setup(kind=ENDINGS[seed % 2]).calls(seed) for seed in range(24))
    assert {n for some in calls for p in some for n in p.sizes.values()} >= {
        0,
        1,
        15,
        16,
        17,
        32,
        33,
    }


def test_the_programs_have_every_dtype_awkward_sizes_and_every_kind_of_loop():
    programs = [generate(seed, "fast") for seed in range(100)]
    inputs = [found for program in programs for found in program.inputs.values()]
    assert {dtype for _, dtype, _ in inputs} == set(DTYPES)
    assert {n for x, _, _ in inputs for n in x.shape} >= {0, 1, 3, 5, 7, 9, 13, 15, 17, 31, 33}
    assert any("scan(" in str(program) for program in programs)
    assert sum(program.loss is not None for program in programs) > 20
    with uop_ir.options(opt=1):
        plans = [plan(*program(program.tensors())) for program in programs[:40:5]]
    nodes = uop_ir.toposort([s for p in plans for kernel in p.kernels for s in kernel.body])
    assert {u.arg.kind for u in nodes if u.op is Op.RANGE} == SCHEDULED_KINDS


@pytest.mark.parametrize("numerics, error", [("exact", 2e-7), ("fast", 1e-3)])
def test_a_slightly_wrong_constant_is_caught(numerics, error):
    def nudge(u):
        if u.op is Op.CONST and u.dtype.is_float:
            return UOp.const(u.arg * (1 + error), u.dtype)

    def wrong(plan, context):
        bodies = [tuple(uop_ir.transform(kernel.body, nudge)) for kernel in plan.kernels]
        kernels = [replace(k, body=body) for k, body in zip(plan.kernels, bodies, strict=True)]
        return render(replace(plan, kernels=tuple(kernels)), context)

    with uop_ir.options(renderer=wrong):
        assert any("differ" in report for report in check(range(1, 5), Setup(numerics)))


def test_the_sanitizers_catch_a_read_past_the_end():
    def wrong(plan, context):
        argument = "buffers[table->args[k]]"
        return render(plan, context).replace(argument, f"(char *){argument} + 64")

    with uop_ir.options(renderer=wrong):
        (report,) = check([1], Setup(sanitized=True))
    assert "AddressSanitizer" in report
