"""The driver: it calls the stages in order, and checks and adapts what passes between them.

    graph -> prepare -> simplifier -> kernelizer -> renderer -> runtime -> Compiled

Before each stage it lowers the ops that the stage does not take, and after each it verifies the
result. A pass runs only if the graph holds an op that it is for. A graph that was
compiled before, by any process, goes from the disk cache straight to the runtime.
"""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.driver.compiled import Compiled, PlanOnDemand, assert_hazard
from uop_ir.driver.kept import Rendered, keep, recall
from uop_ir.driver.plan_key import is_foreign, plan_key
from uop_ir.driver.progress import progress
from uop_ir.dtype import NARROW_INTEGERS
from uop_ir.errors import InvalidGraphError
from uop_ir.graph import Graph, version_of
from uop_ir.inlining import inline_calls
from uop_ir.lower.calls import inline_keeping_arguments
from uop_ir.lower.elementwise import LOWERABLE_OPS, lower_elementwise, lower_plan
from uop_ir.lower.empty import remove_empty_values
from uop_ir.lower.faults import make_faults_explicit, secure_loops
from uop_ir.lower.prefixes import lower_prefixes
from uop_ir.lower.slices import join_slices
from uop_ir.lower.spared import spare_buffers
from uop_ir.lower.updates import join_updates
from uop_ir.lower.writes import isolate_lost_writes
from uop_ir.node import UOp
from uop_ir.ops import MATH_OPS, PREFIX_OPS, STRUCTURAL_OPS, Hazard, Op
from uop_ir.plan import Kernel, Plan
from uop_ir.plan_text import format_plan
from uop_ir.repeats.roll import roll_loops
from uop_ir.rewrite import is_recording, record_rewrites
from uop_ir.stages import Context, Numerics, Target
from uop_ir.swap.boundary import call_stage, describe, simplify
from uop_ir.swap.config import KINDS, options, settings
from uop_ir.swap.registry import (
    MissingStageError,
    declared_ops,
    is_swapped,
    stage,
    takes_narrow_integers,
)
from uop_ir.swap.verify import broke, verify_plan
from uop_ir.walk import substitute, toposort, transform

_SPARING_STAGES = ("simplifier", "kernelizer", "renderer", "runtime")
_LOOPING_OPS = frozenset((Op.RANGE, Op.REDUCE, Op.REDUCE_PREFIX, Op.EXPAND))


@contextlib.contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Graphs have no cycles, and searching them for some would take a seventh of a compile."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_cycle_collection()
def compile(graph: Graph, *, default_numerics: Numerics = "exact") -> Compiled:
    """Compile `graph` with the stages and settings in force, ready to run on its buffers."""
    chosen, context = settings(), _context(default_numerics)
    debug = chosen.debug
    # Someone else's runtime may be interrupted midway, and their other stages need not overwrite.
    if graph.spared and any(is_foreign(kind, chosen) for kind in _SPARING_STAGES):
        raise NotImplementedError("only our own stages can spare a graph's buffers")
    whole, constants = arrays_as_buffers(graph)
    # Whoever watches the passes at work must see them run.
    is_watched = debug >= 3 or chosen.explaining or is_recording()
    key = None if is_watched else plan_key(whole, context, chosen)
    with progress(wanted=debug < 3) as tell:
        recalled = recall(key, context) if key else None
        plan, source, hazards = recalled or _plan_and_render(whole, context, key, tell)
        if debug >= 4:
            print(source, file=sys.stderr)
        tell("waiting for the C compiler")
        program = call_stage("runtime", plan, source, context)
    if not callable(getattr(program, "run", None)):
        raise broke(describe("runtime"), "the result has a `run` method", f"{program!r:.200}")
    if any(b.dtype is not s.dtype for b, s in zip(whole.buffers, plan.buffers, strict=False)):
        from uop_ir.lower.integers import OnBytes

        program = OnBytes(program, whole.buffers)
    runtime = describe("runtime")
    full: Any = PlanOnDemand(plan, lambda: _plan_again(whole, context)) if recalled else plan
    if recalled and debug >= 2:  # The first run would need it, and would then seem slow.
        full = full.make()
    return Compiled(
        graph, full, source, program, context, hazards, constants, debug, runtime, chosen
    )


