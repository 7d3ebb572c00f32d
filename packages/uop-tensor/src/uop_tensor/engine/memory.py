"""Memory for tensors' data: aligned, and recycled.

A step writes into fresh blocks and then drops the old ones, so a step that fails has changed
nothing. Fresh pages from the system cost more than most kernels, so dropped blocks wait in a pool
for the next request of their size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, UOp
from uop_ir.dtype import Scalar

ALIGNMENT = 64  # a cache line, and the widest vector
SMALLEST_POOLED = 16 << 10  # below this many bytes, the C allocator recycles well enough
LARGEST_POOLED = 512 << 20
IDLE_ALLOWANCE = 16 << 20  # past this many idle bytes, a new block displaces idle ones

# Appending to a list and popping from it are atomic, so threads and finalizers need no lock.
_idle: dict[tuple[DType, int], list[NDArray[Any]]] = {}


class Block:
    """A flat array that nobody changes once it is filled."""

    __slots__ = ("array", "home", "node")

    def __init__(self, array: NDArray[Any], home: list[NDArray[Any]] | None = None) -> None:
        self.array, self.home = array, home
        self.node: UOp | None = None

    def as_node(self, shape: tuple[int, ...]) -> UOp:
        """This data as a leaf of a graph. That may outlive the block, so it is never recycled."""
        if self.node is None:
            self.home = None
            view = self.array.reshape(shape)
            view.flags.writeable = False
            self.node = UOp.array(view)
        return self.node


class _PooledBlock(Block):
    __slots__ = ()

    def __del__(self) -> None:
        if self.home is not None:
            self.home.append(self.array)


def allocate(dtype: DType, size: int) -> Block:
    """A block of `size` elements, with anything in it."""
    nbytes = size * dtype.itemsize
    if nbytes < SMALLEST_POOLED:
        return Block(np.empty(size, dtype.numpy))
    if home := _idle.get((dtype, size)):
        try:
            return _PooledBlock(home.pop(), home)
        except IndexError:  # another thread took it
            pass
    _release(nbytes)
    if nbytes >= 1 << 62:
        raise MemoryError(f"cannot allocate {size} elements of {dtype}")
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    array = raw[start : start + nbytes].view(dtype.numpy)
    if nbytes > LARGEST_POOLED:
        return Block(array)
    return _PooledBlock(array, _idle.setdefault((dtype, size), []))


def scalar_block(number: Scalar, dtype: DType) -> Block:
    return Block(np.array([dtype.convert(number)], dtype.numpy))


def _release(nbytes: int) -> None:
    """Give `nbytes` of idle blocks back, so that the pool never raises the peak by much."""
    homes = [(key, key[0].itemsize * key[1], home) for key, home in _idle.copy().items()]
    surplus = sum(each * len(home) for _, each, home in homes) - IDLE_ALLOWANCE
    nbytes = min(nbytes, surplus)
    for key, each, home in homes:
        while home and nbytes > 0:
            del home[-1:]
            nbytes -= each
        if not home and len(_idle) > 256:
            _idle.pop(key, None)
