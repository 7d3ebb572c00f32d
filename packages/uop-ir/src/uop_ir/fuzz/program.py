"""Whole random programs, and the steps that need more than one node: memory, loops, calls.

A step reads only the latest version of any storage, so the order in which nodes are made is an
order in which they can run, and every program is valid.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from uop_ir.autodiff import autodiff, check_gradient
from uop_ir.dtype import DType, dtypes
from uop_ir.errors import InvalidGraphError
from uop_ir.fuzz import values
from uop_ir.fuzz.builder import Feature, RandomValues
from uop_ir.fuzz.sample import Sample
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort

Growth = Callable[[RandomValues], UOp]

_IN_A_LOOP = Feature.MATH | Feature.SPECIALS | Feature.EXTENSIONS | Feature.FAULTS | Feature.NARROW
_IN_A_CALL = _IN_A_LOOP | Feature.SHAPES | Feature.REDUCTIONS | Feature.CALLS
_LONGEST_LOOP = 12  # the interpreter runs loops one scalar at a time


def generate(seed: int, features: Feature = Feature.LANGUAGE, steps: int = 12) -> Sample:
    """A random valid program. It cannot fault unless `features` has FAULTS.

    Each value that no other uses is stored to a buffer of its own, and so are a few that are used.
    """
    b = RandomValues(seed, features)
    _grow(b, steps)
    used = {x for node in toposort([*b.values, *b.versions]) for x in node.src}
    for x in dict.fromkeys(b.values):
        if x not in used or b.chance(0.1):
            x = x if x.size else x.reshape((0,)).pad([(1, 0)])
            output = b.buffer(x.dtype, x.size)
            store = output.store(x.reshape((x.size,))) if x.shape else output.at(0).store(x)
            b.versions.append(output.after(store))
    return Sample.of(b.versions, b.data)


def _grow(b: RandomValues, steps: int) -> None:
    offered = [step for needs, group in _STEPS if needs in b.features for step in group]
    for _ in range(steps):
        value = b.choose(offered)(b)
        if value.size <= b.most and len(value.shape) <= 6:
            b.values.append(value)


def _body(b: RandomValues, inputs: Sequence[UOp], dtype: DType) -> UOp:
    """A scalar for a loop to store. It depends on every input, so it is inside their loops."""
    inner = b.inside([b.operand(b.choose(b.arithmetic), ()), *inputs], _IN_A_LOOP)
    _grow(inner, b.between(0, 3))
    wide = dtype if dtype in b.arithmetic else dtypes.f32
    total = inner.converted(inner.values[-1], wide)
    for x in inputs:
        total += inner.converted(x, wide)
    return total.cast(dtype)


def _storage(b: RandomValues) -> int:
    """The place in `b.versions` of some storage to write."""
    if not b.versions or b.chance(0.3):
        dtype, size = b.choose(b.dtypes), max(b.size(), 1)
        is_scratch = Feature.MEMORY in b.features and b.chance(0.6)
        scratch = UOp.alloc(next(b.numbers), dtype, size)
        b.versions.append(scratch if is_scratch else b.buffer(dtype, size))
        return len(b.versions) - 1
    return b.between(0, len(b.versions) - 1)


def _view(b: RandomValues, memory: UOp, shape: tuple[int, ...] | None = None) -> UOp:
    """All of `memory`, a part, a part of a part, or one element."""
    if shape is None:
        is_scalar = Feature.SHAPES not in b.features or b.chance(0.2)
        shape = () if is_scalar else (b.choose((memory.size, b.between(1, memory.size))),)
    for size in [(b.between(max(shape, default=1), memory.size),)] * b.chance(0.2) + [shape]:
        if size != memory.shape:
            memory = memory.shrink([b.below(memory.size - max(size, default=1) + 1)], size)
    return memory


def _store(b: RandomValues) -> UOp:
    """Often the value comes from the same storage, at the same place or one that overlaps."""
    k = _storage(b)
    memory = b.versions[k]
    view = _view(b, memory)
    value = b.operand(view.dtype, view.shape)
    if b.chance(0.6):
        b.values.append(old := (view if b.chance(0.5) else _view(b, memory, view.shape)).load())
        value = old + value if view.dtype in b.arithmetic and b.chance(0.8) else old
    b.versions[k] = memory.after(view.store(value))
    return _view(b, b.versions[k]).load()


def _counter(b: RandomValues, most: int) -> UOp:
    count = b.below(min(most, _LONGEST_LOOP)) + 1 if b.chance(0.3) else min(most, _LONGEST_LOOP)
    if b.chance(0.1):
        count = b.below(min(most, _LONGEST_LOOP) + 1)
    return UOp.range(UOp.const(0, dtypes.i32).like(count), next(b.numbers))


def _loop(b: RandomValues) -> UOp:
    """A map, an accumulator, a recurrence, or a nest that sums into scratch for each element."""
    k, source = _storage(b), _storage(b)
    memory, other = b.versions[k], b.versions[source]
    kind = b.choose(("map", "accumulate", "recur", "nest"))
    i = _counter(b, memory.size)
    inputs, view = [other.at(i % other.size).load()], memory.at(i)
    if kind == "accumulate":
        view = memory.at(b.between(0, memory.size - 1))
        value = _body(b, inputs, memory.dtype)
        value = view.load() + value if memory.dtype in b.arithmetic else value
    elif kind == "nest":
        j, scratch = _counter(b, other.size), UOp.alloc(next(b.numbers), b.choose(b.arithmetic), 1)
        scratch = scratch.after(scratch.at(0).store(_body(b, [i], scratch.dtype)))
        term = _body(b, [i, other.at(j).load()], scratch.dtype)
        scratch = scratch.after(j.end(scratch.at(0).store(scratch.at(0).load() + term)))
        value = b.converted(scratch.at(0).load(), memory.dtype)
    else:
        if kind == "recur":
            inputs.append(memory.at((i - 1).maximum(0)).load())
        if vectors := [x for x in b.values if len(x.shape) == 1 and x.size]:
            vector = b.choose(vectors)
            inputs.append(UOp(Op.INDEX, (vector, i if b.risks_a_fault() else i % vector.size)))
        value = _body(b, inputs, memory.dtype)
    b.versions[k] = memory.after(i.end(view.store(value)))
    return _view(b, b.versions[k]).load()


def _call(b: RandomValues) -> UOp:
    """Arguments may be spare, and the body may hold calls of its own."""
    picked = [b.pick(b.dtypes) for _ in range(b.between(1, 3))]
    arguments = [x.reshape((x.size,)) if x.shape else x for x in picked]
    params = [UOp.param(k, x.dtype, x.shape) for k, x in enumerate(arguments)]
    inner = b.inside(params, _IN_A_CALL)
    _grow(inner, b.between(1, 3))
    return UOp(Op.CALL, (inner.values[-1], *arguments))


def _gradient(b: RandomValues) -> UOp:
    """The gradient of a value's sum, with respect to a value that it is made of."""
    value = b.pick(b.floats)
    y = b.sum(value * b.operand(value.dtype, value.shape))
    under = toposort([value], lambda u: () if u.op in (Op.LOAD, Op.CALL) else u.src)
    x = b.choose([u for u in under if u.dtype.is_float])
    try:
        if Feature.EXTENSIONS not in b.features:
            check_gradient(y, x)
        return autodiff(y, [x])[0]
    except InvalidGraphError:
        return y


