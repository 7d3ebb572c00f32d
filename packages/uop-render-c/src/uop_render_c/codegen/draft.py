"""A plan on its way to C for a runtime. Its kernels can be compiled while the rest are written.

A draft gives the same program in two forms. `source` is one file, for any runtime and for people.
`parts` are for our own runtime: each holds one function with only the helpers that it needs, under
a name made from its text. So a part is the same in every plan that has the kernel, and is compiled
once for them all. They leave out `uop_run`, since our runtime can walk the table itself.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from uop_ir import Context, Plan
from uop_render_c.abi import CUT, SCHEDULED, Part, fixed_source
from uop_render_c.codegen.effort import Effort
from uop_render_c.codegen.function import Call, Function, each_call
from uop_render_c.codegen.library import Library
from uop_render_c.codegen.source import entry_point, table, task


class Draft:
    """`tell` hears of each kernel as it is written."""

    def __init__(self, plan: Plan, context: Context, tell: Callable[[str], object] = str) -> None:
        self._plan, self._context, self._tell = plan, context, tell
        self._library, self._abi = Library(context), fixed_source("abi.h")
        self._effort = Effort(plan, context.target)
        self._pieces: list[str] = []

    @cached_property
    def source(self) -> str:
        """The whole file. Its kernels are written now, unless `parts` has run to its end."""
        if not self._pieces:
            list(self.parts())
        code = CUT.join(self._pieces)
        return f"{self._abi}\n{self._library.needs(code).with_includes()}\n{CUT}{code}"

    def parts(self) -> Iterator[Part]:
        calls: list[Call] = []
        pieces: dict[Function, str] = {}
        renamed: dict[Function, Function] = {}
        names: set[str] = set()
        for call in each_call(self._plan, self._context):
            calls.append(call)
            if (function := call.function) in pieces:
                continue
            self._tell(f"kernel {call.kernel + 1} of {len(self._plan.kernels)}")
            pieces[function] = f"{function.text}\n{task(function)}\n"
            name, part = self._part(function, call.kernel, pieces[function])
            pieces[function] += SCHEDULED * part.is_scheduled
            if name not in names:
                names.add(name)
                yield part
            # Functions with one text share their code, but each keeps its own count of iterations.
            renamed[function] = replace(function, name=name)

        self._pieces = [*pieces.values(), table(calls) + entry_point() + SCHEDULED]
        self._tell("waiting for the C compiler")
        calls = [call._replace(function=renamed[call.function]) for call in calls]
        yield Part((self._abi,), table(calls), is_scheduled=True, calls_libraries=False)

    def _part(self, function: Function, kernel: int, piece: str) -> tuple[str, Part]:
        needs = self._library.needs(piece)
        head = (self._abi, *needs.with_builtins())
        scheduled = self._effort.is_scheduled(self._plan.kernels[kernel], needs)
        contents = repr((head, piece.replace(function.name, ""), scheduled))
        name = f"k_{hashlib.sha256(contents.encode()).hexdigest()[:32]}"
        # Two objects of one library may both hold the function, and then either will do.
        text = f"__attribute__((weak)) UOP_TASK({name}_task);\n{piece.replace(function.name, name)}"
        return name, Part(head, text, scheduled, is_reusable=True, calls_libraries=needs.calls_libm)
