"""A PARALLEL loop as C: one iteration becomes a function, and the loop becomes a call.

    for k in range(3):                for (i32 i0 = 0; i0 < 3; i0++) {
      for t in parallel(64):            uir_parallel_for(64, k0_thread0_body,
        p0[t] = p0[t] + k                                &(struct k0_thread0_ctx){p0, i0});
                                      }

The struct holds what an iteration takes from outside. Portable C leaves `uir_parallel_for` to
whoever builds it. For the runtime, the call goes to the host's pool of threads instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from uop_ir import Op, UOp, toposort
from uop_render_c.abi import offsets_of
from uop_render_c.codegen.body import Body
from uop_render_c.codegen.code import Value
from uop_render_c.codegen.elementwise import element_of

# A thread's stack may be as small as 128 KiB (musl), so larger scratch is taken from the heap.
MOST_STACK_BYTES = 64 << 10

_DECLARATION = "void uir_parallel_for(int32_t n, void (*body)(int32_t, void *), void *ctx);"


class Iteration(NamedTuple):
    """A C function that takes `buffers`, `scratch`, the outer loops' counters, and its own."""

    text: str
    buffers: Sequence[UOp]
    scratch: Sequence[UOp]
    has_checks: bool


class Outliner:
    """Takes the PARALLEL loops out of the C function `name`. Their C is collected in `texts`.

    `write(name, statements, counters)` makes an iteration's function. `scratch_bytes` is how much
    of each thread's scratch the iterations use, from its start.
    """

    def __init__(
        self,
        name: str,
        body: Body,
        write: Callable[[str, Sequence[UOp], Sequence[UOp]], Iteration],
        portable: bool,
    ) -> None:
        self.name, self.body, self.write, self.portable = name, body, write, portable
        self.texts: list[str] = []
        self.scratch_bytes = 0
        self._written: dict[UOp, tuple[str, Iteration]] = {}

    def call(self, loop: UOp, count: Value) -> None:
        """Add the statement that runs `loop`."""
        nodes = toposort(loop.src[:-1])
        own = {loop.src[-1], *(u.src[-1] for u in nodes if u.op is Op.END)}
        around = [u for u in nodes if u.op is Op.RANGE and u not in own]
        if loop not in self._written:  # inside an unrolled loop it is met several times
            self._outline(loop, around)
        name, iteration = self._written[loop]
        fields = [f"p{buffer.arg}" for buffer in iteration.buffers] + ["{}"] * len(around)
        ctx = f"&(struct {name}_ctx){{{{{', '.join(fields) or 0}}}}}"
        if self.portable:
            text = f"uir_parallel_for({{}}, {name}_body, {ctx});"
        else:
            text = f"uop_spread(host, {{}}, {name}_task, {ctx}, spare);"
            if iteration.has_checks:
                self.body.has_checks = True
                text = f"fault = uop_either(fault, {text[:-1]});"
        self.body.code.statement(text, count, *(self.body.bound[r] for r in around))

    def _outline(self, loop: UOp, around: Sequence[UOp]) -> None:
        name = f"{self.name}_thread{len(self._written)}"
        iteration = self.write(name, loop.src[:-1], [*around, loop.src[-1]])
        self._written[loop] = name, iteration
        written = self.body.facts.writes[loop]
        fields = {
            f"p{b.arg}": f"{'' if b in written else 'const '}{element_of(b.dtype)} *"
            for b in iteration.buffers
        }
        fields |= {f"c{k}": f"{r.dtype} " for k, r in enumerate(around)}
        members = " ".join(f"{kind}{field};" for field, kind in fields.items())
        args = [f"ctx->{field}" for field in fields]
        args[len(iteration.buffers) : 0] = [f"a{k}" for k in range(len(iteration.scratch))]
        call = f"{name}({', '.join([*args, 'i'])})"
        wrap = self._body if self.portable else self._task
        struct = f"struct {name}_ctx {{ {members or 'char unused;'} }};"
        self.texts.append("\n".join([iteration.text, struct, *wrap(name, iteration, call), ""]))

    def _body(self, name: str, iteration: Iteration, call: str) -> list[str]:
        """What `uir_parallel_for` calls. Private scratch is local to it."""
        before, after, room = [], [], MOST_STACK_BYTES
        for k, alloc in enumerate(iteration.scratch):
            element, size = element_of(alloc.dtype), alloc.size * alloc.dtype.itemsize
            if size <= room:
                before.append(f"  {element} a{k}[{max(alloc.size, 1)}];")
                room -= size
            else:
                before += [f"  {element} *a{k} = malloc({size});", f"  if (!a{k}) abort();"]
                after.append(f"  free(a{k});")
        return [
            *["#include <stdlib.h>"] * bool(after),
            _DECLARATION,
            f"static void {name}_body(int32_t i, void *given) {{",
            *_unpacking(name),
            *before,
            f"  {call};",
            *after,
            "}",
        ]

    def _task(self, name: str, iteration: Iteration, call: str) -> list[str]:
        """What the pool calls. Private scratch lies in that of the thread."""
        *offsets, size = offsets_of([a.size * a.dtype.itemsize for a in iteration.scratch])
        self.scratch_bytes = max(self.scratch_bytes, size)
        step = f"fault = uop_either(fault, {call})" if iteration.has_checks else call
        return [
            f"UOP_TASK({name}_task) {{",
            "  const void *given = args;",
            *_unpacking(name),
            *(f"  void *a{k} = scratch + {offset};" for k, offset in enumerate(offsets)),
            "  int fault = -1;",
            f"  for (int64_t i = begin; i < end; i++) {step};",
            "  return fault;",
            "}",
        ]


def _unpacking(name: str) -> list[str]:
    return [f"  const struct {name}_ctx *ctx = given;", "  (void)ctx;"]
