"""What the caller of an exported program sees: its C names and types, and the header."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Sequence
from string import Template

from uop_ir import Port, Sizing, UopError
from uop_render_c.abi import fixed_source
from uop_render_c.codegen.elementwise import element_of
from uop_render_c.codegen.source import STANDARD_TYPES

MARK = "/* Written by uop export."  # a file that starts so may be overwritten

# What cannot name a struct's member in C or C++: keywords, and macros in lower case.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl complex
    concept const const_cast consteval constexpr constinit continue decltype default delete do
    double dynamic_cast else enum errno explicit export extern false float for friend goto i386 if
    inline int int8_t int16_t int32_t int64_t linux long math_errhandling mutable namespace new
    noexcept not not_eq nullptr operator or or_eq private protected public register requires
    restrict return short signed sizeof static static_assert static_cast stderr stdin stdout struct
    switch template this thread_local throw true try typedef typeid typename typeof uint16_t
    uint64_t uint8_t union unix unsigned using virtual void volatile wchar_t while xor xor_eq
"""


def size_of(port: Port) -> int:
    return math.prod(port.shape)


def bytes_of(port: Port) -> int:
    return size_of(port) * port.dtype.itemsize


def type_of(port: Port) -> str:
    return STANDARD_TYPES[element_of(port.dtype)]


def describe(port: Port) -> str:
    return f"{port.dtype} ({', '.join(map(str, port.shape))})"


def _new_name(text: str, taken: set[str]) -> str:
    stem = re.sub(r"[^a-z0-9]+", "_", text.lower()).strip("_")
    word = stem = stem if stem[:1].isalpha() else f"w{stem}"
    count = 1
    while word in taken:
        count += 1
        word = f"{stem}_{count}"
    taken.add(word)
    return word


class Interface:
    """The ports by role, each with a C name of its own in `names`."""

    def __init__(
        self, name: str, ports: Sequence[Port], embed: bool, sizing: Sizing | None
    ) -> None:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name) or name.lower() in ("main", "uop"):
            raise UopError(
                f"export: the name {name!r} must be a letter and then letters, digits or _, "
                "and neither 'main' nor 'uop'"
            )
        self.name, self.ports, self.embed, self.sizing = name, ports, embed, sizing
        self.inputs, self.outputs, weights = (
            [port for port in ports if port.role == role] for role in ("input", "output", "weight")
        )
        # The widest come first, so that no compiler puts padding between them.
        self.weights = sorted(weights, key=lambda port: -port.dtype.itemsize)
        self.has_expected = any(port.data is not None for port in self.outputs)
        every = [port for variant in sizing.variants for port in variant.ports] if sizing else ports
        self.changed = {port.replaces for port in every if port.replaces}
        self.names: dict[Port, str] = {}
        taken = {"tag", "padding", *_RESERVED.split()}
        # A model called `in`, `out` or `size` has names that an argument could have too.
        if re.match(r"(in|out|size)(_|$)", name):
            words = ("weights", "run", "error", "embedded", "shapes", "shapes_for")
            taken |= {f"{name}_{word}" for word in words}
        for port in (*self.inputs, *self.outputs, *self.weights):
            prefix = {"input": "in_", "output": "out_"}.get(port.role, "")
            self.names[port] = _new_name(prefix + port.name, taken)
        self.size_names = [_new_name(f"size_{x}", taken) for x in (sizing.ranges if sizing else ())]
        self.size_params = [f"int64_t {word}" for word in self.size_names]

    def changes_shape(self, port: Port) -> bool:
        return self.sizing is not None and port in self.sizing.shapes

    def type_text(self, port: Port) -> str:
        return "at most " * self.changes_shape(port) + describe(port)

    @property
    def tag(self) -> int:
        """A hash of the weights' layout. It starts their file, so that no other file will pass."""
        layout = [self.name, *(f"{self.names[port]} {describe(port)}" for port in self.weights)]
        return int.from_bytes(hashlib.sha256(repr(layout).encode()).digest()[:8], "little")

    @property
    def padding(self) -> int:
        """Bytes after the last weight, up to a multiple of 8."""
        return -sum(max(size_of(port), 1) * port.dtype.itemsize for port in self.weights) % 8

    @property
    def weights_bytes(self) -> int:
        sizes = (max(size_of(port), 1) * port.dtype.itemsize for port in self.weights)
        return 8 + sum(sizes) + self.padding

    def size_macro(self, port: Port) -> str:
        return f"{self.name}_{self.names[port]}_size".upper()

    def signature(self) -> str:
        constant = "const " * self.changed.isdisjoint(self.weights)
        params = [f"{constant}{self.name}_weights *weights", *self.size_params]
        for port in (*self.inputs, *self.outputs):
            constant = "const " * (port.role == "input" and port not in self.changed)
            params.append(f"{constant}{type_of(port)} *{self.names[port]}")
        head = f"int {self.name}_run("
        return head + f",\n{' ' * len(head)}".join([*params, "void *arena"]) + ")"

    def fill(self, template: str, **values: object) -> str:
        """One of the files in `c/`, with `$name`, `$NAME` and the given values put in."""
        known = {"mark": MARK, "name": self.name, "NAME": self.name.upper()}
        return Template(fixed_source(template)).substitute(known | values)


def header(interface: Interface, arena_bytes: int, about: str, sizing: str) -> str:
    def note(port: Port) -> str:
        updated = ", updated by each call" * (port in interface.changed)
        return f"/* {interface.type_text(port)}{updated} */"

    sizes = []
    for port in (*interface.inputs, *interface.outputs):
        macro = interface.size_macro(port)
        sizes.append(f"#define {macro} {size_of(port)} {note(port)}")
        sizes += [f"#define {macro[:-4]}DIM{k} {n}" for k, n in enumerate(port.shape)]
    fields = []
    for port in interface.weights:
        length = f"[{max(size_of(port), 1)}]" if port.shape else ""
        fields.append(f"  {type_of(port)} {interface.names[port]}{length}; {note(port)}")
    fields += [f"  uint8_t padding[{interface.padding}];"] * (interface.padding > 0)
    name = interface.name
    embedded = (
        f"\n/* The exported weights, compiled in. */\n"
        f"const {name}_weights *{name}_embedded(void);\n"
    )
    return interface.fill(
        "export.h.in",
        about=about,
        sizes="\n".join(sizes),
        sizing=sizing,
        fields="".join(f"{field}\n" for field in fields),
        arena_bytes=arena_bytes,
        weights_bytes=interface.weights_bytes,
        tag=f"{interface.tag:#018x}",
        signature=interface.signature(),
        embedded=embedded * interface.embed,
    )