# The steps on offer, by the features that they need. One that is listed twice is twice as likely.
_STEPS: list[tuple[Feature, list[Growth]]] = [
    (Feature.SCALARS, [values.arithmetic] * 5),
    (Feature.SCALARS, [values.integer_op, values.choice] * 2),
    (Feature.SCALARS, [values.float_op, values.conversion, values.marker]),
    (Feature.EXTENSIONS, [values.float_op]),
    (Feature.MATH, [values.math_op] * 2),
    (Feature.SHAPES, [values.permute, values.reshape, values.pad, values.shrink]),
    (Feature.SHAPES, [values.expand, values.stack, values.index]),
    (Feature.REDUCTIONS, [values.reduce] * 2),
    (Feature.REDUCTIONS | Feature.SHAPES, [values.normalise, values.contraction] * 2),
    (Feature.EXTENSIONS | Feature.SHAPES, [values.iota, values.flip, values.cat, values.update]),
    (Feature.EXTENSIONS | Feature.SHAPES, [values.gather_or_scatter, values.scan_or_sort]),
    (Feature.EXTENSIONS | Feature.SHAPES | Feature.REDUCTIONS, [values.window] * 2),
    (Feature.EXTENSIONS | Feature.SHAPES | Feature.REDUCTIONS, [values.triangle, values.attention]),
    (Feature.EXTENSIONS | Feature.SHAPES | Feature.REDUCTIONS, [values.within_lengths]),
    (Feature.MEMORY, [_store] * 4),
    (Feature.LOOPS, [_loop] * 2),
    (Feature.CALLS, [_call]),
    (Feature.GRADIENTS, [_gradient] * 3),
]
