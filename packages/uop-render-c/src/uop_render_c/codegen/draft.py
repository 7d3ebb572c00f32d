"""A plan on its way to C for a runtime. Its kernels can be compiled while the rest are written.

A draft gives the same program in two forms. `source` is one file, for any runtime and for people.
`parts` are for our own runtime: each holds one function with only the helpers that it needs, under
a name made from its text. So a part is the same in every plan that has the kernel, and is compiled
once for them all. They leave out `uop_run`, since our runtime can walk the table itself.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from uop_ir import Context, Kernel, Plan
from uop_render_c.abi import CUT, SCHEDULED, Part, fixed_source
from uop_render_c.codegen.effort import work_of, work_to_hide_in
from uop_render_c.codegen.function import Call, Function, Functions
from uop_render_c.codegen.library import Library, Needs
from uop_render_c.codegen.source import entry_point, table, task


class PartWriter:
    """Writes each of a plan's functions once, whether before the plan is complete or after."""

    def __init__(self, context: Context) -> None:
        self.functions, self.library = Functions(context), Library(context)
        self.abi = fixed_source("abi.h")
        self._target = context.target
        self._known: dict[Function, tuple[Needs, float]] = {}  # with `work_to_hide_in`
        self._unsettled: dict[Function, Kernel] = {}
        self._work = 0

    def early_parts(self, kernel: Kernel) -> list[Part]:
        """Given the plan's next kernel, the new parts that the rest of the plan cannot change."""
        self._work += work_of(kernel)
        self._unsettled |= {f: kernel for f in self.functions.of(kernel) if f not in self._known}
        enough = {f: self._about(f, owner)[1] for f, owner in self._unsettled.items()}
        settled = [f for f, work in enough.items() if work <= self._work or work == math.inf]
        return [self.part(f, self._unsettled.pop(f), self._work)[1] for f in settled]

    def _about(self, function: Function, kernel: Kernel) -> tuple[Needs, float]:
        if function not in self._known:
            needs = self.library.needs(_piece(function))
            self._known[function] = needs, work_to_hide_in(kernel, needs, self._target)
        return self._known[function]

    def part(self, function: Function, kernel: Kernel, work: int) -> tuple[str, Part]:
        """A function's name among the parts, and its part in a plan with this much work."""
        (needs, enough), piece = self._about(function, kernel), _piece(function)
        head = (self.abi, *needs.with_builtins())
        scheduled = work >= enough
        contents = repr((head, piece.replace(function.name, ""), scheduled))
        name = f"k_{hashlib.sha256(contents.encode()).hexdigest()[:32]}"
        # Two objects of one library may both hold the function, and then either will do.
        text = f"__attribute__((weak)) UOP_TASK({name}_task);\n{piece.replace(function.name, name)}"
        return name, Part(head, text, scheduled, is_reusable=True, calls_libraries=needs.calls_libm)


def _piece(function: Function) -> str:
    return f"{function.text}\n{task(function)}\n"


class Draft:
    """`tell` hears of each kernel as it is written. A `writer` may have written some already."""

    def __init__(
        self,
        plan: Plan,
        context: Context,
        tell: Callable[[str], object] = str,
        writer: PartWriter | None = None,
    ) -> None:
        self._plan, self._tell, self._writer = plan, tell, writer or PartWriter(context)
        self._library, self._abi = self._writer.library, self._writer.abi
        self._pieces: list[str] = []

    @cached_property
    def source(self) -> str:
        """The whole file. Its kernels are written now, unless `parts` has run to its end."""
        if not self._pieces:
            list(self.parts())
        code = CUT.join(self._pieces)
        return f"{self._abi}\n{self._library.needs(code).with_includes()}\n{CUT}{code}"

    def parts(self) -> Iterator[Part]:
        work, calls = sum(map(work_of, self._plan.kernels)), list[Call]()
        pieces: dict[Function, str] = {}
        renamed: dict[Function, Function] = {}
        for call in self._writer.functions.calls(self._plan):
            calls.append(call)
            if (function := call.function) in pieces:
                continue
            self._tell(f"kernel {call.kernel + 1} of {len(self._plan.kernels)}")
            name, part = self._writer.part(function, self._plan.kernels[call.kernel], work)
            pieces[function] = _piece(function) + SCHEDULED * part.is_scheduled
            yield part
            # Functions with one text share their code, but each keeps its own count of iterations.
            renamed[function] = replace(function, name=name)

        self._pieces = [*pieces.values(), table(calls) + entry_point() + SCHEDULED]
        self._tell("waiting for the C compiler")
        calls = [call._replace(function=renamed[call.function]) for call in calls]
        yield Part((self._abi,), table(calls), is_scheduled=True, calls_libraries=False)
