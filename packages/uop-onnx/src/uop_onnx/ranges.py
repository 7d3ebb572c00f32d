"""Tell the compiler which 8-bit weights use only half of their range.

Quantisers have an option for this, `reduce_range`, since AVX2 can multiply four pairs of such bytes
at once without saturating. The compiler goes by intervals, so we clip those weights, which changes
none of their numbers. A weight can be assigned to, so that is checked before each call.
The check is quick, since `jit` keeps what is made of weights alone until one of them changes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import uop_ir
from uop_ir import dtypes
from uop_tensor import JitError, Tensor, jit

if TYPE_CHECKING:
    from uop_onnx.graph import Graph, Node

HALF_RANGE = 64
# The clip copies the weight. A product gains that time back if it has this many rows. Fitted.
FEWEST_ROWS = 48

_INTEGER_PRODUCTS = ("MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv", "Quantised")

Weights = Mapping[str, Tensor]


class HalfRanges:
    def __init__(self, graph: Graph, weights: Weights) -> None:
        products = (x for x in graph.nodes if x.op.name.startswith(_INTEGER_PRODUCTS))
        used = {graph.weights[x] for node in products for x in node.inputs if x in graph.weights}
        names = [k for k in sorted(used) if _is_bytes(weights[k])]
        self._names = names if names and _can_gain() else []
        self._fit = jit(lambda: Tensor.stack([_largest(weights[k]) for k in names]) <= HALF_RANGE)

    def names(self) -> tuple[str, ...]:
        """Those that are within the half now."""
        try:
            fit = self._fit().tolist() if self._names else []
        except JitError:  # A caller's `jit` or `export` cannot read numbers, so it counts on none.
            return ()
        return tuple(name for name, fits in zip(self._names, fit, strict=True) if fits)


def clipped(node: Node, operands: list[Any], small: Sequence[Tensor]) -> list[Any]:
    """A node's operands. If it is a product of enough rows, those that are `small` are clipped."""
    if not node.op.name.startswith(_INTEGER_PRODUCTS):
        return operands
    shape = list(operands[0].shape)
    summed = 1 if "Conv" in node.op.name else len(shape) - 1
    if math.prod(n for k, n in enumerate(shape) if k != summed) < FEWEST_ROWS:
        return operands
    return [
        x.maximum(-HALF_RANGE).minimum(HALF_RANGE) if any(x is w for w in small) else x
        for x in operands
    ]


def _can_gain() -> bool:
    return uop_ir.Op.DOT_SATURATING in uop_ir.current_target().ops


def _is_bytes(x: object) -> bool:
    return isinstance(x, Tensor) and x.dtype is dtypes.i8 and x.numel() > 0


def _largest(x: Tensor) -> Tensor:
    """The largest size of a number, as a float, since an i8 cannot hold that of -128."""
    if not _is_bytes(x):  # it has been replaced
        return Tensor(float("inf"))
    return x.amax().float().maximum(-x.amin().float())
