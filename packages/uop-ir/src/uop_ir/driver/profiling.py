"""Time the kernels of whatever runs, for a caller that does not hold the compiled programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir.driver.compiled import OBSERVERS, Compiled, KernelTime
from uop_ir.errors import FaultError


@contextmanager
def profiling(repeats: int = 1) -> Iterator[list[KernelTime]]:
    """A list that gains the best time of each kernel of each program that runs inside the block.

    The timed runs are extra ones, on copies of the buffers, so results are not changed.
    """
    timings: list[KernelTime] = []

    def observe(compiled: Compiled, buffers: Sequence[NDArray[Any]]) -> None:
        with suppress(FaultError):  # the real run reports it
            timings.extend(compiled.profile([*map(aligned_copy, buffers)], repeats))

    OBSERVERS.append(observe)
    try:
        yield timings
    finally:
        OBSERVERS.remove(observe)


def aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    """A copy that starts on a cache line, as a tensor's memory does."""
    array = np.asarray(array)
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = raw[-raw.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
