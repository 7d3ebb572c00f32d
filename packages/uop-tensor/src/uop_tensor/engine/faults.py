"""The error for a failed check. One for a bad index names the index.

A plan only reports which check failed. The value is found afterwards, by computing that check's
operands again from the step's inputs, so a step that does not fail pays nothing for it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import uop_ir
from uop_ir import FaultError, Graph, Op, UOp, substitute, toposort

# The interpreter answers at once, but it stores every node, even the terms of a matrix product.
LARGEST_INTERPRETED = 1 << 22


def error_for(fault: FaultError, graph: Graph, buffers: Sequence[NDArray[Any]]) -> Exception:
    if fault.kind != "index":
        return (ZeroDivisionError if fault.kind == "division" else ValueError)(str(fault))
    data = {b.load(): UOp.array(array) for b, array in zip(graph.buffers, buffers, strict=False)}
    for node in toposort(graph.roots):
        if node.op is Op.GUARD and node.arg.message == str(fault):
            with contextlib.suppress(FaultError):  # an earlier guard's, which is not the one
                index, fits = _evaluate(substitute(node.src, data))
                for place in np.argwhere(~fits)[:1].tolist():
                    where = f", at {place}" if place else ""
                    return IndexError(f"{fault}: it is {index[tuple(place)]}{where}")
    return IndexError(str(fault))


def _evaluate(values: Sequence[UOp]) -> list[NDArray[Any]]:
    if all(u.size <= LARGEST_INTERPRETED for u in toposort(values)):
        return uop_ir.evaluate(values)
    results = [np.empty(x.shape, x.dtype.numpy) for x in values]
    compiled = uop_ir.compile(Graph.of([], values), default_numerics="fast")
    compiled.run([array.reshape(-1) for array in results])
    return results
