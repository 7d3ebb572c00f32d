"""What the calling code is about to do, read from its bytecode.

Some mistakes look just like a right call from the inside. Only the caller shows that the result of
`x[0].assign(y)` is thrown away, or that the `e` of `e *= 0.9` is never read again.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import re
from types import CodeType, FrameType
from typing import Any, NamedTuple

_NO_NEXT = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_F", "JUMP_B")
_VARIABLE = re.compile(r"(LOAD|STORE|DELETE)_(?:FAST|NAME|GLOBAL|DEREF)")


class Instruction(NamedTuple):
    """One instruction. `uses` has, say, ("LOAD", "x") for each variable that it touches."""

    name: str
    argument: Any
    uses: tuple[tuple[str, str], ...]
    successors: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def _steps(code: CodeType) -> tuple[list[int], list[Instruction]]:
    """The offsets of the instructions, and the instructions."""
    bytecode: Any = dis.Bytecode(code)
    listed = [x for x in bytecode if x.opname != "EXTENDED_ARG"]
    offsets, steps = [x.offset for x in listed], []
    for x in listed:
        targets = [] if x.opname.startswith(_NO_NEXT) else [x.offset + 1]
        targets += [x.argval] if x.opcode in dis.hasjrel else []
        targets += [e.target for e in bytecode.exception_entries if e.start <= x.offset < e.end]
        names = x.argval if isinstance(x.argval, tuple) else (x.argval,)  # 3.13 joins two in one
        uses = tuple(zip(_VARIABLE.findall(x.opname), names, strict=False))
        name = x.argrepr if x.opname == "CALL_INTRINSIC_1" else x.opname
        name = "BINARY_SUBSCR" if (name, x.argrepr) == ("BINARY_OP", "[]") else name  # 3.14's
        successors = tuple(bisect.bisect_left(offsets, target) for target in targets)
        steps.append(Instruction(name, x.argval, uses, successors))
    return offsets, steps


def ahead(frame: FrameType) -> list[Instruction]:
    """The instruction that `frame` is running, and the five after it."""
    offsets, steps = _steps(frame.f_code)
    now = bisect.bisect_right(offsets, frame.f_lasti) - 1
    return steps[now : now + 6]


def method(step: Instruction) -> str | None:
    """The name of the attribute or method that this instruction looks up."""
    return step.argument if step.name in ("LOAD_ATTR", "LOAD_METHOD") else None


def fate(frame: FrameType) -> Instruction:
    """What is done with the result of this call. A `.realize()` on it only hands it on."""
    later = [step for step in ahead(frame)[1:] if step.name != "PRECALL"]  # 3.11 calls in two
    return later[2] if method(later[0]) == "realize" and len(later) > 2 else later[0]


def holders(frame: FrameType, thing: object) -> list[str]:
    """The variables of `frame` that hold `thing`."""
    return [name for name, held in frame.f_locals.items() if held is thing]


def stored(steps: list[Instruction]) -> list[str]:
    """The variables that these instructions set."""
    return [name for step in steps for verb, name in step.uses if verb == "STORE"]


def is_read_again(frame: FrameType, name: str, skip: int = 0) -> bool:
    """Whether the variable may be read before it is next set. The next `skip` stores are let by.

    If there are none to let by, returning it does not count when the caller drops the result.
    """
    code, names = frame.f_code, frame.f_globals
    is_script = names.get("__name__") == "__main__" and names.get("__file__") == code.co_filename
    is_private = name in code.co_varnames or (is_script and _only_at_top_level(code, name))
    return _is_read_again(
        code, frame.f_lasti, name, skip, is_private, not skip and is_called_as_statement(frame)
    )


def is_called_as_statement(frame: FrameType) -> bool:
    """Whether what this function returns will be dropped."""
    outer = frame.f_back
    if outer is None or frame.f_code.co_flags & inspect.CO_GENERATOR:
        return False
    return [step.name for step in ahead(outer) if step.name != "PRECALL"][1:2] == ["POP_TOP"]


@functools.lru_cache(maxsize=1024)
def _only_at_top_level(code: CodeType, name: str) -> bool:
    """Whether `code` is a whole file, in which no function or class uses the variable."""
    inner = [code]
    for each in inner:
        inner += [x for x in each.co_consts if isinstance(x, CodeType)]
    return code.co_name == "<module>" and not any(name in x.co_names for x in inner[1:])


@functools.lru_cache(maxsize=1024)
def _is_read_again(
    code: CodeType, offset: int, name: str, skip: int, is_private: bool, returns_in_vain: bool
) -> bool:
    if name in code.co_cellvars + code.co_freevars:
        return True
    offsets, steps = _steps(code)
    start = bisect.bisect_right(offsets, offset)
    todo, seen, set_by_a_loop = [start], {start}, False
    for k in todo:
        uses = steps[k].uses[skip:] if k == start else steps[k].uses
        first = next((verb for verb, variable in uses if variable == name), None)
        if first == "LOAD" and not (returns_in_vain and steps[k + 1].name == "RETURN_VALUE"):
            return True
        set_by_a_loop |= first is not None and k < start
        if first is None:
            fresh = [j for j in steps[k].successors if j not in seen and j < len(steps)]
            seen.update(fresh)
            todo += fresh
    # Any other code may read a global, but hardly one that a loop sets anew on each turn.
    return not is_private and not set_by_a_loop
