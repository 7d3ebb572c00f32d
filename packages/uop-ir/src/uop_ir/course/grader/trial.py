"""`Trial`: one program, its inputs, and what it must leave."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

import uop_ir
from uop_ir import Context, FaultError, Graph, UOp, interpret, options
from uop_ir.course.grader.compare import Failure, compare
from uop_ir.course.grader.listing import is_result
from uop_ir.driver.pipeline import arrays_as_buffers, prepare
from uop_ir.swap.config import KINDS

Arrays = list[NDArray[Any]]

# The interpreter holds each value whole, even a product's terms. This many take about a second.
_MOST_INTERPRETED = 2**24


@contextmanager
def our_stages() -> Iterator[None]:
    """Shut out whatever the environment chooses."""
    ours: dict[str, Any] = dict.fromkeys(KINDS, "default")
    with options(**ours, numerics="exact", opt=1, threads=2, debug=0):
        yield


@functools.cache
def can_compile() -> bool:
    """Whether our compiling stages and a C compiler are there. Some labs can do without."""
    x = UOp.param(0, uop_ir.dtypes.f32)
    try:
        with our_stages():
            uop_ir.compile(Graph.of([x], [x + x]))
    except uop_ir.UopError:
        return False
    return True


class Trial:
    """A program and its inputs. `expected` is what the interpreter leaves, or None for a fault.

    For a large program that is beyond the interpreter, it is what our own compiled code leaves.
    """

    def __init__(self, text: str, asks: Sequence[str] = ()) -> None:
        self.text, self.asks = text, dict(ask.partition("=")[::2] for ask in asks)
        self.module = module = uop_ir.parse(text)
        self.results = {
            name: x
            for name, x in module.names.items()
            if is_result(name) and not x.is_memory and x.dtype.kind != "void"
        }
        self.graph, self._data = self._graph(module, list(self.results.values()))
        self.expected: Arrays | None = self.inputs()
        try:
            if "large" not in self.asks or all(u.size <= _MOST_INTERPRETED for u in module.nodes):
                interpret(self.graph, self.expected)
            elif can_compile():
                uop_ir.compile(self.graph).run(self.expected)
            else:
                self.expected = []  # nothing to compare with
        except FaultError:
            self.expected = None

    def _graph(self, module: uop_ir.Module, results: Sequence[UOp]) -> tuple[Graph, Arrays]:
        graph, arrays = arrays_as_buffers(module.graph(results=results))
        # A result that is never written must not pass for zeros.
        unwritten = [np.full(x.size, 77).astype(x.dtype.numpy) for x in results]
        given, dice = module.arrays(), np.random.default_rng(0)
        for buffer, array in zip(module.buffers, given, strict=True):
            if "large" in self.asks and buffer.dtype.is_float and buffer not in module.data:
                array[:] = dice.standard_normal(array.size, np.float32)
        return graph, [*given, *unwritten, *arrays]

    def inputs(self) -> Arrays:
        return [array.copy() for array in self._data]

    def compare(self, arrays: Arrays, when: str = "") -> None:
        """The results first, and then the buffers, which an input's may follow."""
        names = {x: f"%{name}" for name, x in self.module.names.items()}
        labels = [(f"the buffer {names[b]}", b.shape) for b in self.module.buffers]
        labels += [(f"%{name}", x.shape) for name, x in self.results.items()]
        for k, (want, got) in enumerate(zip(self.expected or (), arrays, strict=False)):
            name, shape = labels[k] if k < len(labels) else ("an input", want.shape)
            compare(name, want.reshape(shape), got, when)

    def compare_values(self, module: uop_ir.Module, results: Sequence[UOp]) -> None:
        graph, arrays = self._graph(module, results)
        arrays = [array.copy() for array in arrays]
        self.interpret(graph, arrays)
        self.compare(arrays[: len(module.buffers) + len(results)])

    def interpret(self, graph: Graph, arrays: Arrays) -> None:
        try:
            interpret(graph, arrays)
        except FaultError as fault:
            if self.expected is not None:
                message = "the nodes that it built fault (`where` evaluates both of its arms)"
                raise Failure("wrong", message, "no fault", str(fault)) from None

    def compare_code(self, code: object, context: Context) -> None:
        """`code` must be that of the lowest check that fails, or -1."""
        want, meaning = -1, "no check fails"
        if self.expected is None:
            with our_stages():
                try:
                    interpret(prepare(self.graph, context, frozenset()), self.inputs())
                except FaultError as fault:
                    want, meaning = fault.code or 0, str(fault)
        if not isinstance(code, int | np.integer) or code != want:
            raise Failure("wrong", "the fault code is wrong", f"{want} ({meaning})", repr(code))

    def limit(self, ask: str, found: int, what: str, detail: str) -> None:
        if ask in self.asks and found > int(self.asks[ask]):
            message = f"the values are right, but {what}"
            raise Failure("limit", message, f"at most {self.asks[ask]}", str(found), detail)