def _plan_and_render(
    graph: Graph, context: Context, key: str | None, tell: Callable[[str], None]
) -> Rendered:
    """The result is also kept on disk, if there is a `key` to keep it under."""
    plan: Plan
    hazards: tuple[Hazard, ...]

    def make(show: Callable[[Kernel], object] | None = None) -> Plan:
        nonlocal plan, hazards
        tell("cutting the graph into kernels")
        # Searching for races takes a tenth of a compile, so our own loops are left to the tests.
        theirs = any(is_foreign(kind, settings()) for kind in ("kernelizer", "scheduler"))
        races = theirs or not _ops_in(graph.roots).isdisjoint((Op.RANGE, Op.KERNEL))
        # A kernel is passed on at once only if it needs no verifying, and nothing is being timed.
        show = None if races or context.opt > 1 else show
        plan, hazards = _plan(graph, context, races=races, show=show)
        if settings().debug >= 3:
            print(format_plan(plan), end="", file=sys.stderr)
        tell(f"writing {len(plan.kernels)} kernels")
        return plan

    if is_foreign("renderer", settings()) or is_foreign("runtime", settings()):
        source = render_plan(make(), context)
        return Rendered(plan, source, hazards)
    # Our two last stages know each other, so the C compiler can work beside all of this.
    with stage("renderer").for_our_runtime(make, context, tell) as source:
        if key:
            keep(key, Rendered(plan, source, hazards), context)
        gc.collect(0)  # It is overdue, and while the compiler works it keeps nobody waiting.
    return Rendered(plan, source, hazards)


@_without_cycle_collection()
def _plan_again(graph: Graph, context: Context) -> Plan:
    """The plan that our own stages once made, whichever stages are in use by now."""
    ours: dict[str, Any] = dict.fromkeys(KINDS, "default")
    with options(**ours, debug=0), record_rewrites(private=True):
        return _plan(graph, context, races=False)[0]


def make_plan(
    graph: Graph,
    *,
    default_numerics: Numerics = "exact",
    portable: bool = False,
    checks: bool = True,
    target: Target | None = None,
) -> tuple[Plan, Context, tuple[Hazard, ...]]:
    """The plan that the renderer is to get, its context, and what each fault code means.

    `portable` asks for the renderer's portable target. Without `checks` the program is trusted
    not to fault, and its asserts are dropped. A `target` stands in for the renderer's own.
    """
    context = _context(default_numerics, portable, target)
    plan, hazards = _plan(graph, context, checks)
    return plan, context, hazards


def current_target() -> Target:
    """The machine that `compile` would plan for, as the renderer in use offers it."""
    return _context("exact").target


def _context(numerics: Numerics, portable: bool = False, target: Target | None = None) -> Context:
    context = replace(settings().context(numerics), portable=portable)
    context = replace(context, threads=1) if portable else context
    return replace(context, target=target or _target(context))


def _plan(
    graph: Graph,
    context: Context,
    checks: bool = True,
    races: bool = True,
    show: Callable[[Kernel], object] | None = None,
) -> tuple[Plan, tuple[Hazard, ...]]:
    graph = prepare(graph, context, declared_ops(stage("kernelizer")), checks)
    unknown = LOWERABLE_OPS - context.target.ops
    plan = call_stage("kernelizer", graph, context, *([show] if show and not unknown else []))
    verify_plan(plan, graph, ops=context.target.ops, who=describe("kernelizer"), races=races)
    if unknown and unknown & _ops_in([s for kernel in plan.kernels for s in kernel.body]):
        plan = lower_plan(plan, unknown, context)
    return plan, graph.hazards


def render_plan(plan: Plan, context: Context) -> str:
    """Source code from the renderer in use, for a plan and a context that `make_plan` gave."""
    source = call_stage("renderer", plan, context)
    if not isinstance(source, str):
        raise broke(describe("renderer"), "the result is a str", f"{source!r:.200}")
    return source


