"""Making a failing program small enough to read.

Each attempt is one cut in the text: keep one value, drop a line, put an operand or the value's own
numbers in its place, or make the arrays shorter. A cut stays if the program is smaller, is still
valid, and still fails in the same way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import uop_ir
from uop_ir.grader.cases import floats
from uop_ir.grader.compare import Failure
from uop_ir.grader.listing import Line, Listing, bracket, is_result, needed_by, pruned, write

# What an attempt costs, of the effort that one failure is worth. A dead process must be replaced.
EFFORT, _COSTS = 300, {"crash": 10, "hang": 150}

Judge = Callable[[Listing], Failure | None]


def shrink(listing: Listing, failure: Failure, judge: Judge) -> tuple[Listing, Failure]:
    """A smaller program that fails as this one does, and its own failure."""
    effort, tried = EFFORT if failure.kind != "limit" else 0, set()
    while effort > 0:
        for cut in _cuts(listing, failure.element):
            text = write(cut)
            if _cost(cut) >= _cost(listing) or text in tried or not _is_a_case(cut):
                continue
            tried.add(text)
            found = judge(cut)
            effort -= len(listing) // 50 + (_COSTS.get(found.kind, 1) if found else 1)
            if found and found.kind == failure.kind:
                listing, failure = cut, found
                break
            if effort <= 0:
                break
        else:
            break
    return _renumbered(listing), failure


def is_valid(text: str) -> bool:
    try:
        uop_ir.parse(text)
    except uop_ir.InvalidGraphError:
        return False
    return True


def _is_a_case(listing: Listing) -> bool:
    return any(is_result(x.name) or x.op == "after" for x in listing) and is_valid(write(listing))


def _cost(listing: Listing) -> tuple[int, int, int]:
    computed = sum(line.op != "array" for line in listing)
    return len(listing), computed, sum(math.prod(line.shape) for line in listing)


def _renumbered(listing: Listing) -> Listing:
    numbers = itertools.count()
    names = {f"%{x.name}": f"%v{next(numbers)}" for x in listing if x.name.isdigit()}
    if any(f"%{line.name}" in names.values() for line in listing):
        return listing
    return tuple(
        replace(x.using(names), name=names.get(f"%{x.name}", f"%{x.name}")[1:]) for x in listing
    )


def _cuts(listing: Listing, element: int) -> Iterator[Listing]:
    """Bold cuts come first."""
    module = uop_ir.parse(write(listing))
    nodes = module.names
    values = [
        line
        for line in listing
        if not (x := nodes[line.name]).is_memory and x.dtype.kind != "void"
        if x.src and not module.in_a_loop(x)
    ]
    yield _one_element(listing, element)
    for line in listing:
        if is_result(line.name) or line.op == "after":
            yield needed_by(listing, [line.name])
    for line in values:
        yield as_only_result(listing, line)
    yield from _gradient_cuts(listing, values, module)
    for line in reversed(listing):
        node = nodes[line.name]
        for name in line.uses:
            if (nodes[name].dtype, nodes[name].shape) == (node.dtype, node.shape):
                yield pruned(tuple(x.using({f"%{line.name}": f"%{name}"}) for x in listing))
        if line in values and not is_result(line.name) and (known := _numbers(module, line)):
            yield pruned(tuple(known if x is line else x for x in listing))
        if line.op in ("after", "buffer") or is_result(line.name):
            yield _without(listing, line.name)
    for size in sorted({n for line in listing for n in line.shape if n > 1}, reverse=True):
        for shorter in sorted({1, 2, size // 2, size - 1} - {size}):
            yield tuple(_cropped(line, size, shorter) for line in listing)


def as_only_result(listing: Listing, kept: Line) -> Listing:
    """The program that computes `kept`, as `%out`, and nothing else."""
    *before, _ = needed_by(listing, [kept.name])
    names = {f"%{x.name}": f"%was_{x.name}" for x in before if is_result(x.name)}
    lines = [replace(x, name=f"was_{x.name}") if is_result(x.name) else x for x in before]
    return tuple(line.using(names) for line in (*lines, replace(kept, name="out")))


def _gradient_cuts(
    listing: Listing, values: list[Line], module: uop_ir.Module
) -> Iterator[Listing]:
    """Differentiate by a later value, or differentiate a weighted sum of an earlier one."""
    for asked in (line for line in listing if line.op == "gradient"):
        others = tuple(line for line in listing if line is not asked)
        for line in (x for x in values if module[x.name].dtype.is_float and x is not asked):
            yield pruned((*others, asked.using({asked.operands[1]: f"%{line.name}"})))
            shape, stem = module[line.name].shape, f"{line.name}_"
            weights = Line.array(f"w{stem}", floats(*shape))
            terms = [weights, Line(f"p{stem}", "mul", (f"%{line.name}", f"%w{stem}"), {})]
            if shape:
                attributes = {"op": "add", "pop": str(len(shape))}
                terms.append(Line(f"y{stem}", "reduce", (f"%p{stem}",), attributes))
            yield pruned((*others, *terms, asked.using({asked.operands[0]: f"%{terms[-1].name}"})))


def _numbers(module: uop_ir.Module, line: Line) -> Line | None:
    """An input with the value that `line` has."""
    node = module[line.name]
    value = np.zeros(node.size, node.dtype.numpy)
    try:
        uop_ir.interpret(module.graph((), [node]), [*module.arrays(), value])
    except uop_ir.UopError:
        return None
    return Line.array(line.name, value.reshape(node.shape))


def _without(listing: Listing, name: str) -> Listing:
    gone = {name}
    for line in listing:
        if not gone.isdisjoint(line.uses):
            gone.add(line.name)
    return pruned(tuple(line for line in listing if line.name not in gone))


def _one_element(listing: Listing, element: int) -> Listing:
    """An elementwise program, on the element that went wrong and no other."""
    lines = []
    for line in listing:
        if line.op == "array":
            items = line.attributes["data"][1:-1].split()
            line = line.with_attributes(data=bracket(items[element : element + 1]))
        lines.append(line.with_attributes(shape="[1]") if line.shape else line)
    return tuple(lines)


def _cropped(line: Line, size: int, shorter: int) -> Line:
    if size not in line.shape:
        return line
    shape = [shorter if n == size else n for n in line.shape]
    if line.op == "array":
        items = np.array(line.attributes["data"][1:-1].split()).reshape(line.shape)
        line = line.with_attributes(data=bracket(items[tuple(map(slice, shape))].ravel()))
    return line.with_attributes(shape=bracket(shape))
