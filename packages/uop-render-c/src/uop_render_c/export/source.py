"""The exported `.c` file: the plan's kernels, and one function that calls them in order.

Everything else in it is `static`, so any number of models link together. The caller's arena holds
the temporaries, then each thread's scratch. New weights are temporaries too, and are copied into
place last, so that a call which fails a check changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from uop_ir import Context, Hazard, Plan
from uop_render_c.abi import ALIGNMENT, ArenaLayout, fixed_source, size_in_bytes
from uop_render_c.codegen.elementwise import element_of
from uop_render_c.codegen.function import Call, Function, calls_of
from uop_render_c.codegen.library import prelude
from uop_render_c.codegen.source import STANDARD_TYPES, task_body
from uop_render_c.export.interface import Interface, bytes_of


class Source:
    """Without `vectors`, the plan's vector loops are written as plain ones, in standard C."""

    def __init__(
        self, interface: Interface, plan: Plan, context: Context, threads: int, vectors: bool
    ) -> None:
        if not vectors:
            context = replace(context, target=replace(context.target, vector_bytes=0))
        self.interface, self.plan, self.context = interface, plan, context
        self.calls = calls_of(plan, context)
        self.functions = list(dict.fromkeys(call.function for call in self.calls))
        self.spread = [f for f in self.functions if f.count is not None]
        self.threads = threads if self.spread else 1

        ports, names = interface.ports, interface.names
        self.used = {k for call in self.calls for k in call.args}
        self.copies = [(p.replaces, k) for k, p in enumerate(ports) if p.replaces and bytes_of(p)]
        self.names = [f"m{k}" for k in range(len(plan.buffers))]
        for k, port in enumerate(ports):
            if port.role == "weight":
                self.names[k] = f"{'' if port.shape else '&'}weights->{names[port]}"
            elif port in names:
                self.names[k] = names[port]
        own = [k for k in sorted(self.used) if k >= len(ports) or ports[k] not in names]
        scratch = max((f.scratch_offsets[-1] for f in self.functions), default=0)
        self.layout = ArenaLayout.of([plan.buffers[k] for k in own], scratch, self.threads)
        self.offsets = dict(zip(own, self.layout.offsets, strict=True))
        self.arena_bytes = ALIGNMENT + self.layout.size  # the caller's need not be aligned

    def text(self, hazards: Sequence[Hazard]) -> str:
        kernels = "\n\n".join(_not_inlined(f) for f in self.functions)
        parts = [prelude(kernels, self.context), kernels]
        if self.spread:
            parts += [fixed_source("abi.h"), fixed_source("pool.c"), *map(_task, self.spread)]
        return self.interface.fill(
            "export.c.in",
            exact=int(self.context.numerics == "exact"),
            kernels="\n\n".join(part.strip() for part in parts),
            signature=self.interface.signature(),
            body="\n".join(f"  {line}" for line in self._body()),
            messages="".join(
                f"  case {code}: return {_quoted(hazard.message)};\n"
                for code, hazard in enumerate(hazards, 1)
            ),
        )

    def _body(self) -> Iterator[str]:
        interface = self.interface
        yield f"char *memory = (char *)arena + (-(uintptr_t)arena & {ALIGNMENT - 1});"
        yield f"char *scratch = memory + {self.layout.scratch_offset};"
        yield "(void)scratch;"
        for k, port in enumerate(interface.ports):
            if port.role in ("input", "output") and k not in self.used:
                yield f"(void){self.names[k]};"
        for k, offset in self.offsets.items():
            storage = self.plan.buffers[k]
            kind = STANDARD_TYPES[element_of(storage.dtype)]
            yield f"{kind} *m{k} = (void *)(memory + {offset});"
            if storage.zeroed:
                yield f"memset(m{k}, 0, {size_in_bytes(storage)});"
        if self.spread:
            fields = f"{{spread, scratch}}, {self.threads}, {self.layout.scratch_stride}"
            yield f"const struct pool_host host = {{{fields}}};"
        yield "int fault = -1;"
        yield from map(self._statement, self.calls)
        yield "if (fault >= 0) return fault + 1;"
        for port, k in self.copies:
            target = self.names[interface.ports.index(port)]
            yield f"memcpy({target}, m{k}, {bytes_of(port)});"

    def _statement(self, call: Call) -> str:
        function, args = call.function, [self.names[k] for k in call.args]
        if function.count is None:
            args += [f"(void *)(scratch + {offset})" for offset in function.scratch_offsets[:-1]]
            text = f"{function.name}({', '.join(args)})"
        else:
            array = f"(void *[]){{{', '.join(f'(void *){arg}' for arg in args) or '0'}}}"
            text = f"spread(&host.host, {function.name}_task, {array}, {function.count})"
        return f"fault = first_fault(fault, {text});" if function.has_checks else f"{text};"


def _not_inlined(function: Function) -> str:
    """One function that held every kernel would compile slowly, and spill its registers."""
    comment, _, rest = function.text.partition(f"static {'int' if function.has_checks else 'void'}")
    return f"{comment}UOP_KERNEL {'int' if function.has_checks else 'void'}{rest}"


def _task(function: Function) -> str:
    params = "void *const *args, char *scratch, int64_t begin, int64_t end"
    body = f"  (void)args, (void)scratch;\n  {task_body(function)}"
    return f"static int {function.name}_task({params}) {{\n{body}\n}}"


def _quoted(message: str) -> str:
    """A C string. A question mark could start a trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(c) if c in plain else f"\\{c:03o}" for c in message.encode()) + '"'
