"""The exported `.c` file: the plan's kernels, and one function that calls them in order.

Everything else in it is `static`, so any number of models link together. The caller's arena holds
the temporaries, then each thread's scratch. New weights are temporaries too, and are copied into
place last, so that a call which fails a check changes nothing. A function that takes sizes has a
plan for each variant, and runs one of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from uop_ir import Context, Hazard, Plan, Port, Variant
from uop_render_c.abi import ALIGNMENT, ArenaLayout, fixed_source, size_in_bytes
from uop_render_c.codegen.elementwise import element_of
from uop_render_c.codegen.function import Call, Function, calls_of
from uop_render_c.codegen.library import prelude
from uop_render_c.codegen.source import STANDARD_TYPES, task_body
from uop_render_c.export.interface import Interface, bytes_of
from uop_render_c.export.sizes import definitions


class Part(NamedTuple):
    """A variant, its plan, and what the plan's fault codes mean."""

    variant: Variant
    plan: Plan
    hazards: Sequence[Hazard]


class Source:
    """Without `vectors`, the plans' vector loops are written as plain ones, in standard C."""

    def __init__(
        self, interface: Interface, parts: list[Part], context: Context, threads: int, vectors: bool
    ) -> None:
        if not vectors:
            context = replace(context, target=replace(context.target, vector_bytes=0))
        self.interface, self.context = interface, context
        # As one plan, the variants share the functions of their equal kernels.
        kernels = tuple(kernel for part in parts for kernel in part.plan.kernels)
        owners = [k for k, part in enumerate(parts) for _ in part.plan.kernels]
        calls = calls_of(replace(parts[0].plan, kernels=kernels), context)
        self.functions = list(dict.fromkeys(call.function for call in calls))
        self.spread = [f for f in self.functions if f.count is not None]
        self.bodies = [
            _Body(interface, part, [call for call in calls if owners[call.kernel] == k], threads)
            for k, part in enumerate(parts)
        ]
        self.hazards = [hazard for part in parts for hazard in part.hazards]
        # The caller's arena need not be aligned.
        self.arena_bytes = ALIGNMENT + max(body.layout.size for body in self.bodies)

    def text(self) -> str:
        kernels = "\n\n".join(_not_inlined(f) for f in self.functions)
        parts = [prelude(kernels, self.context), kernels]
        if self.spread:
            parts += [fixed_source("abi.h"), fixed_source("pool.c"), *map(_task, self.spread)]
        messages = {code: hazard.message for code, hazard in enumerate(self.hazards, 1)}
        messages |= {-2: "a size is out of its range"} if self.interface.sizing else {}
        return self.interface.fill(
            "export.c.in",
            exact=int(self.context.numerics == "exact"),
            kernels="\n\n".join(part.strip() for part in parts),
            sizing=definitions(self.interface),
            signature=self.interface.signature(),
            body="\n".join(f"  {line}" for line in self._lines()),
            messages="".join(f"  case {k}: return {_quoted(x)};\n" for k, x in messages.items()),
        )

    def _lines(self) -> Iterator[str]:
        yield f"char *memory = (char *)arena + (-(uintptr_t)arena & {ALIGNMENT - 1});"
        if not self.interface.sizing:
            yield from self.bodies[0].lines(first_code=1)
            return
        name, sizes = self.interface.name, ", ".join(self.interface.size_names)
        yield f"{name}_shapes shapes;"
        yield f"if (!{name}_shapes_for(&shapes, {sizes})) return -2;"
        yield f"const int64_t *place = case_of({sizes});"
        first_code = 1
        for number, body in enumerate(self.bodies):
            yield f"if (place[0] == {number}) {{"
            yield from (f"  {line}" for line in body.lines(first_code))
            yield "}"
            first_code += len(body.part.hazards)


class _Body:
    """The statements that run one plan. An argument whose shape changes is padded in the arena."""

    def __init__(self, interface: Interface, part: Part, calls: list[Call], threads: int) -> None:
        self.interface, self.part, self.calls = interface, part, calls
        self.is_spread = any(call.function.count is not None for call in calls)
        self.threads = threads if self.is_spread else 1
        self.used = {k for call in calls for k in call.args}
        given = {k: name for k, p in enumerate(part.variant.ports) if (name := self._in_place(p))}
        self.names = [given.get(k, f"m{k}") for k in range(len(part.plan.buffers))]
        own = sorted(self.used - set(given))
        scratch = max((call.function.scratch_offsets[-1] for call in calls), default=0)
        self.layout = ArenaLayout.of([part.plan.buffers[k] for k in own], scratch, self.threads)
        self.offsets = dict(zip(own, self.layout.offsets, strict=True))

    def _in_place(self, port: Port) -> str | None:
        """The pointer by which kernels reach a port, unless they use the arena for it."""
        if port.role == "row":
            return "&place[1]"
        if port.role == "weight":
            return f"{'' if port.shape else '&'}weights->{self.interface.names[port]}"
        return None if self.interface.changes_shape(port) else self.interface.names.get(port)

    def lines(self, first_code: int) -> Iterator[str]:
        ports, buffers = self.part.variant.ports, self.part.plan.buffers
        yield f"char *scratch = memory + {self.layout.scratch_offset};"
        yield "(void)scratch;"
        for k, port in enumerate(ports):
            if port.role in ("input", "output") and k not in self.used:
                yield f"(void){self.interface.names[port]};"
        for k, offset in self.offsets.items():
            is_input = k < len(ports) and ports[k].role == "input"
            kind = STANDARD_TYPES[element_of(buffers[k].dtype)]
            yield f"{kind} *m{k} = (void *)(memory + {offset});"
            if buffers[k].zeroed or is_input:
                yield f"memset(m{k}, 0, {size_in_bytes(buffers[k])});"
            if is_input:
                yield self._copy(k, ports[k], back=False)
        if self.is_spread:
            fields = f"{{spread, scratch}}, {self.threads}, {self.layout.scratch_stride}"
            yield f"const struct pool_host host = {{{fields}}};"
        yield "int fault = -1;"
        yield from map(self._statement, self.calls)
        yield f"if (fault >= 0) return fault + {first_code};"
        for k, port in enumerate(ports):
            if k in self.offsets and (port.replaces or port.role == "output"):
                yield self._copy(k, port.replaces or port, back=True)

    def _copy(self, k: int, port: Port, back: bool) -> str:
        """Between buffer `k` in the arena and the caller's memory."""
        if target := self._in_place(port):
            return f"memcpy({target}, m{k}, {bytes_of(port)});"
        name = self.interface.names[port]
        capacity = ", ".join(map(str, self.part.variant.shapes[k]))
        return (
            f"copy_box((char *)m{k}, (char *){name}, {str(back).lower()}, {port.dtype.itemsize}, "
            f"{len(port.shape)}, shapes.{name}, (const int64_t[]){{{capacity}}});"
        )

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
