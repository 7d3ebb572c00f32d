"""Looking at what would be compiled, without running it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import uop_ir
from uop_ir import Plan, UOp
from uop_tensor.engine.executable import graph_of
from uop_tensor.engine.handle import expect_tensor, value_of
from uop_tensor.engine.loans import await_loans
from uop_tensor.engine.value import Value, Walk, is_known, params_for

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor


def _has_no_history(value: Value) -> bool:
    return is_known(value) and not value.src


def node_of(tensor: Tensor) -> UOp:
    """A tensor's graph, with any history that it has kept, so that it can be differentiated."""
    walk = Walk([value_of(tensor)], _has_no_history)
    await_loans(walk.inputs)
    holes = params_for([x for x in walk.inputs if x.block is None])
    data = {x: x.block.as_node(x.type[1]) for x in walk.inputs if x.block is not None}
    return walk.lower(holes | data, detach=True)[0]


def plan(*tensors: Tensor) -> Plan:
    """The plan that would compute the tensors, under the options in force. Nothing is run."""
    values = [value_of(expect_tensor(t, "plan: each argument")) for t in tensors]
    walk = Walk(list({x: None for x in values if x.block is None}))
    return uop_ir.make_plan(graph_of(walk, walk.inputs), default_numerics="fast")[0]
