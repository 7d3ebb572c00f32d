"""The caller's arrays, checked before a graph or a plan runs on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.node import UOp
from uop_ir.plan import Storage


def check_buffers(wanted: Sequence[UOp | Storage], given: Sequence[NDArray[Any]]) -> None:
    if len(given) != len(wanted):
        raise ValueError(f"expected {len(wanted)} buffers, found {len(given)}")
    for k, (buffer, array) in enumerate(zip(wanted, given, strict=True)):
        expected = f"buffer {k}: expected an array of {buffer.dtype} with shape ({buffer.size},)"
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{expected}, found a {type(array).__name__}")
        if (array.dtype, array.shape) != (buffer.dtype.numpy, (buffer.size,)):
            raise ValueError(f"{expected}, found {array.dtype} with shape {array.shape}")
