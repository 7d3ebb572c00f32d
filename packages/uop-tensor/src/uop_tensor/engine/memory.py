"""Memory for tensors' data: aligned, and recycled.

Fresh pages from the system cost more than most kernels, so dropped blocks wait in a pool for the
next request of their size.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, Scalar, UOp

ALIGNMENT = 64  # a cache line, and the widest vector
SMALLEST_POOLED = 16 << 10  # below this many bytes, the C allocator recycles well enough
LARGEST_POOLED = 512 << 20
IDLE_ALLOWANCE = 16 << 20  # past this many idle bytes, a new block displaces idle ones


class _Ticket(weakref.ref["Block"]):
    """A pooled block's claim to its array. When the block dies, Python puts this in the pool.

    That callback is `list.append`. Unlike a `__del__`, it cannot swallow a Ctrl-C.
    """

    __slots__ = ("array",)
    array: NDArray[Any]


# Appending to a list and popping from it are atomic, so threads need no lock.
_idle: dict[tuple[DType, int], list[_Ticket]] = {}


class Block:
    """A flat array. Once it is filled, it changes only while it is lent: see `loans`.

    It `is_ours` if it was allocated here. Any other may be a file's or another library's memory.
    """

    __slots__ = ("__weakref__", "array", "is_ours", "node", "ticket")

    def __init__(self, array: NDArray[Any], is_ours: bool = False) -> None:
        self.array, self.is_ours = array, is_ours
        self.ticket: _Ticket | None = None
        self.node: UOp | None = None

    def as_node(self, shape: tuple[int, ...]) -> UOp:
        """This data as a leaf of a graph. That may outlive the block, so it is never recycled."""
        if self.node is None:
            self.ticket = None
            view = self.array.reshape(shape)
            view.flags.writeable = False
            self.node = UOp.array(view)
        return self.node


def allocate(dtype: DType, size: int) -> Block:
    """A block of `size` elements, with anything in it."""
    nbytes = size * dtype.itemsize
    if nbytes < SMALLEST_POOLED:
        return Block(np.empty(size, dtype.numpy), True)
    if nbytes > LARGEST_POOLED:
        return Block(_aligned(dtype, size), True)
    try:
        home = _idle[dtype, size]
        block = Block(home.pop().array, True)
    except LookupError:
        block = Block(_aligned(dtype, size), True)
        home = _idle.setdefault((dtype, size), [])
    ticket = _Ticket(block, home.append)
    ticket.array, block.ticket = block.array, ticket
    return block


def allocator(dtype: DType, size: int) -> Callable[[], Block]:
    """`allocate` for one size, which a plan will ask for on every call."""
    if size * dtype.itemsize >= SMALLEST_POOLED:
        return lambda: allocate(dtype, size)
    kind = dtype.numpy
    return lambda: Block(np.empty(size, kind), True)


def _aligned(dtype: DType, size: int) -> NDArray[Any]:
    nbytes = size * dtype.itemsize
    _release(nbytes)
    if nbytes >= 1 << 62:
        raise MemoryError(f"cannot allocate {size} elements of {dtype}")
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype.numpy)


def scalar_block(number: Scalar, dtype: DType) -> Block:
    return Block(np.array([dtype.convert(number)], dtype.numpy))


def release_idle() -> None:
    """Give all idle blocks back, after work whose sizes will not come again."""
    for home in _idle.copy().values():
        home.clear()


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
