"""What the IR leaves to its callers: promotion, broadcasting, and axes counted from the end."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numpy.exceptions import AxisError

from uop_ir import DType, Op, UOp, dtypes
from uop_tensor.engine.handle import Handle
from uop_tensor.engine.value import Shape, Type

Axes = int | Sequence[int] | None
F = TypeVar("F", bound=Callable[..., Any])

_INTEGERS = sorted((d for d in dtypes.all if d.is_int), key=lambda d: d.itemsize)
_CATEGORY = {"bool": 0, "int": 1, "float": 2}


def as_method(function: F, name: str, doc: str) -> F:
    """Name a function that a factory made, for `help` and for pickle, as a method of `Tensor`."""
    function.__name__, function.__qualname__, function.__doc__ = name, f"Tensor.{name}", doc
    function.__module__ = "uop_tensor"
    function.__code__ = function.__code__.replace(co_name=name)  # as a stack shows it
    return function


def promote(a: DType, b: DType) -> DType:
    """The higher of bool, int and float; within one, the narrowest that holds both."""
    if a.is_int and b.is_int:
        low, *_, high = sorted(a.limits + b.limits)
        return next(d for d in _INTEGERS if d.limits[0] <= low and high <= d.limits[1])
    if a.kind == b.kind and a.itemsize == b.itemsize and a is not b:
        return dtypes.f32
    return max(a, b, key=lambda d: (_CATEGORY[d.kind], d.itemsize))


def result_type(a: Type, b: Type) -> DType:
    """As in PyTorch, a tensor with no axes does not widen one of its own kind that has some."""
    if a[0] is b[0]:
        return a[0]
    if bool(a[1]) != bool(b[1]) and a[0].kind == b[0].kind:
        return a[0] if a[1] else b[0]
    return promote(a[0], b[0])


def real_type(dtype: DType) -> DType:
    """The type of a result that need not be whole."""
    return dtype if dtype.is_float else dtypes.f32


def working_type(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return dtypes.f32 if dtype.is_storage else dtypes.u8 if dtype is dtypes.bool else dtype


def working(x: UOp) -> UOp:
    return x.cast(working_type(x.dtype))


def real(x: UOp) -> UOp:
    return x.cast(working_type(real_type(x.dtype)))


def check_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType) or dtype is dtypes.void:
        names = ", ".join(f"dtypes.{d}" for d in dtypes.all)
        raise TypeError(f"dtype must be one of {names}; got {dtype!r}")
    return dtype


def broadcast_shape(name: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True)
    sizes = [set(column) - {1} for column in columns]
    if any(len(found) > 1 for found in sizes):
        raise ValueError(f"{name}: shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(found, default=1) for found in sizes)


def stretch(x: UOp, shape: Shape) -> UOp:
    """`x` broadcast to `shape`."""
    return (x.reshape((1,) * (len(shape) - len(x.shape)) + x.shape) if x.shape else x).expand(shape)


def broadcast(name: str, *xs: UOp) -> list[UOp]:
    shape = broadcast_shape(name, *(x.shape for x in xs))
    return [stretch(x, shape) for x in xs]


def either(axis: Any, dim: Any) -> Any:
    """The axis or axes, under our name or PyTorch's, as something hashable."""
    chosen = axis if dim is None else dim
    if isinstance(chosen, Handle):
        raise TypeError("an axis is an int. For two tensors, use maximum or minimum")
    if isinstance(chosen, bool):
        raise TypeError(f"an axis is an int, not {chosen}. Pass a flag such as unbiased by keyword")
    return chosen if chosen is None or type(chosen) is int else whole(chosen)


def whole(x: Any) -> Any:
    """An integer, or a sequence of them, in Python's own types."""
    return tuple(map(operator.index, x)) if isinstance(x, tuple | list) else operator.index(x)


def sizes_of(given: tuple[Any, ...]) -> Shape:
    """`f(2, 3)` and `f((2, 3))` mean the same."""
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = tuple(given[0])
    return tuple(map(operator.index, given))


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front. As in PyTorch, a scalar answers to 0 and -1."""
    if not -max(rank, 1) <= operator.index(axis) < max(rank, 1):
        raise AxisError(axis, rank)
    return axis % max(rank, 1)


def axes_of(axes: Axes, rank: int) -> Shape:
    """The axes in increasing order. None, like an empty sequence, means all."""
    if axes is None or axes == ():
        return tuple(range(rank))
    found = [axis_of(k, rank) for k in ([axes] if isinstance(axes, int) else axes)]
    if len(set(found)) < len(found):
        raise ValueError(f"an axis is repeated in {axes}")
    return tuple(sorted(found)) if rank else ()


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def move_axis(x: UOp, source: int, target: int) -> UOp:
    order = [k for k in range(len(x.shape)) if k != source]
    order.insert(target, source)
    return x.permute(order)


def fold(x: UOp, op: Op, axes: Sequence[int], keep: bool = False) -> UOp:
    """Reduce over `axes`, in that order; with `keep` they stay, with size 1."""
    if not axes:
        return x
    rest = [k for k in range(len(x.shape)) if k not in axes]
    y = x.permute([*axes, *rest]).reduce(op, len(axes))
    return y.reshape(tuple(1 if k in axes else n for k, n in enumerate(x.shape))) if keep else y


def positions(shape: Shape, axis: int, dtype: DType | None = None) -> UOp:
    """Each element's index along `axis`."""
    dtype = dtype or (dtypes.i32 if shape[axis] < 2**31 else dtypes.i64)
    line = UOp(Op.IOTA, dtype=dtype, shape=(shape[axis],))
    return line.reshape(replaced((1,) * len(shape), axis, shape[axis])).expand(shape)


def equal(a: UOp, b: UOp | float) -> UOp:
    return a.apply(Op.CMPEQ, b)


def is_nan(x: UOp) -> UOp:
    return equal(x, x) ^ True


def choose(condition: UOp, a: UOp | float, b: UOp) -> UOp:
    """WHERE, with a Python number allowed first."""
    return condition.where(b.like(a), b)
