"""`UOP_DETECT_ANOMALY`: naming the operation and the line where a NaN or an infinity first appears.

Before a step runs, a second program, a probe, looks for such values in what the step would give.
So the step keeps its kernels and its bits, and changes nothing if it is stopped. When there is one,
a larger probe looks at the result of every operation, and the value is traced back to its source:

    x.exp() / x.exp().sum()        div has a NaN, sum an infinity, and exp made that from numbers

An infinity that the user wrote, as a constant or as data, is a mask and no mistake. Neither is a
value that never reaches a result, such as one in the arm of a `where` that is not chosen.
"""

from __future__ import annotations

import contextlib
import functools
import linecache
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import uop_ir
from uop_ir import FaultError, Graph, Op, Origin, Origins, UOp, dtypes, substitute, toposort
from uop_tensor.errors import AnomalyError

FINITE, INFINITE, NAN = 0, 1, 2  # the worst that a value holds

_SAME_ELEMENTS = (Op.EXPAND, Op.RESHAPE, Op.PERMUTE)
_MEANT_FOR_NAN = ("isnan", "isinf", "isfinite", "nan_to_num")


class Detector:
    """The check for one step: `outputs` are graphs over `inputs`, and `origins` has their nodes."""

    def __init__(self, inputs: Sequence[UOp], outputs: Sequence[UOp], origins: Origins) -> None:
        self.inputs, self.origins = inputs, origins
        self.program = functools.cache(self._compile)
        # The values that pass from one operation to another, each with those that it is made from.
        self.operands: dict[UOp, list[UOp]] = {}
        roots = [_source(y) for y in outputs]
        values: Any = toposort(roots, lambda u: self.operands.setdefault(u, self._operands(u)))
        self.floats = tuple(u for u in values if u.dtype.is_float and u.size)
        self.results = [u for u in roots if u.dtype.is_float and u.size]
        # An argmax or a comparison would turn a NaN into an answer that looks right.
        deciding = [u for u in values if not u.dtype.is_float and self._op(u) not in _MEANT_FOR_NAN]
        read = {x for u in deciding for x in self.operands[u]}
        self.decisive = [u for u in self.floats if u in read]

    def __call__(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Raise `AnomalyError` if the step, given `arrays`, would make a NaN or an infinity."""
        with contextlib.suppress(FaultError):  # the step itself is about to raise it
            worst = self._probe((*self.results, *self.decisive), arrays)
            suspects = [u for u in self.results if worst[u]]
            suspects += [u for u in self.decisive if worst[u] == NAN]
            if suspects and (message := self._diagnose(suspects, arrays)):
                raise AnomalyError(message)

    def _diagnose(self, suspects: list[UOp], arrays: Sequence[NDArray[Any]]) -> str | None:
        worst = self._probe(self.floats, arrays)

        def bad_operands(node: UOp) -> list[UOp]:
            return [x for x in self.operands[node] if worst.get(x)]

        trail = toposort(suspects, bad_operands)  # causes come before their effects
        # An op made an infinity if it would have one with finite numbers in place of those given.
        alone = {u: self._on_finite_operands(u) for u in trail if u.src and worst[u] == INFINITE}
        made = self._probe(tuple(alone.values()), arrays)
        overflows = [u for u in alone if made[alone[u]] == INFINITE]

        for node in trail:
            given = max([worst[x] for x in bad_operands(node)], default=FINITE)
            if node.op is Op.PARAM and worst[node] == NAN:
                readers = (u for u in (*trail, *self.operands) if node in self.operands[u])
                reader = next(readers, node)
                return self._sentence(reader, "was given data that already holds a NaN")
            if node.src and worst[node] == NAN and given < NAN:
                causes = set(toposort([node], bad_operands))
                if cause := next((u for u in overflows if u in causes), None):
                    then = self._sentence(node, "turned it into a NaN")
                    return f"{self._sentence(cause, 'made an infinity')}\nThen {then}"
                masked = any(x.op is not Op.CONST for x in bad_operands(node))
                return self._sentence(node, "made a NaN" + " from an infinity" * masked)
        return self._sentence(overflows[0], "made an infinity") if overflows else None

    def _operands(self, value: UOp) -> list[UOp]:
        """The nearest nodes under `value` that are inputs, constants or another operation's."""
        origin = self.origins.get(value)

        def is_inside(node: UOp) -> bool:
            return bool(node.src) and self.origins.get(node) == origin

        nodes = toposort([value], lambda u: u.src if is_inside(u) else ())
        return list(dict.fromkeys(_source(u) for u in nodes[:-1] if not is_inside(u)))

    def _on_finite_operands(self, value: UOp) -> UOp:
        floats = [x for x in self.operands[value] if x.dtype.is_float]
        return substitute([value], {x: _is_finite(x).where(x, 1.0) for x in floats})[0]

    def _probe(self, nodes: tuple[UOp, ...], arrays: Sequence[NDArray[Any]]) -> dict[UOp, int]:
        """The worst that each of `nodes` holds."""
        codes = np.zeros(len(nodes), np.int32)
        if nodes:
            self.program(nodes).run([*arrays, codes])
        return dict(zip(nodes, codes.tolist(), strict=True))

    def _compile(self, nodes: tuple[UOp, ...]) -> uop_ir.Compiled:
        codes = UOp(Op.STACK, tuple(map(_worst, nodes)))
        return uop_ir.compile(Graph.of(self.inputs, [codes]), default_numerics="fast")

    def _op(self, node: UOp) -> str:
        return origin.op if (origin := self.origins.get(node)) else ""

    def _sentence(self, node: UOp, deed: str) -> str:
        """What an operation did, and its lines as a traceback has them."""
        op, lines, phase = self.origins.get(node) or Origin("the step")
        subject = f"the gradient of {op}" if phase == "backward" and op != "backward" else op
        text = f"{subject} {deed} ({phase}, {node.dtype} of shape {node.shape})"
        for file, number in reversed(lines):
            text += f'\n  File "{file}", line {number}'
            text += f"\n    {linecache.getline(file, number).strip()}".rstrip()
        return text


def _source(node: UOp) -> UOp:
    """A broadcast may be huge, and holds nothing that its operand does not."""
    while node.op in _SAME_ELEMENTS:
        node = node.src[0]
    return node


def _is_finite(x: UOp) -> UOp:
    return x.cast(dtypes.f32 if x.dtype.is_storage else x.dtype).apply(Op.ABS).lt(math.inf)


def _worst(x: UOp) -> UOp:
    x = x.reshape((x.size,)).cast(dtypes.f32 if x.dtype.is_storage else x.dtype)
    code = functools.partial(UOp.const, dtype=dtypes.i32, shape=x.shape)
    unless_finite = x.apply(Op.CMPEQ, x).where(code(INFINITE), code(NAN))
    return _is_finite(x).where(code(FINITE), unless_finite).reduce(Op.MAX)
