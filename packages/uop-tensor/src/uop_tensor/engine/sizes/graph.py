"""A whole record as a padded graph: each step of each recipe, by the rule for its op."""

from __future__ import annotations

from collections.abc import Sequence

from uop_ir import Op, UOp
from uop_tensor.engine.sizes.form import Form, split
from uop_tensor.engine.sizes.padded import Padded, Room
from uop_tensor.engine.sizes.pattern import Size
from uop_tensor.engine.sizes.rules import Use, check_convolutions, padded
from uop_tensor.engine.value import Recipe, Value, Walk


def padded_graph(
    walk: Walk, operands: Sequence[Value], numbers: Sequence[Size], room: Room
) -> tuple[list[Padded], list[Padded]]:
    """A param for each operand, and the roots. `numbers` are in the order of `split_record`."""
    found: dict[Value, list[Padded]] = {}
    place = 0
    for k, x in enumerate(operands):
        sizes = tuple(numbers[place : (place := place + len(x.type[1]))])
        found[x] = [Padded(UOp.param(k, x.type[0], room.shape(sizes)), sizes)]
    for x in walk.numbers:
        if x not in found:
            found[x] = [Padded(room.constant(numbers[place], x.type[0]), (), numbers[place])]
            place += 1
    own: dict[Value, Sequence[Size]] = {}
    for x in walk.edges:
        if isinstance(x.op, Recipe):
            own[x] = numbers[place : (place := place + len(split(x.op).numbers))]

    known: dict[Use, Padded] = {}  # a gradient repeats much of the forward pass
    for x in walk.in_order():
        if x not in found:
            src = [found[operand] for operand in walk.edges[x]]
            if isinstance(x.op, Recipe):
                found[x] = _applied(split(x.op).form, own[x], [y[0] for y in src], room, known)
            else:
                found[x] = [src[0][x.op or 0]]
    check_convolutions(known)
    return [found[x][0] for x in operands], [found[x][0] for x in walk.roots]


def _applied(
    form: Form, numbers: Sequence[Size], src: list[Padded], room: Room, known: dict[Use, Padded]
) -> list[Padded]:
    values, place = list(src), sum(len(x.sizes) for x in src)
    for step in form.steps[form.params :]:
        if step.op is Op.CONST:
            values.append(Padded(room.constant(numbers[place], step.dtype), (), numbers[place]))
            place += 1
            continue
        rank = len(step.sizes)
        own = tuple(numbers[place : (place := place + rank * (3 if step.op is Op.PAD else 1))])
        use = Use(
            step._replace(src=()), tuple([values[k] for k in step.src]), own[:rank], own[rank:]
        )
        if use not in known:
            known[use] = padded(room, use)
        values.append(known[use])
    return [values[k] for k in form.outputs]
