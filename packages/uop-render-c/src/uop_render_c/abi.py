"""What written C and the code that runs it agree on. `c/abi.h` is the part that is stated in C."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from uop_ir import CORE_ALU_OPS, ELEMENTWISE_OPS, Storage

ALIGNMENT = 64  # a cache line, and the widest vector
MOST_THREADS = 256  # as in pool.c

# The ops beyond the core that written C may hold, on any machine.
EXTRA_OPS = ELEMENTWISE_OPS - CORE_ALU_OPS

# What follows this line needs only what precedes the first one, so it can be compiled apart.
CUT = "\n/* ---- uop: cut ---- */\n"
# A piece that ends so gains nothing from most of a compiler's passes: see `codegen/effort.py`.
SCHEDULED = "/* uop: scheduled */\n"


class Part(NamedTuple):
    """C that compiles by itself, after the paragraphs that it `needs`.

    One that `is_reusable` defines only weak symbols, which are named after all that they depend on.
    One that `calls_libraries` needs more than `memcpy` and the like, which every process has.
    """

    needs: tuple[str, ...]
    text: str
    is_scheduled: bool = False
    is_reusable: bool = False
    calls_libraries: bool = True


def parts_of(source: str) -> list[Part]:
    """The parts of any renderer's source."""
    head, *pieces = source.split(CUT)
    return [Part((head,), piece, piece.endswith(SCHEDULED)) for piece in pieces or [""]]


def fixed_source(name: str) -> str:
    """The text of a file in `c/`."""
    return (Path(__file__).parent / "c" / name).read_text(encoding="ascii")


def size_in_bytes(storage: Storage) -> int:
    return storage.size * storage.dtype.itemsize


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Aligned places for blocks of these sizes in bytes, and last the room that they all take."""
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + -(-size // ALIGNMENT) * ALIGNMENT)
    return offsets


class ArenaLayout(NamedTuple):
    """Where things lie in the memory that a run works in, in bytes from its aligned start.

    | temporary 0 | temporary 1 | ... | thread 0's scratch | thread 1's scratch | ... |
    """

    offsets: list[int]
    scratch_offset: int
    scratch_stride: int
    size: int

    @staticmethod
    def of(temporaries: Sequence[Storage], scratch_bytes: int, threads: int) -> ArenaLayout:
        # The extra line keeps temporaries of one size from falling into the same cache sets.
        *offsets, end = offsets_of([size_in_bytes(storage) + ALIGNMENT for storage in temporaries])
        stride = offsets_of([scratch_bytes])[-1]
        return ArenaLayout(offsets, end, stride, end + stride * threads)
