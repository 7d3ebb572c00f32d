"""A tensor's values as text, for `print` and for notebooks. `repr` runs nothing, and shows none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from uop_tensor.engine.handle import state, value_of
from uop_tensor.engine.realize import read

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

_OPENING = "Tensor("


def text(x: Tensor) -> str:
    """The values, laid out by NumPy's print options. While `jit` traces, there are none."""
    if state.symbolic and value_of(x).block is None:
        return repr(x)
    values = read(
        x, lambda data: _laid_out(data.astype(np.float32) if x.dtype.is_storage else data)
    )
    notes = [f"shape={x.shape}"] if "..." in values or not x.numel() else []
    notes += [f"dtype={x.dtype}"] + ["requires_grad=True"] * x.requires_grad
    return f"{_OPENING}{', '.join([values, *notes])})"


def _laid_out(data: Any) -> str:
    return np.array2string(data, separator=", ", prefix=_OPENING)


def pretty(x: Tensor, printer: Any, cycle: bool) -> None:
    """IPython's hook, through which Jupyter shows the value of a cell."""
    printer.text(text(x))
