"""The demo `main`: a fixed program, and a table of this model's arguments."""

from __future__ import annotations

from uop_ir import Port
from uop_render_c.export.interface import Interface, describe, size_of, type_of


def demo(interface: Interface) -> str:
    names, ports = interface.names, [*interface.inputs, *interface.outputs]

    def rows(ports: list[Port]) -> str:
        return "".join(
            f'  {{"{names[p]}", "{describe(p)}", {p.dtype.name.upper()}, {names[p]}, '
            f"sizeof *{names[p]}, {interface.size_macro(p)}}},\n"
            for p in ports
        )

    arrays = [f"static {type_of(p)} {names[p]}[{max(size_of(p), 1)}];" for p in ports]
    return interface.fill(
        "demo.c.in",
        arrays="\n".join(arrays),
        inputs=rows(interface.inputs),
        outputs=rows(interface.outputs),
        arguments="".join(f"{names[p]}, " for p in ports),
        expected=f'"{interface.name}.outputs"' if interface.has_expected else "NULL",
        built_in=f"{interface.name}_embedded()" if interface.embed else "NULL",
    )
