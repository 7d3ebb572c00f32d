"""What surrounds the kernels in a file of C.

The file is the helpers in use, a function for each distinct kernel, and an entry point. For the
runtime that is `uop_run` of `c/abi.h`, which walks a table; `draft.py` puts that file together. In
portable C it is `kernel`, which is a list of calls.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from uop_ir import Context, Plan
from uop_render_c.abi import fixed_source
from uop_render_c.codegen.elementwise import element_of
from uop_render_c.codegen.function import Call, Function, calls_of
from uop_render_c.codegen.library import prelude

STANDARD_TYPES = {
    **{"bool": "bool", "f32": "float", "f64": "double"},
    **{f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}_t" for bits in (8, 16)},
}


def portable_source(plan: Plan, context: Context) -> str:
    calls = calls_of(plan, context)
    functions = list(dict.fromkeys(call.function for call in calls))
    code = "\n\n".join([*(f.text for f in functions), _kernel(plan, calls, functions)])
    return f"{prelude(code, context)}\n\n{code}\n"


def _wrapped(items: Iterable[object]) -> str:
    text = ", ".join(map(str, items))
    return textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="  ")


# ---- For a runtime


def task_body(function: Function) -> str:
    """A call of the function, behind the one signature that the table and the pool know."""
    args = [f"args[{k}]" for k in range(len(function.buffers))]
    args += [f"(void *)(scratch + {offset})" for offset in function.scratch_offsets[:-1]]
    args += [f"args[{len(function.buffers)}]"] * function.spreads  # run.h puts the host there
    call = f"{function.name}({', '.join(args + ['begin', 'end'] * (function.count is not None))})"
    return f"return {call};" if function.has_checks else f"{call}; return -1;"


def task(function: Function) -> str:
    return f"UOP_TASK({function.name}_task) {{ {task_body(function)} }}"


def table(calls: Sequence[Call]) -> str:
    """The steps that `c/run.h` walks through. They are data alone."""
    functions = dict.fromkeys(call.function for call in calls)
    scratch = max((f.scratch_offsets[-1] for f in functions), default=0)
    most_args = max((len(call.args) for call in calls), default=0)
    steps: list[str] = []
    args: list[int] = []
    for function, kernel, buffers in calls:
        count = 1 if function.count is None else function.count
        steps.append(f"  {{{kernel}, {len(args)}, {function.name}_task, {count}}},")
        args += buffers
    return "\n".join(
        [
            *dict.fromkeys(f"UOP_TASK({f.name}_task);" for f in functions),
            f"const int64_t uop_scratch_bytes = {scratch};",
            f"static const int ARGS[] = {{\n{_wrapped([*args, -1])}\n}};",
            "static const struct uop_step STEPS[] = {",
            *steps,
            f"  {{-1, {len(args)}, 0, 0}}\n}};",
            f"const struct uop_table uop_table = {{STEPS, ARGS, {most_args}, {scratch}}};\n",
        ]
    )


def entry_point() -> str:
    """`uop_run`, which follows the table."""
    return f"""
{fixed_source("run.h")}
int uop_run(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host) {{
  return uop_walk(&uop_table, buffers, start, stop, host);
}}
"""


# ---- Portable


def _kernel(plan: Plan, calls: Sequence[Call], functions: Sequence[Function]) -> str:
    """`kernel`, and the static memory that it works in."""
    names = [f"{'m' if b.slot is None else 'b'}{k}" for k, b in enumerate(plan.buffers)]
    used = {k for call in calls for k in call.args}
    params, statics, lines = [], [], []
    for k, (name, storage) in enumerate(zip(names, plan.buffers, strict=True)):
        element = element_of(storage.dtype)
        if storage.slot is not None:
            params.append(f"{STANDARD_TYPES[element]} *{name}")
            lines += [f"(void){name};"] * (k not in used)
        elif k in used:
            statics.append(f"static {element} {name}[{max(storage.size, 1)}];")
            lines += [f"memset({name}, 0, sizeof {name});"] * storage.zeroed
    scratch: dict[Function, list[str]] = {}
    for number, function in enumerate(functions):
        scratch[function] = [f"s{number}_{k}" for k in range(len(function.scratch))]
        for name, alloc in zip(scratch[function], function.scratch, strict=True):
            statics.append(f"static {element_of(alloc.dtype)} {name}[{alloc.size}];")
    for function, _, args in calls:
        lines.append(f"{function.name}({', '.join([names[k] for k in args] + scratch[function])});")
    head = f"void kernel({', '.join(params) or 'void'}) {{"
    return "\n".join([*statics, head, *(f"  {line}" for line in lines), "}"])
