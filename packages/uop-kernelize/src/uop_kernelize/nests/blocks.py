"""`Blocks`: the memory that nests read and write, and `Step`: one nest's place in the program."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

from uop_ir import DType, Kernel, Op, Storage, UOp
from uop_kernelize.nests.nest import Nest, views_in


@dataclass
class Blocks:
    """A block is a BUFFER node whose slot indexes `storage`. The caller's come first.

    A block in `single` is written whole by one nest, and read only after that. One in `free` is
    also seen by nests alone, so its elements may lie in any order, unless it is `staged`.

    `updated` has each block that starts as a copy of a temporary, and that temporary. Each of the
    `deliveries` copies a block over a caller's buffer, and is to run after all other steps.
    """

    storage: list[Storage] = field(default_factory=list)
    single: set[UOp] = field(default_factory=set)
    free: set[UOp] = field(default_factory=set)
    staged: dict[UOp, int] = field(default_factory=dict)  # each with the size of its last axis
    updated: dict[UOp, UOp] = field(default_factory=dict)
    deliveries: list[Step] = field(default_factory=list)

    def add(self, dtype: DType, size: int, slot: int | None = None, zeroed: bool = False) -> UOp:
        self.storage.append(Storage(dtype, size, slot, zeroed))
        return UOp.buffer(len(self.storage) - 1, dtype, size)

    def is_temporary(self, block: UOp) -> bool:
        return self.storage[block.arg].slot is None


@dataclass(frozen=True, eq=False)
class Step:
    """A nest, or a ready-made kernel whose params are blocks, and the graph nodes it computes.

    A step that stays `alone` shares its kernel with no other.
    """

    work: Nest | Kernel
    nodes: tuple[UOp, ...]
    alone: bool = False

    @cached_property
    def reads(self) -> tuple[UOp, ...]:
        if isinstance(self.work, Kernel):
            return self.work.params
        views = self.work.reads + views_in(*self.work.bounds)
        return tuple(dict.fromkeys(view.memory for view in views))

    @cached_property
    def writes(self) -> tuple[UOp, ...]:
        if isinstance(self.work, Kernel):
            return tuple(block for block in self.work.params if block.arg in self.work.written)
        return tuple(u.memory for u in self.work.effects if u.op is Op.STORE)


def size_in_bytes(block: UOp) -> int:
    return block.size * block.dtype.itemsize
