"""The C that finds, for the sizes of a call, its variant and the shapes of its arguments.

All of that was worked out in advance for each case, and is one table here.
"""

from __future__ import annotations

from uop_render_c.abi import fixed_source
from uop_render_c.export.interface import Interface

ROWS_IN_A_LINE = 4


def declarations(interface: Interface) -> str:
    """For the header: each size's range, and how to ask for the shapes."""
    if not (sizing := interface.sizing):
        return ""
    lines = ["", "/* The sizes that a call takes. The shapes above are the largest. */"]
    for word, values in zip(interface.size_names, sizing.ranges.values(), strict=True):
        limits = {"LEAST": values[0], "MOST": values[-1], "STEP": values.step}
        lines += [
            f"#define {interface.name.upper()}_{word.upper()}_{k} {n}" for k, n in limits.items()
        ]
    fields = [f"  int64_t {interface.names[p]}[{len(p.shape)}];" for p in sizing.shapes]
    return "\n".join(
        [
            *lines,
            "",
            "/* The shapes that depend on the sizes. False if one is out of range. */",
            "typedef struct {",
            *(fields or ["  char unused;"]),
            f"}} {interface.name}_shapes;",
            f"{_shapes_signature(interface)};\n",
        ]
    )


def definitions(interface: Interface) -> str:
    """`case_of`, whose result starts with a variant and a row, and the function for the shapes."""
    if not (sizing := interface.sizing):
        return ""
    columns: dict[tuple[int, ...], int] = {}  # equal axes share one
    stores = ["  (void)shapes;"] * (not sizing.shapes)
    for port, shapes in sizing.shapes.items():
        for axis, column in enumerate(zip(*shapes, strict=True)):
            value = str(column[0])
            if len(set(column)) > 1:
                value = f"found[{columns.setdefault(column, 2 + len(columns))}]"
            stores.append(f"  shapes->{interface.names[port]}[{axis}] = {value};")
    rows = [
        f"{{{', '.join(map(str, (*place, *rest)))}}},"
        for place, *rest in zip(sizing.places, *columns, strict=True)
    ]
    lines = [" ".join(rows[k : k + ROWS_IN_A_LINE]) for k in range(0, len(rows), ROWS_IN_A_LINE)]
    steps = []
    for word, values in zip(interface.size_names, sizing.ranges.values(), strict=True):
        above, step = f"({word} - {values[0]})", values.step
        steps.append(
            f"  if ({word} < {values[0]} || {word} > {values[-1]} || {above} % {step}) return 0;"
        )
        steps.append(f"  number = number * {len(values)} + {above} / {step};")
    return "\n".join(
        [
            "",
            fixed_source("box.h"),
            f"static const int64_t cases[{len(rows)}][{2 + len(columns)}] = {{",
            *(f"  {line}" for line in lines),
            "};\n",
            f"static const int64_t *case_of({', '.join(interface.size_params)}) {{",
            "  int64_t number = 0;",
            *steps,
            "  return cases[number];",
            "}\n",
            f"{_shapes_signature(interface)} {{",
            f"  const int64_t *found = case_of({', '.join(interface.size_names)});",
            "  if (!found) return false;",
            *stores,
            "  return true;",
            "}\n",
        ]
    )


def _shapes_signature(interface: Interface) -> str:
    name = interface.name
    return f"bool {name}_shapes_for({name}_shapes *shapes, {', '.join(interface.size_params)})"
