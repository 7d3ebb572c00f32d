"""The weights' file is the bytes of the header's struct, so loading it is one `fread`."""

from __future__ import annotations

import struct

from uop_ir import Port
from uop_render_c.export.interface import Interface

WORDS_IN_A_LINE = 5


def raw(port: Port) -> bytes:
    assert port.data is not None
    return port.data.tobytes()


def image(interface: Interface) -> bytes:
    """C has no empty arrays, so a weight with no elements is given one."""
    fields = [raw(port) or bytes(port.dtype.itemsize) for port in interface.weights]
    return b"".join([struct.pack("<Q", interface.tag), *fields, bytes(interface.padding)])


def embedded(interface: Interface, data: bytes) -> str:
    """The same bytes as a constant in C."""
    words = [f"{word:#x}," for (word,) in struct.iter_unpack("<Q", data)]
    rows = ("".join(words[k : k + WORDS_IN_A_LINE]) for k in range(0, len(words), WORDS_IN_A_LINE))
    kind = f"{interface.name}_weights"
    return "\n".join(
        [
            f"\nconst {kind} *{interface.name}_embedded(void) {{",
            f"  static const union {{ uint64_t words[{len(words)}]; {kind} weights; }} all = {{{{",
            *(f"    {row}" for row in rows),
            "  }};\n  return &all.weights;\n}\n",
        ]
    )
