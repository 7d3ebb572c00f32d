"""The gradient of a loop is a loop in the other direction.

    forward     h' = f(h, x, w)             carries h        rows x              constant w
    backward    g, dx, dw = f'(g', ...)     carries g, dw    rows of h and x     constant w

No autodiff stage knows of loops. It is asked for the gradient of one step, and for that of the
graph around the loops, in which each result of a loop is a param. As in `swap/gradients.py`, the
share that a loop hands to an operand x is a param s too, and the stage is shown y + sum(x * s).
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence

from uop_ir.dtype import dtypes
from uop_ir.node import UOp
from uop_ir.ops import CORE_ALU_OPS, EXTRA_ALU_OPS, MOVEMENT_OPS, RESULT_OPS, Op
from uop_ir.repeats.loop import Loop
from uop_ir.repeats.sums import sum_over_steps, take_out_sums
from uop_ir.repeats.views import wide_among
from uop_ir.walk import operands, rebuilt, substitute, toposort

Differentiate = Callable[[UOp, Sequence[UOp]], Sequence[UOp]]

# The backward loop computes these again. Anything else that it needs, the forward loop stores.
_CHEAP = CORE_ALU_OPS | EXTRA_ALU_OPS | MOVEMENT_OPS | {Op.DETACH, Op.GUARD, Op.GATHER, Op.REPEAT}


def gradients_across_loops(
    y: UOp, xs: Sequence[UOp], around: Differentiate, inside: Differentiate
) -> list[UOp]:
    """`around` is only given graphs without loops. `inside` is given the body of each."""
    nodes = toposort([y, *xs])
    varying = set(xs)
    for node in nodes:
        if not varying.isdisjoint(_receivers(node)):
            varying.add(node)
    path = toposort([y], lambda u: [x for x in _receivers(u) if x in varying])
    numbers = itertools.count(1 + max((u.arg for u in nodes if u.op is Op.PARAM), default=0))

    def param_like(x: UOp) -> UOp:
        return UOp.param(next(numbers), x.dtype, x.shape)

    hidden = {u: param_like(u) for u in nodes if u.op in RESULT_OPS}
    results = [u for u in path if u.op in RESULT_OPS and u in varying]
    loops = {u: Loop.of(u) for u in path if u.op is Op.REPEAT}
    shares = {
        repeat: {v: param_like(x) for v, x in loop.given.items() if x in varying}
        for repeat, loop in loops.items()
    }
    pairs = [(loop.given[v], s) for u, loop in loops.items() for v, s in shares[u].items()]
    shown, *variables = substitute([_total([(y, y.like(1)), *pairs]), *xs, *results], hidden)
    found = around(shown, variables)

    real = {param: result for result, param in hidden.items()}
    arriving = dict(zip(results, found[len(xs) :], strict=True))
    for repeat in reversed(loops):  # so that all of a loop's users come before it
        seeds = {u: rebuilt(g, real) for u, g in arriving.items() if u.src[0] is repeat}
        handed = _backward(loops[repeat], seeds, shares[repeat], inside)
        real |= {share: handed[v] for v, share in shares[repeat].items()}
    return [rebuilt(g, real) for g in found[: len(xs)]]


def _receivers(node: UOp) -> list[UOp]:
    """The operands that a node can hand a gradient to."""
    if node.op is Op.DETACH or not (node.dtype.is_float or node.op is Op.REPEAT):
        return []
    return [x for x in operands(node) if x.dtype.is_float or x.op is Op.REPEAT]


def _total(pairs: Iterable[tuple[UOp, UOp]]) -> UOp:
    """A scalar whose gradient at each x is the g beside it."""
    terms = [UOp.const(0.0, dtypes.f32)]
    for x, g in pairs:
        wide = dtypes.f32 if x.dtype.is_storage else x.dtype
        product = x.cast(wide) * g.cast(wide)
        total = product.reduce(Op.ADD, len(x.shape)) if x.shape else product
        terms.append(total.cast(dtypes.f32))
    return functools.reduce(UOp.__add__, terms)


def _backward(
    loop: Loop, seeds: dict[UOp, UOp], wanted: Collection[UOp], differentiate: Differentiate
) -> dict[UOp, UOp]:
    """The gradient of each `wanted` variable's operand, from those of some results, `seeds`."""
    # A carry that no gradient reaches is left out, or its zeros could meet an infinity.
    ends = [u.arg for u in seeds]
    reached = set(toposort(ends, lambda u: [loop.nexts[u]] if u in loop.nexts else _receivers(u)))
    back = Loop(loop.steps, not loop.reverse, loop.count, unused=loop.unused)
    finals = {u.arg: g for u, g in seeds.items() if u.op is Op.LAST}
    carries = {v: back.carry(finals.get(v) or v.like(0.0)) for v in loop.starts if v in reached}
    pairs = [(loop.nexts[v], g) for v, g in carries.items()]
    pairs += [(u.arg, back.sequence(g)) for u, g in seeds.items() if u.op is Op.HISTORY]
    others = [v for v in wanted if v in reached and v not in carries]
    found = differentiate(_total(pairs), [*carries, *others])
    found = _with_forward_values(found, loop, [x for x, _ in pairs], back)

    back.nexts = dict(zip(carries.values(), found, strict=False))
    rows = {}
    for v, share in zip(others, found[len(carries) :], strict=True):
        if v in loop.sequences:
            rows[v] = share
        else:
            share = share.cast(dtypes.f32 if v.dtype.is_storage else v.dtype)
            carries[v] = back.carry(share.like(0.0))
            back.nexts[carries[v]] = carries[v] + share
    sums = take_out_sums(back, list(rows.values()))
    results = back.close()
    handed = {v: loop.given[v].like(0.0) for v in wanted}
    handed |= {v: results.history(share) for v, share in rows.items()}
    for v, carry in carries.items():
        total = sum_over_steps(sums[carry][1], results) if carry in sums else results.last(carry)
        handed[v] = total.cast(v.dtype)
    return handed


def _with_forward_values(
    shares: Sequence[UOp], loop: Loop, outputs: Sequence[UOp], back: Loop
) -> list[UOp]:
    """`shares`, with a variable of `back` for each value that they take from the forward `loop`."""
    nodes, forward = toposort(outputs), loop.close()
    wide, nexts = wide_among(nodes), set(loop.nexts.values())
    # The history of a carry is that of its next value, shifted by a step, and so comes with it.
    stored = {u for u in loop.varying(nodes) if u.op not in _CHEAP or u in nexts} - wide
    variables = {}
    for node in toposort(shares, lambda u: () if u in stored else operands(u)):
        if node in stored:
            variables[node] = back.sequence(forward.history(node))
        elif node in loop.constants:
            variables[node] = back.constant(loop.constants[node])
    return substitute(shares, variables)
