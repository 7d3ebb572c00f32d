"""The `gradient` line.

In a written-out training loop, each step's loss depends on all the steps before it, and walking
them every time would be quadratic. But no node older than x can lie on a path from x. So the
autodiff stage is shown only what does, with params standing for the rest.
"""

from __future__ import annotations

from collections.abc import Mapping

from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import operands, substitute, toposort


def gradient(y: UOp, x: UOp, age: Mapping[UOp, int]) -> UOp:
    """dy/dx. `age` numbers the nodes so that each comes after its operands."""
    from uop_ir.autodiff import check_gradient  # Most programs do without these.
    from uop_ir.swap.config import settings
    from uop_ir.swap.gradients import gradients

    for node in (y, x):
        if node.is_memory:
            raise InvalidGraphError("gradient: expected a value, found memory; `load` it first")
    if y.shape:
        raise InvalidGraphError(f"gradient: expected a scalar y, found shape {y.shape}")
    if x.op is Op.CONST:
        raise InvalidGraphError("gradient: expected an x that is not a literal, found one")

    path, beside = {x}, [x]
    younger = toposort([y], lambda u: operands(u) if age[u] > age[x] else ())
    if any(u.op is Op.CALL and age[u.src[0]] >= age[x] for u in younger):
        check_gradient(y, x)  # a path may lead through the body
    for node in younger:
        if not path.isdisjoint(operands(node)):
            path.add(node)
            beside += [u for u in operands(node) if u not in path and _is_computed(u)]
    if y not in path:
        return UOp.const(0.0, x.dtype, x.shape)
    params = {u: UOp.param(-1 - k, u.dtype, u.shape) for k, u in enumerate(dict.fromkeys(beside))}
    [shown] = substitute([y], params)
    check_gradient(shown, params[x])
    [found] = gradients(shown, [params[x]], settings().context("exact"))
    return substitute([found], {param: u for u, param in params.items()})[0]


def _is_computed(node: UOp) -> bool:
    """Whether a param could stand for `node`. A literal stays, as offsets must be literals."""
    return node.op not in (Op.CONST, Op.RANGE) and node.dtype.kind != "void" and not node.is_memory
