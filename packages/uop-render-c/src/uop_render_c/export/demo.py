"""The demo `main`: a fixed program, and a table of this model's arguments."""

from __future__ import annotations

from uop_ir import Port
from uop_render_c.export.interface import Interface, size_of, type_of


def demo(interface: Interface) -> str:
    names, ports = interface.names, [*interface.inputs, *interface.outputs]

    def rows(ports: list[Port]) -> str:
        return "".join(
            f'  {{"{names[p]}", "{interface.type_text(p)}", {p.dtype.name.upper()}, '
            f"{names[p]}, sizeof *{names[p]}, {interface.size_macro(p)}}},\n"
            for p in ports
        )

    arrays = [f"static {type_of(p)} {names[p]}[{max(size_of(p), 1)}];" for p in ports]
    return interface.fill(
        "demo.c.in",
        arrays="\n".join(arrays),
        inputs=rows(interface.inputs),
        outputs=rows(interface.outputs),
        read_sizes=_reading_sizes(interface),
        arguments="".join(f"{word}, " for word in (*interface.size_names, *map(names.get, ports))),
        expected=f'"{interface.name}.outputs"' if interface.has_expected else "NULL",
        built_in=f"{interface.name}_embedded()" if interface.embed else "NULL",
    )


def _reading_sizes(interface: Interface) -> str:
    """Statements that read a call's sizes, and count the elements of each argument."""
    if not interface.sizing:
        return ""
    name, sizes = interface.name, ", ".join(interface.size_names)
    lines = [f"int64_t {sizes};", f"{name}_shapes shapes;", "got++;"]
    for word in interface.size_names:
        lines.append(f'if (fread(&{word}, 8, 1, from) != 1) fail(i, "it ends before a size");')
    lines += [f"if (!{name}_shapes_for(&shapes, {sizes})) fail(i, {name}_error(-2));"]
    for table, ports in (("inputs", interface.inputs), ("outputs", interface.outputs)):
        for k, port in enumerate(ports):
            if interface.changes_shape(port):
                axes = (f"shapes.{interface.names[port]}[{j}]" for j in range(len(port.shape)))
                lines.append(f"{table}[{k}].size = (size_t)({' * '.join(axes)});")
    return "".join(f"    {line}\n" for line in lines)