def prepare(graph: Graph, context: Context, ops: frozenset[Op], checks: bool = True) -> Graph:
    """`graph` as a kernelizer meets it: simplified, safe, and with only the core and `ops`."""
    _verify_roots(graph)
    graph, given, spared = _number_asserts(graph), len(graph.hazards), graph.spared
    present = _ops_in(graph.roots)
    if Op.CALL in present:
        graph = inline_keeping_arguments(graph)
        present = _ops_in(graph.roots)
    if Op.RANGE in present:
        from uop_ir.loops import lower_loops  # Only `.uir` programs have loops.

        graph = lower_loops(graph)
    if Op.ARGSORT in present:
        from uop_ir.lower.sorting import shorten_sorts  # It would bring the simplifier with it.

        graph = shorten_sorts(graph)
    # The `.uir` language asks that a program of scalars alone get portable C with no loop.
    stays_written = context.portable and present.isdisjoint(_LOOPING_OPS)
    if context.opt and not (stays_written or is_foreign("kernelizer", settings())):
        written, graph = graph, _roll_up(graph, present, context)
        present = present if graph.roots == written.roots else _ops_in(graph.roots)
    if is_swapped("expander"):
        graph = _expand_math(graph, context)
    if Op.REPEAT in present:
        graph = graph.with_roots(secure_loops(graph.roots, lambda x: _expanded(x, context), checks))
    graph = make_faults_explicit(graph, checks, keep=given)
    nodes = toposort(graph.roots)
    _verify_buffers(graph, nodes)
    if arrays := [u for u in nodes if u.op is Op.ARRAY and u.size]:
        graph = graph.with_roots(substitute(graph.roots, {u: _spelled_out(u) for u in arrays}))
    if any(0 in u.shape for u in nodes):
        graph = remove_empty_values(graph)
    if any(u.dtype in NARROW_INTEGERS for u in _with_kernels(graph, nodes)) and _needs_widening():
        from uop_ir.lower.integers import widen_integers

        graph = remove_empty_values(widen_integers(graph))
    if present & PREFIX_OPS:
        graph = lower_prefixes(graph, keep_given=ops.issuperset(PREFIX_OPS))
    graph = graph.with_roots([root for root in simplify(graph.roots, context) if _matters(root)])
    graph = spare_buffers(graph, spared) if spared else graph
    present = _ops_in(graph.roots)
    if Op.KERNEL in present:
        from uop_ir.loops.fit import fit_loops

        graph = fit_loops(isolate_lost_writes(graph), context)
    if Op.REPEAT in present:
        from uop_ir.lower.repeats import lower_repeats

        ours = not any(is_foreign(kind, settings()) for kind in ("simplifier", "kernelizer"))
        graph = lower_repeats(graph, context.target, lambda body: _plan_body(body, context), ours)
        graph = remove_empty_values(graph)  # A loop kept its own until now.
        present = _ops_in(graph.roots)
    unknown = present - ops
    if unknown & LOWERABLE_OPS:
        lowered = lower_elementwise(graph.roots, LOWERABLE_OPS - ops, context)
        graph = graph.with_roots(lowered)
    if unknown & STRUCTURAL_OPS:
        from uop_ir.lower.structural import lower_structural  # It is slow to import.

        graph = lower_structural(graph, STRUCTURAL_OPS - ops, context)
    return graph


def _roll_up(graph: Graph, present: set[Op], context: Context) -> Graph:
    """`graph` without what a Python loop has written out, unless it reads what it has stored."""
    reads = (u for u in toposort(graph.roots) if u.op in (Op.LOAD, Op.KERNEL))
    if not all(u.op is Op.LOAD and version_of(u.src[0]).op is Op.BUFFER for u in reads):
        return graph
    roots = join_updates(graph.roots) if Op.UPDATE in present else graph.roots
    roots = join_slices(roots) if present & {Op.PAD, Op.UPDATE} else roots
    return graph.with_roots(roll_loops(roots, reorder=context.numerics == "fast"))


def _expanded(body: list[UOp], context: Context) -> list[UOp]:
    """A loop's body, as far as `prepare` takes a graph before it looks for faults."""
    body = inline_calls(body)
    return lower_elementwise(body, MATH_OPS, context) if is_swapped("expander") else body


def _plan_body(body: Graph, context: Context) -> Plan:
    """The plan for one step of a loop, whose faults have been made explicit already."""
    theirs = any(is_foreign(kind, settings()) for kind in ("kernelizer", "scheduler"))
    return _plan(body, context, checks=False, races=theirs)[0]


def _with_kernels(graph: Graph, nodes: Sequence[UOp]) -> list[UOp]:
    """A graph's `nodes`, its unused buffers, and the nodes inside its hand-written loops."""
    inside = toposort([s for u in nodes if u.op is Op.KERNEL for s in u.arg.body])
    return [*graph.buffers, *nodes, *inside]


