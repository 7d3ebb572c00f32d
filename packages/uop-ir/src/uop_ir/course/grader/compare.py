"""`Failure`, and the comparison of two arrays that gives one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from uop_ir.course.grader.listing import bracket, spell

# A result of up to this many elements is shown whole.
_SHOWN = 12

Kind = Literal["wrong", "limit", "unfinished", "error", "crash", "hang", "memory", "borrowed"]


@dataclass
class Failure(Exception):  # noqa: N818  (a verdict on someone's stage, not an error of ours)
    """Why a case did not pass. `element` is the flat index of the first wrong number."""

    kind: Kind
    message: str
    expected: str = ""
    actual: str = ""
    detail: str = ""
    element: int = 0


def compare(name: str, expected: NDArray[Any], actual: NDArray[Any], when: str = "") -> None:
    """Raise `Failure` unless the arrays have the same bits. Any NaN stands for any NaN."""
    want, got, bits = expected.reshape(-1), actual.reshape(-1), f"u{expected.itemsize}"
    with np.errstate(invalid="ignore"):
        differs = (want.view(bits) != got.view(bits)) & ((want == want) | (got == got))
    if not (wrong := np.flatnonzero(differs)).size:
        return
    k = int(wrong[0])
    place = bracket(np.unravel_index(k, expected.shape)) if expected.size > 1 else ""
    others = f", and {wrong.size - 1} more of its {want.size} elements" if wrong.size > 1 else ""
    message = f"{name}{place} is wrong{when}{_remark(want[k : k + 1], got[k : k + 1])}{others}"
    if 1 < want.size <= _SHOWN:
        raise Failure("wrong", message, spell(want), spell(got), element=k)
    raise Failure("wrong", message, _element(want[k : k + 1]), _element(got[k : k + 1]), element=k)


def _element(one: NDArray[Any]) -> str:
    bits = int(one.view(f"u{one.itemsize}")[0])
    return f"{spell(one)[1:-1]} (0x{bits:0{2 * one.itemsize}x})"


def _remark(want: NDArray[Any], got: NDArray[Any]) -> str:
    """What a student might not see in two printed floats."""
    if want.dtype.kind != "f":
        return ""
    if want[0] == got[0]:
        return " in the sign of its zero"
    apart = abs(int(want.view(f"i{want.itemsize}")[0]) - int(got.view(f"i{got.itemsize}")[0]))
    if apart <= 16 and np.isfinite([want, got]).all():
        return f" by {apart} in its last place"
    return ""
