"""Python's bytecode, in the few words that `shadow` needs.

    self.layers[i]      variable self, attribute layers, variable i, item

Each version of Python has its own instructions, and this is the only module that knows them. One
that is not listed here becomes "anything", which is always safe: it only guards more than needed.
"""

from __future__ import annotations

import dis
import functools
import itertools
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

Action = tuple[str, Any]  # the name of a method of `shadow.Shadow`, and its argument

# These move no value that the function could have read. A call's empty slot is not counted.
_IDLE = {"EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}

# For these, the action takes the instruction's own argument.
_ACTIONS = {
    **dict.fromkeys(("LOAD_CONST", "LOAD_SMALL_INT"), "constant"),
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK"), "variable"),
    **dict.fromkeys(("LOAD_ATTR", "LOAD_METHOD"), "attribute"),
    **dict.fromkeys(("STORE_FAST", "POP_TOP"), "drop"),
    **dict.fromkeys(("TO_BOOL", "UNARY_NOT"), "truth"),
    "BUILD_SLICE": "build_slice",
    "BUILD_STRING": "build_string",
    "BUILD_TUPLE": "build_tuple",
    "CALL": "call",
    "COPY": "copy",
    "LOAD_DEREF": "enclosed",
    "LOAD_GLOBAL": "global_",
    "LOAD_NAME": "name",
    "BINARY_SUBSCR": "item",
    "CONTAINS_OP": "contains",
    "STORE_ATTR": "set_attribute",
    "STORE_DEREF": "set_enclosed",
    "STORE_GLOBAL": "set_global",
    "STORE_SUBSCR": "set_item",
    "DELETE_ATTR": "delete_attribute",
    "IMPORT_NAME": "import_",
    "SWAP": "swap",
}

_PLACES = ("attribute", "enclosed", "global_", "item")  # the loads that a `+=` can start with

# Enough arithmetic to follow `self.layers[i + 1]` and `getattr(self, "fc%d" % i)`.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "%": operator.mod,
    "//": operator.floordiv,
}


@functools.lru_cache(maxsize=1024)
def actions_of(code: CodeType) -> dict[int, tuple[Action, ...]]:
    """What each instruction does, by its offset."""
    instructions = list(dis.get_instructions(code))
    counting = _counting(instructions)
    found: dict[int, tuple[Action, ...]] = {}
    for instruction in instructions:
        actions = _translate(instruction)
        if instruction.positions in counting and actions and actions[0][0] in _PLACES:
            actions = (("counting", None), *actions)
        found[instruction.offset] = actions
    # Python 3.11 reports an instruction with a long argument at its prefix, and not again.
    if "PRECALL" in dis.opmap:
        for prefix in reversed(instructions):
            if prefix.opname == "EXTENDED_ARG":
                found[prefix.offset] = found.pop(prefix.offset + 2)
    return found


def _counting(instructions: list[dis.Instruction]) -> set[Any]:
    """The source positions of each `target` in a `target += amount` or `target -= amount`."""
    moves = [x for x in instructions if x.opname not in ("SWAP", "EXTENDED_ARG")]
    return {
        store.positions
        for add, store in itertools.pairwise(moves)
        if add.opname == "BINARY_OP"
        and add.argrepr in ("+=", "-=")
        and store.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL", "STORE_SUBSCR")
        and store.positions
        and store.positions.col_offset is not None
    }


def _translate(instruction: dis.Instruction) -> tuple[Action, ...]:
    name, argument = instruction.opname, instruction.argval
    if name in _IDLE:
        return ()
    if name in _ACTIONS:
        return ((_ACTIONS[name], argument),)
    if name.startswith("LOAD_FAST") and isinstance(argument, tuple):  # two at once
        return tuple(("variable", x) for x in argument)
    if name.startswith("POP_JUMP"):
        drop = ("drop", None)
        return (drop,) if name.endswith("NONE") else (("truth", None), drop)
    if name == "BINARY_OP" and instruction.argrepr == "[]":
        return (("item", None),)
    if name in ("BINARY_OP", "COMPARE_OP"):
        return (("compute", (_ARITHMETIC.get(instruction.argrepr), 2)),)
    if name == "FORMAT_SIMPLE" or (name == "FORMAT_VALUE" and not instruction.arg):
        return (("compute", (format, 1)),)
    several: dict[str, tuple[Action, ...]] = {
        "BINARY_SLICE": (("build_slice", 2), ("item", None)),
        "CALL_KW": (("drop", None), ("call", argument)),  # the names of the keywords come last
        "IS_OP": (("drop", None), ("drop", None), ("compute", (None, 0))),
        "MATCH_CLASS": (("anything", None), ("reflect", None)),
        "IMPORT_FROM": (("anything", None), ("attribute", argument)),
        "LOAD_SUPER_ATTR": (("anything", None), ("attribute", argument)),
    }
    return several.get(name, (("anything", None),))
