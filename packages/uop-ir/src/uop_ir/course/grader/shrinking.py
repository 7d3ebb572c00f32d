"""Making a failing program small enough to read.

Each attempt is one cut in the text: keep one value, drop a line, put an operand or the value's own
numbers in its place, or make the arrays shorter. A cut stays if the program is smaller, is still
valid, and still fails in the same way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

import uop_ir
from uop_ir.course.grader.cases import floats
from uop_ir.course.grader.compare import Failure
from uop_ir.course.grader.listing import Line, Listing, bracket, is_result, needed_by, pruned, write

# What an attempt costs, of the effort that one failure is worth. A dead process must be replaced.
EFFORT, _COSTS = 500, {"crash": 15, "hang": 250, "memory": 250}

Judge = Callable[[Listing], Failure | None]


def shrink(listing: Listing, failure: Failure, judge: Judge) -> tuple[Listing, Failure]:
    """A smaller program that fails as this one does, and its own failure."""
    effort, tried = EFFORT if failure.kind not in ("limit", "borrowed") else 0, set()
    while effort > 0:
        for cut in _with_idle_buffers(listing, _cuts(listing, failure.element)):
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


def _renamed(listing: Listing, names: Mapping[str, str]) -> Listing:
    words = {f"%{old}": f"%{new}" for old, new in names.items()}
    return tuple(replace(x.using(words), name=names.get(x.name, x.name)) for x in listing)


def _renumbered(listing: Listing) -> Listing:
    """With names in order, for the lines that the fuzzer or a cut has named."""
    taken = {line.name for line in listing}
    fresh = (name for k in itertools.count() if (name := f"v{k}") not in taken)
    made = [x.name for x in listing if x.name.isdigit() or x.name.startswith("was_")]
    return _renamed(listing, dict(zip(made, fresh, strict=False)))


def _with_idle_buffers(listing: Listing, cuts: Iterator[Listing]) -> Iterator[Listing]:
    """Each cut as it is, and then with the buffers that it drops: a bug may need an unused one."""
    buffers = [line for line in listing if line.op == "buffer"]
    for idle in buffers:
        yield tuple(line for line in listing if line is not idle)
    for cut in cuts:
        yield cut
        names = {line.name for line in cut}
        yield (*(line for line in buffers if line.name not in names), *cut)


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
    for line in values:
        yield _beside_the_stores(listing, line)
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
    return needed_by(_beside_the_stores(listing, kept), ["out"])


def _beside_the_stores(listing: Listing, kept: Line) -> Listing:
    """The program whose results are its buffers and `kept`, as `%out`."""
    names = {x.name: f"was_{x.name}" for x in listing if is_result(x.name)} | {kept.name: "out"}
    return pruned(_renamed(listing, names))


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