def _needs_widening() -> bool:
    """Whether one of the stages to come does not take the narrow integers."""
    theirs = (
        kind for kind in ("kernelizer", "renderer", "runtime") if is_foreign(kind, settings())
    )
    return not all(takes_narrow_integers(stage(kind)) for kind in theirs)


def _ops_in(roots: Sequence[UOp]) -> set[Op]:
    return {u.op for u in toposort(roots)}


def _matters(root: UOp) -> bool:
    return not root.src[0].bounds[0] if root.op is Op.CHECK else root.op is Op.AFTER


def _target(context: Context) -> Target:
    """What the renderer can take. With no renderer installed, a plan can still be made."""
    try:
        renderer = stage("renderer")
    except MissingStageError:
        return Target()
    offer = getattr(renderer, "target", Target())
    target = offer(context) if callable(offer) else offer
    if not isinstance(target, Target):
        raise broke(describe("renderer"), "its `target` gives a Target", f"{target!r:.200}")
    return replace(target, ops=frozenset(target.ops) | declared_ops(renderer))


def _verify_roots(graph: Graph) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"expected a Graph, found {graph!r:.80}; see Graph.of(inputs, outputs)")
    for root in graph.roots:
        if root.op not in (Op.AFTER, Op.BUFFER, Op.ALLOC, Op.CHECK, Op.ASSERT):
            raise InvalidGraphError(f"a root is a version, a check or an assert, and not {root}")
        if root.op is Op.CHECK and root.arg not in range(len(graph.hazards)):
            raise InvalidGraphError(f"{root} has a code that is none of the graph's hazards")
    slots = [b.arg for b in graph.buffers if b.op is Op.BUFFER]
    if len(slots) != len(graph.buffers) or slots != sorted(set(slots)):
        raise InvalidGraphError("a graph's buffers are BUFFER nodes, in increasing slot order")


def _verify_buffers(graph: Graph, nodes: Sequence[UOp]) -> None:
    listed = set(graph.buffers)
    for node in nodes:
        if node.op is Op.BUFFER and node not in listed:
            raise InvalidGraphError(f"{node} is used, but is not among the graph's buffers")


def _number_asserts(graph: Graph) -> Graph:
    """Give each assert a hazard that says which root it is, before a pass adds or drops any."""
    return graph.with_roots(
        [
            UOp(Op.ASSERT, root.src, assert_hazard(k)) if root.op is Op.ASSERT else root
            for k, root in enumerate(graph.roots)
        ]
    )


def _expand_math(graph: Graph, context: Context) -> Graph:
    """A swapped expander defines the math, even where a later stage has its own."""

    def inside(node: UOp) -> UOp | None:
        if node.op is not Op.KERNEL:
            return None
        body = lower_elementwise(node.arg.body, MATH_OPS, context)
        return UOp(Op.KERNEL, node.src, replace(node.arg, body=tuple(body)))

    return graph.with_roots(transform(lower_elementwise(graph.roots, MATH_OPS, context), inside))


def arrays_as_buffers(graph: Graph) -> tuple[Graph, tuple[NDArray[Any], ...]]:
    """`graph` with a further buffer in place of each ARRAY, and the contents of those buffers."""
    _verify_roots(graph)
    arrays = [u for u in toposort(graph.roots) if u.op is Op.ARRAY]
    if not arrays:
        return graph, ()
    first = graph.buffers[-1].arg + 1 if graph.buffers else 0
    buffers = [UOp.buffer(first + k, u.dtype, u.size) for k, u in enumerate(arrays)]
    loads = {u: b.load().reshape(u.shape) for u, b in zip(arrays, buffers, strict=True)}
    roots = tuple(substitute(graph.roots, loads))
    contents = tuple(np.require(u.arg.data, requirements=("C", "A")).reshape(-1) for u in arrays)
    return replace(graph, buffers=(*graph.buffers, *buffers), roots=roots), contents


def _spelled_out(array: UOp) -> UOp:
    """An ARRAY as a stack of constants, for a plan that must stand without the host's data."""
    values = array.arg.data.reshape(-1).tolist()
    return UOp(Op.STACK, tuple(UOp.const(v, array.dtype) for v in values)).reshape(array.shape)
