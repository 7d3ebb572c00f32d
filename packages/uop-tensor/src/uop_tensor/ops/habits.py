"""Warnings for PyTorch's habits, where the same words mean something else here.

Each is given only where the mistake can be told from a right program, and says what to write.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from types import FrameType
from typing import Any

import numpy as np

from uop_tensor.errors import warn
from uop_tensor.ops import caller

# What people call the second of `values, indices = x.max(1)`, and not the second of two maxima.
_INDICES = re.compile(
    r"^(_+|[ijk]|at|ix)$|ind|idx|ids?$|arg|pos|pred|label|cla?s|wh(ere|ich)", re.I
)
_READS = ("item", "numpy", "tolist")


def check_conv_order(name: str, kernel: Any, dilation: Any, by_position: Sequence[Any]) -> None:
    """Ours is `padding, stride`, and PyTorch's `stride, padding`.

    `by_position` holds the arguments from the padding on that came without a keyword. The sign of
    the mistake is a padding that makes no sense for the kernel, where the other order would.
    """
    if not by_position or isinstance(by_position[0], str):
        return
    advice = f"{name} takes padding before stride, unlike PyTorch's: pass both by keyword"
    first, second = (*by_position, 0)[:2]
    if isinstance(second, str) or (len(by_position) > 1 and np.min(second) == 0):
        raise ValueError(f"the stride cannot be {second!r}. {advice}")
    try:
        first, second, taps, gaps = np.broadcast_arrays(first, second, kernel, dilation)
    except ValueError:
        return  # the convolution says what is wrong with these
    if (first < 1).any() or (first == second).all():
        return
    reach = (taps - 1) * gaps + 1
    if len(by_position) == 1:  # some results would see nothing but padding
        suspect = (first >= reach).any()
    else:  # the result would be larger than the input, or the stride is just the usual padding
        suspect = (2 * first >= reach).any() and (2 * second < reach).all()
        suspect |= (2 * second + 1 == reach).all()
    if suspect or len(by_position) > 2:
        warn(f"padding={by_position[0]} may be meant as the stride. {advice}")


def check_no_pair_is_expected(name: str, y: Any, frame: FrameType, by_keyword: bool) -> None:
    """PyTorch's `max(axis)` and `min(axis)` give `(values, indices)`, and ours the values `y`.

    Unpacking or indexing `y` would give its first rows instead. That is a fair thing to want, so
    it takes a further sign: the variables' names, PyTorch's keywords, or that the row goes on
    into other operations, where it would be broadcast unseen.
    """
    _, then, *later = caller.ahead(frame)
    advice = (
        f"{name}(axis) gives only the values, unlike PyTorch's. "
        f"Write a{name}(axis) for those, and arg{name}(axis) for the indices"
    )
    if caller.method(then) in ("values", "indices"):
        raise AttributeError(advice)
    if (then.name, then.argument) == ("UNPACK_SEQUENCE", 2):
        if y.shape[:1] != (2,):
            raise ValueError(advice)
        if any(map(_INDICES.search, caller.stored(later)[1:2])):
            warn(advice)
    elif later[1:] and later[0].name == "BINARY_SUBSCR" and then.argument in (0, 1):
        use = later[1]  # a call with it, such as `float` or `print`, counts as reading it
        is_read = caller.method(use) in _READS or use.name in ("PRECALL", "CALL", "COMPARE_OP")
        is_read |= not all(map(str.isidentifier, caller.stored([use])))  # a rewritten `assert`
        if by_keyword or not (is_read or y.shape[:1] == (1,)):
            warn(advice)
