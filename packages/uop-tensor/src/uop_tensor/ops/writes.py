"""Changing a tensor: `x.assign(y)`, `x[i] = y`, `x.data = y` and `x += y`.

A value never changes, so each of them builds a new one and points the tensor at it. No write may
vanish: one to a view goes to the tensor behind it (`views.py`), and one that nobody could ever read
gets an error or a warning.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from uop_tensor.engine import realize
from uop_tensor.engine.backward import has_live_history, note_cut
from uop_tensor.engine.custom import with_backward
from uop_tensor.engine.handle import Handle, point, stand_in, state, value_of
from uop_tensor.errors import GradientError, warn
from uop_tensor.ops import caller, views
from uop_tensor.ops.arithmetic import Binary, Operand
from uop_tensor.ops.patching import patched

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

# What may follow a call: its result is dropped, or handed on as in a lambda or a comprehension.
_DROPPED = ("POP_TOP", "PRINT_EXPR", "INTRINSIC_PRINT")
_HANDED_ON = ("RETURN_VALUE", "LIST_APPEND")

_ADVICE = "Write to the tensor itself: x[i, j] = y, x.assign(y) or x.assign(x.update_slice(y, i))"


def assign(self: Tensor, x: Any) -> Tensor:
    """From now on, be `x`, which has this shape. The dtype stays.

    A parameter, or plain data, takes no history from `x`. A result that has a history does.
    """
    references = sys.getrefcount(self)
    new = _fitted(self, x)
    if _is_temporary(self, references, frame := sys._getframe(1), how="assign"):
        then = caller.fate(frame)
        if _is_dropped(then):
            _write(*_behind(self), ..., new)
        elif then.name in _HANDED_ON and views.trace_back(self):
            warn(f"assign changes only this temporary view, not the tensor behind it. {_ADVICE}")
    if state.no_grad or not new.requires_grad or _is_snapshot_of(self, new):
        realize.assign(self, new)
    elif _is_activation(self):
        _keep_history(self, new)
    else:
        old, source = value_of(self), value_of(new)
        realize.assign(self, new)
        if old.leaf is None:
            note_cut(value_of(self), old, source)
    return self


def setitem(x: Tensor, index: Any, value: Any) -> None:
    """`x[index] = value`, for any index that `x[index]` takes. The gradient follows."""
    references = sys.getrefcount(x)
    moves: list[views.Move] = []
    if _is_temporary(x, references, frame := sys._getframe(1), how="index"):
        x, moves = _behind(x)
    if x._view and value_of(x).leaf is None:
        _check_nothing_is_behind(x, frame)
    if value_of(x).leaf is not None and not state.no_grad and views.without_history not in moves:
        raise GradientError("set the elements of a parameter under no_grad, or through its data")
    _write(x, moves, index, value)


def set_data(x: Tensor, new: Any) -> None:
    """As `assign`, but unseen by the gradient."""
    references = sys.getrefcount(x)
    new, moves = _fitted(x, new), list[views.Move]()
    if _is_temporary(x, references, sys._getframe(1), how="data"):
        x, moves = _behind(x)
    _write(x, [*moves, views.without_history], ..., new)


def augmented(method: Binary) -> Binary:
    """`x += y` makes a new tensor. But `p -= lr * p.grad` means the parameter, so that assigns."""

    def _in_place(x: Tensor, other: Operand) -> Tensor:
        references = sys.getrefcount(x)
        result = method(x, other)
        if value_of(x).leaf is None:
            _check_result_is_read(x, references, sys._getframe(1))
            return result
        if not state.no_grad:
            raise GradientError("update a parameter with assign, or in place under no_grad")
        realize.assign(x, result)
        return x

    return _in_place


def _fitted(x: Tensor, new: Any) -> Tensor:
    tensor: Any = new if isinstance(new, Handle) else Handle._concrete(new, x.dtype)
    if tensor.shape != x.shape:
        raise ValueError(f"assign: the tensor has shape {x.shape}, the value {tensor.shape}")
    fitted: Tensor = tensor if tensor.dtype is x.dtype else tensor.cast(x.dtype)
    return fitted


# ---- Who holds the tensor


def _is_temporary(x: Tensor, references: int, frame: FrameType, how: views.How) -> bool:
    """Whether nobody holds `x`. If just one variable does, and is never read again, this warns."""
    unheld, held_once = views.reference_counts(x, how)
    if sys.version_info >= (3, 14) and frame.f_code.co_name == "<module>":
        held_once += 1  # a global is counted when it is passed, unlike the probe's variable
    if references > (held_once if x._view else unheld):
        return False
    if how != "assign" and not caller.ahead(frame)[0].name.startswith("STORE"):
        return False  # a call by name, such as `setattr`, which the probe does not measure
    # Python 3.14 does not count the reference that a variable lends to a call.
    if not (names := caller.holders(frame, x)):
        return references <= unheld
    is_statement = how == "data" or (how == "assign" and _is_result_unused(frame))
    if x._view and is_statement and not any(caller.is_read_again(frame, k) for k in names):
        warn(f"this changes only `{names[0]}`, a copy that is never read again. {_ADVICE}")
    return False


def _is_dropped(then: caller.Instruction) -> bool:
    return then.name in _DROPPED or caller.stored([then]) == ["_"]


def _is_result_unused(frame: FrameType) -> bool:
    then = caller.fate(frame)
    is_returned = then.name == "RETURN_VALUE"
    return caller.is_called_as_statement(frame) if is_returned else _is_dropped(then)


def _check_nothing_is_behind(x: Tensor, frame: FrameType) -> None:
    """In PyTorch, `row = x[0]` and then `row[1] = 5` changes `x`, which matters if it is in use."""
    if (found := views.trace_back(x)) is None:
        return
    code, names = frame.f_code, caller.holders(frame, found[0])
    shared = code.co_varnames[: code.co_argcount]
    if not names or any(k in shared or caller.is_read_again(frame, k) for k in names):
        warn(
            "this changes only a view, and not the tensor that it was taken from, as PyTorch "
            f"would. {_ADVICE}. If a copy is what you mean, take the view with clone()"
        )


def _check_result_is_read(x: Tensor, references: int, frame: FrameType) -> None:
    """In `for e in averages: e *= 0.9`, the new tensor goes to `e`, and no further."""
    if not x._view and references <= views.reference_counts(x, "augmented")[1]:
        return  # nobody else holds the old one
    names = caller.stored(caller.ahead(frame)[1:2])
    if names and not caller.is_read_again(frame, names[0], skip=1):
        warn(
            f"this gives `{names[0]}` a new tensor, which is never read, and leaves the old one "
            f"as it was. To change that one, use {names[0]}.assign"
        )


def _behind(x: Tensor) -> tuple[Tensor, list[views.Move]]:
    if (found := views.trace_back(x)) is None:
        raise TypeError(f"this writes to a temporary copy, so it would change nothing. {_ADVICE}")
    return found


# ---- What becomes of the history


def _write(x: Tensor, moves: Sequence[views.Move], index: Any, value: Any) -> None:
    """Set `index` of the view that `moves` make of `x`."""
    new = patched(x, [move for move in moves if move is not views.without_history], index, value)
    unseen = state.no_grad or views.without_history in moves or value_of(x).leaf is not None
    if new.requires_grad and not unseen:
        _keep_history(x, new)
    elif unseen and _is_activation(x):  # as in PyTorch, the gradient passes as it did before
        _keep_history(x, with_backward(views.without_history(new), [x], lambda g, _: [g]))
    else:
        realize.assign(x, new)


def _keep_history(x: Tensor, new: Tensor) -> None:
    value = value_of(new)
    point(stand_in(x), value.part(0, value.type, True))


def _is_snapshot_of(x: Tensor, parameter: Tensor) -> bool:
    """`target = p.clone()` and then `target.assign(p)` keeps a copy, even before the first step."""
    value = value_of(parameter)
    return value.leaf is not None and value_of(x).src[:1] == (value,)


def _is_activation(x: Tensor) -> bool:
    """Whether `x` was computed from a parameter that has not been updated since.

    One that has outlived a step, such as a running average that began as `p.clone()`, is state.
    """
    value = value_of(x)
    if value.leaf is not None or not value.tracked:
        return False
    if value.op is None and value.block is None:  # a placeholder: the history lies outside `jit`
        if value is x._value:
            warn("an argument changed under jit has no history afterwards. Return a new tensor")
        return value is x._value
    return has_live_history(value)
