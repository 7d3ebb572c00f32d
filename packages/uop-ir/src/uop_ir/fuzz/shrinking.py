"""Making a failing program small enough to read.

Each attempt is one cut: keep one root, store an inner value and nothing else, or replace a value
by one of its operands or by an input that holds the same numbers. A cut stays if the program still
fails and has become smaller.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from uop_ir.errors import FaultError
from uop_ir.fuzz.sample import Sample
from uop_ir.graph import Graph
from uop_ir.interpreter import interpret
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.ranges import open_ranges
from uop_ir.walk import operands, substitute, toposort


def shrink(sample: Sample, fails: Callable[[Sample], object], attempts: int = 200) -> Sample:
    """A smaller sample on which `fails` is still true, after at most `attempts` calls of it."""
    while True:
        cost = _cost(sample)
        for smaller in (cut for cut in _cuts(sample) if _cost(cut) < cost):
            if (attempts := attempts - 1) < 0:
                return sample
            if fails(smaller):
                sample = smaller
                break
        else:
            return sample


def _cost(sample: Sample) -> int:
    return len(toposort(sample.graph.roots, lambda u: u.src))


def _cuts(sample: Sample) -> Iterator[Sample]:
    """Bold cuts come first."""
    roots, data = sample.graph.roots, dict(zip(sample.graph.buffers, sample.data, strict=True))
    for root in roots:
        yield Sample.of([root], data)
    slot = max((buffer.arg for buffer in data), default=-1) + 1
    values = _free_values(sample.graph)
    outputs = {x: _output(x, slot) for x in values}
    for x in values[len(values) // 2 :] + values[: len(values) // 2]:
        if x.op is not Op.LOAD and len(toposort([x])) > 5:
            yield Sample.of(
                [outputs[x]], data | {outputs[x].src[0]: np.zeros(x.size, x.dtype.numpy)}
            )
    for x in reversed(values):
        if not x.shape and x.dtype.is_int:
            continue  # it may be an offset, which must stay provably in range
        for y in operands(x):
            if (y.dtype, y.shape) == (x.dtype, x.shape) and not y.is_memory:
                yield Sample.of(substitute(roots, {x: y}), data)
        buffer = outputs[x].src[0]
        known = {b: array.copy() for b, array in data.items()}
        known[buffer] = np.zeros(x.size, x.dtype.numpy)
        try:
            interpret(Graph(tuple(known), (outputs[x],)), list(known.values()))
        except FaultError:
            continue
        replaced = substitute(roots, {x: buffer.load().reshape(x.shape)})
        yield Sample.of(replaced, data | {buffer: known[buffer]})
    for version in (node for node in toposort(roots) if node.op is Op.AFTER):
        if version.src[1].op is Op.STORE and version not in _looped(sample.graph):
            yield Sample.of(substitute(roots, {version: version.src[0]}), data)


def _output(x: UOp, slot: int) -> UOp:
    buffer = UOp.buffer(slot, x.dtype, x.size)
    return buffer.after(buffer.store(x.reshape(buffer.shape)))


def _looped(graph: Graph) -> set[UOp]:
    """The nodes with an open range."""
    return {node for node, _ in open_ranges(toposort(graph.roots))}


def _free_values(graph: Graph) -> list[UOp]:
    """The computed values that are outside every loop."""
    looped = _looped(graph)
    nodes = [x for x in toposort(graph.roots) if x.src and x.size and x not in looped]
    return [x for x in nodes if x.dtype.kind != "void" and not x.is_memory]
