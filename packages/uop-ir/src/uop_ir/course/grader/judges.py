"""One program through one stage. A judge returns if all is well, and raises `Failure` if not.

The interpreter says what a program means, with our expander and autodiff. Every stage but the one
on trial is ours, so no lab depends on another. A case may ask for more than the right values:

    max_ops=N        simplifier: the result has at most N nodes, besides constants and inputs
    max_kernels=N    kernelizer: the plan has at most N kernels
    max_temporary=N  kernelizer: no temporary has more than N elements
    together         autodiff: all the `gradient` lines, which share a y, are asked in one call
    optional         expander: it may decline
    checks           the program is compiled with its fault checks
    plain            the kernelizer runs at opt level 0
    spare            each kernel has its params reversed, after one that it does not use
    segments         the program is also run one kernel at a time
    threads          and again, while another Python thread runs it between those kernels
    portable         renderer: the source is portable C
    large            float buffers with no `data=` hold noise, and plans are compiled to be run
    speed=X step=S   scheduler: at least X times as fast as ours cut down to step S (speed.py)
    speed, speed=X   kernelizer, with `large`: its speed is reported, or is at least X times ours
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np

import uop_ir
from uop_ir import Context, FaultError, Op, Plan, UOp, options, toposort
from uop_ir.course.grader import speed
from uop_ir.course.grader.compare import Failure, compare
from uop_ir.course.grader.listing import read
from uop_ir.course.grader.trial import Arrays, Trial, can_compile, our_stages
from uop_ir.driver.pipeline import render_plan
from uop_ir.expander import SUGAR_NAMES
from uop_ir.ops import AxisKind
from uop_ir.simplifier import size
from uop_ir.swap.boundary import PAGE_VALUE_OPS, call_stage, describe
from uop_ir.swap.verify import broke

__all__ = ["ASK", "Trial", "judge", "our_stages"]

# Each form in the list above.
ASK = re.compile(
    r"max_(ops|kernels|temporary)=[0-9]+|together|optional|checks|plain|spare|segments|threads"
    r"|portable|large|speed(=[0-9]*\.?[0-9]+)?|step=\w+"
)

_MARGIN, _UNTOUCHED = 256, 0xA5  # bytes on each side of a buffer, and what they must still hold


def judge(kind: str, spec: str, trial: Trial) -> str | None:
    """Returns a remark on a case that passes, if there is one to make."""
    chosen: dict[str, Any] = {kind: spec}
    with options(**chosen):
        return _JUDGES[kind](trial)


# ---- From graph to graph


def _reparse(trial: Trial) -> None:
    module = uop_ir.parse(trial.text)
    trial.compare_values(module, [module[name] for name in trial.results])


def _autodiff(trial: Trial) -> None:
    _reparse(trial)
    asked = [line for line in read(trial.text) if line.op == "gradient"]
    share_a_y = len({line.operands[0] for line in asked}) == 1
    if "together" in trial.asks and share_a_y and [x.name for x in asked] == list(trial.results):
        y, xs = trial.module[asked[0].uses[0]], [trial.module[line.uses[1]] for line in asked]
        params = _as_params([y, *xs])
        y, *xs = uop_ir.substitute([y, *xs], params)
        found = uop_ir.substitute(uop_ir.gradients(y, xs), {p: x for x, p in params.items()})
        trial.compare_values(trial.module, found)


def _as_params(roots: Sequence[UOp]) -> dict[UOp, UOp]:
    inputs = [u for u in toposort(roots) if u.op in (Op.ARRAY, Op.LOAD)]
    return {u: UOp.param(k, u.dtype, u.shape) for k, u in enumerate(inputs)}


def _expander(trial: Trial) -> None:
    _reparse(trial)
    for line in read(trial.text) if "optional" not in trial.asks else ():
        if line.op not in (*SUGAR_NAMES, "exp2", "log2", "sqrt", "sin") or not line.uses:
            continue
        types = [trial.module[name] for name in (line.uses * 2)[: len(line.operands)]]
        params = [UOp.param(k, x.dtype, x.shape) for k, x in enumerate(types)]
        if (built := call_stage("expander", line.op, params, Context())) is None:
            raise Failure("unfinished", f"it returns None for `{line.op}`, which leaves it to ours")
        for node in toposort([built]):
            if node.op not in PAGE_VALUE_OPS:
                raise broke(describe("expander"), "it builds only the language's own ops", node)


def _simplifier(trial: Trial) -> None:
    graph, arrays = trial.graph, trial.inputs()
    if trial.module.outputs:
        trial.interpret(graph.with_roots(uop_ir.simplify(graph.roots)), arrays)
        trial.compare(arrays)
        return
    params = _as_params(list(trial.results.values()))
    simpler = uop_ir.simplify(uop_ir.substitute(list(trial.results.values()), params))
    names = {x: name for name, x in trial.module.names.items()}
    named = {names[x]: p for x, p in params.items() if x in names}
    named |= dict(zip(trial.results, simpler, strict=True))
    shown = "it was simplified to:\n" + uop_ir.format_uir(named)
    try:
        restored = uop_ir.substitute(simpler, {p: x for x, p in params.items()})
        trial.compare_values(trial.module, restored)
    except Failure as failure:
        raise replace(failure, detail=shown) from None
    trial.limit("max_ops", size(simpler), "too many nodes are left", shown)


# ---- From graph to plan


def _unchanged(roots: Sequence[UOp], context: Context) -> Sequence[UOp]:
    return roots


def _kernelizer(trial: Trial) -> str | None:
    if "large" not in trial.asks:
        _interpret_plans(trial)
    elif can_compile():  # the interpreter would take hours over such a plan
        plan, context = _load_and_run(trial)
        if "speed" in trial.asks:
            return speed.judge_kernelizer(plan, context, trial)
    else:
        uop_ir.make_plan(trial.graph)
    return None


def _interpret_plans(trial: Trial) -> None:
    """The kernelizer meets the program as written, and as our simplifier leaves it."""
    judged = None
    for simplifier in (_unchanged, "default"):
        with options(simplifier=simplifier):
            plan, context, _ = uop_ir.make_plan(trial.graph, checks=_has_checks(trial))
        if plan == judged:
            return
        try:
            _interpret_plan(trial, plan, context, "")
            if (backwards := _backwards(plan)) != plan:
                when = " when vector and thread loops run in another order"
                _interpret_plan(trial, backwards, context, when)
        except Failure as failure:
            raise replace(failure, detail="its plan:\n" + uop_ir.format_plan(plan)) from None
        judged = plan
    if trial.asks.keys() & {"max_kernels", "max_temporary"}:
        shown = "its plan:\n" + uop_ir.format_plan(plan)
        largest = max((b.size for b in plan.buffers if b.slot is None), default=0)
        trial.limit("max_kernels", len(plan.kernels), "there are too many kernels", shown)
        trial.limit("max_temporary", largest, "a temporary has too many elements", shown)


def _has_checks(trial: Trial) -> bool:
    return "checks" in trial.asks or trial.expected is None


def _interpret_plan(trial: Trial, plan: Plan, context: Context, when: str) -> None:
    arrays = trial.inputs()
    try:
        code = uop_ir.interpret_plan(plan, arrays, context)
    except (uop_ir.StageError, FaultError) as error:
        expected = "no op that faults, and every access in range and to written memory"
        raise Failure("wrong", "the plan is not safe to run", expected, str(error)) from None
    trial.compare_code(code, context)
    trial.compare(arrays, when)


def _backwards(plan: Plan) -> Plan:
    """The plan with each loop reversed that promises that the order does not matter."""
    kernels = []
    for kernel in plan.kernels:
        new: dict[UOp, UOp] = {}
        for node in toposort(kernel.body):
            src = [new[x] for x in node.src]
            if node.op is Op.END:  # its own range is rebuilt, but not mirrored
                src[-1] = node.src[-1].with_src((new[node.src[-1].src[0]],))
            new[node] = node.with_src(tuple(src))
            if node.op is Op.RANGE and node.arg.kind in (AxisKind.VECTOR, AxisKind.THREAD):
                new[node] = -new[node] + (src[0].arg - 1)
        kernels.append(replace(kernel, body=tuple(new[s] for s in kernel.body)))
    return replace(plan, kernels=tuple(kernels))


# ---- From plan to numbers


def _load(trial: Trial) -> tuple[Plan, Context, uop_ir.Program]:
    portable = "portable" in trial.asks
    with options(opt=0 if "plain" in trial.asks else 1):
        checks = _has_checks(trial)
        plan, context, _ = uop_ir.make_plan(trial.graph, checks=checks, portable=portable)
    plan = _with_spare_params(plan) if "spare" in trial.asks else plan
    source = render_plan(plan, context)
    if portable:
        arguments = ", ".join(f"b[{k}]" for k in range(len(trial.graph.buffers)))
        head = "int uop_run(void *const *b, long long start, long long stop, const void *host)"
        source += f"\n{head} {{ kernel({arguments}); return -1; }}\n"
    program = call_stage("runtime", plan, source, context)
    if not callable(getattr(program, "run", None)):
        raise broke(describe("runtime"), "the result has a `run` method", f"{program!r:.200}")
    return plan, context, program


def _with_spare_params(plan: Plan) -> Plan:
    """Our kernelizer lists just the params in use, in order of use. Another need not."""
    spare, kernels = uop_ir.Storage(uop_ir.dtypes.f32, 64, zeroed=True), []
    for kernel in plan.kernels:
        moved = {p: UOp.buffer(k, p.dtype, p.size) for k, p in enumerate(kernel.params[::-1], 1)}
        params = (UOp.buffer(0, spare.dtype, spare.size), *moved.values())
        body, args = uop_ir.substitute(kernel.body, moved), (len(plan.buffers), *kernel.args[::-1])
        kernels.append(replace(kernel, params=params, body=tuple(body), args=args))
    return Plan((*plan.buffers, spare), tuple(kernels))


def _renderer(trial: Trial) -> None:
    if "portable" in trial.asks and trial.expected is None:
        return  # portable C may assume that nothing faults
    _load_and_run(trial)


def _load_and_run(trial: Trial) -> tuple[Plan, Context]:
    plan, context, program = _load(trial)
    try:
        _run(trial, plan, context, program)
    except Failure as failure:
        raise replace(failure, detail="the plan:\n" + uop_ir.format_plan(plan)) from None
    return plan, context


def _run(trial: Trial, plan: Plan, context: Context, program: uop_ir.Program) -> None:
    def attempt(when: str, run: Callable[[Arrays], int]) -> None:
        blocks = [np.full(x.nbytes + 2 * _MARGIN, _UNTOUCHED, np.uint8) for x in trial.inputs()]
        arrays = []
        for block, data in zip(blocks, trial.inputs(), strict=True):
            arrays.append(block[_MARGIN:-_MARGIN].view(data.dtype))
            arrays[-1][:] = data
        trial.compare_code(run(arrays), context)
        if any((np.delete(x, np.s_[_MARGIN:-_MARGIN]) != _UNTOUCHED).any() for x in blocks):
            raise Failure("wrong", f"it writes outside a buffer{when}")
        trial.compare(arrays, when)

    def in_segments(arrays: Arrays, meanwhile: Callable[[], object] = lambda: None) -> int:
        codes = []
        for k in range(len(plan.kernels)):
            codes.append(program.run(arrays, k, k + 1))
            meanwhile()
        return min(set(codes) - {-1}, default=-1)

    def stopped_at_once(arrays: Arrays) -> int:
        program.run(arrays, 0, 0)
        for before, after in zip(trial.inputs(), arrays, strict=True):
            compare("a buffer", before, after, " after a run of kernels 0 to 0, which is none")
        return in_segments(arrays)

    def elsewhere() -> None:
        with ThreadPoolExecutor(1) as other:
            other.submit(program.run, [x[::-1].copy() for x in trial.inputs()]).result()

    attempt("", program.run)
    attempt(" on a second run", program.run)
    if "segments" in trial.asks:
        attempt(" when run a kernel at a time", stopped_at_once)
    if "threads" in trial.asks:
        attempt(" when another thread runs the program too", lambda x: in_segments(x, elsewhere))


@functools.cache
def _earlier_program() -> tuple[Trial, uop_ir.Program]:
    trial = Trial("%b = buffer 2 dtype=i32 slot=0 data=[3 4]\n%x = load %b\n%out = mul %x %x")
    return trial, _load(trial)[2]


def _runtime(trial: Trial) -> None:
    """Another program is loaded first and run last: neither may be mistaken for the other."""
    earlier, program = _earlier_program()
    _renderer(trial)
    program.run(arrays := earlier.inputs())
    earlier.compare(arrays, " in a program that was loaded before this one")


# ---- From nest to schedule


def _scheduler(trial: Trial) -> None:
    theirs = uop_ir.stage("scheduler")

    @functools.wraps(theirs, updated=())
    def answering(work: Any, context: Context) -> Any:
        if (schedule := theirs(work, context)) is None and work.columns:
            message = f"it returns None for a product ({work}), which leaves it to ours"
            raise Failure("unfinished", message)
        return schedule

    with options(scheduler=answering):
        plan, context, program = speed.load(trial.graph, _has_checks(trial))
    lines = [line for kernel in plan.kernels for line in kernel.note.schedules]
    try:
        _run(trial, plan, context, program)
        if "speed" in trial.asks:
            speed.judge(plan, context, trial)
    except Failure as failure:
        raise replace(failure, detail="\n".join(["its schedules:", *lines])) from None


_JUDGES: dict[str, Callable[[Trial], str | None]] = {
    "autodiff": _autodiff,
    "expander": _expander,
    "simplifier": _simplifier,
    "kernelizer": _kernelizer,
    "scheduler": _scheduler,
    "renderer": _renderer,
    "runtime": _runtime,
}
