"""The rules about params, and about the bodies and arguments of calls."""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir.errors import InvalidGraphError
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.text.limits import MAX_CALL_DEPTH, MAX_PARAMS
from uop_ir.walk import operands


class CallRules:
    """Checks nodes one at a time, each after its operands."""

    def __init__(self) -> None:
        self._params: list[UOp] = []
        self._free: dict[UOp, int] = {}  # bit k is set if the node has `_params[k]` unbound
        self._slots: dict[int, int] = {}  # the bits of the params of each slot
        self._contested: dict[int, int] = {}  # likewise, for slots that have more than one
        self._depth: dict[UOp, int] = {}
        self._from_memory: set[UOp] = set()

    def add(self, node: UOp) -> None:
        if (
            node.op is Op.BUFFER
            or node.op is Op.ALLOC
            or not self._from_memory.isdisjoint(node.src)
        ):
            self._from_memory.add(node)
        if node.op is Op.PARAM:
            self._add_param(node)
        elif self._free:
            self._merge_params(node)
        if node.op is Op.CALL:
            self._check_call(node.src[0], node.src[1:])
        if node.op is Op.CALL or self._depth:
            self._find_depth(node)

    def _add_param(self, param: UOp) -> None:
        if len(self._params) == MAX_PARAMS:
            raise InvalidGraphError(f"expected at most {MAX_PARAMS} different params, found more")
        bit = self._free[param] = 1 << len(self._params)
        self._params.append(param)
        self._slots[param.arg] = bits = self._slots.get(param.arg, 0) | bit
        if bits != bit:
            self._contested[param.arg] = bits

    def _merge_params(self, node: UOp) -> None:
        parts = [self._free[x] for x in operands(node) if x in self._free]
        free = 0
        for part in parts:
            free |= part
        if free:
            self._free[node] = free
        for slot, bits in () if not free or free in parts else self._contested.items():
            if (free & bits).bit_count() > 1:
                found = " and ".join(map(_type, self._members(free & bits)))
                raise InvalidGraphError(f"expected one type for param {slot}, found {found}")

    def _check_call(self, body: UOp, arguments: Sequence[UOp]) -> None:
        if body in self._from_memory:
            raise InvalidGraphError(
                "call: expected a body that does not depend on memory, found one that does; "
                "pass the loaded value as an argument"
            )
        for param in self._members(self._free.get(body, 0)):
            found = _type(arguments[param.arg]) if param.arg < len(arguments) else "no argument"
            if found != _type(param):
                raise InvalidGraphError(
                    f"call: expected {_type(param)} for param {param.arg}, found {found}"
                )

    def _find_depth(self, node: UOp) -> None:
        depth = max((self._depth.get(x, 0) for x in operands(node)), default=0)
        if node.op is Op.CALL:
            depth = max(depth, self._depth.get(node.src[0], 0) + 1)
        if depth > MAX_CALL_DEPTH:
            raise InvalidGraphError(
                f"call: expected a depth of at most {MAX_CALL_DEPTH}, found more"
            )
        if depth:
            self._depth[node] = depth

    def _members(self, bits: int) -> list[UOp]:
        members = []
        while bits:
            members.append(self._params[bits.bit_length() - 1])
            bits ^= 1 << (bits.bit_length() - 1)
        return members[::-1]


def _type(node: UOp) -> str:
    return f"{node.dtype} of shape {node.shape}" if node.shape else str(node.dtype)
