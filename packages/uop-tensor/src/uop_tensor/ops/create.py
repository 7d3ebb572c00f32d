"""Making tensors: from data, from a graph, from a formula and from the host's generator."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, Op, Scalar, UOp, dtypes, inline_calls, substitute, toposort
from uop_tensor import foreign
from uop_tensor.engine import handle, random
from uop_tensor.engine.handle import state
from uop_tensor.engine.memory import Block, allocate
from uop_tensor.engine.record import apply, interned, number, record
from uop_tensor.engine.value import Shape, Value
from uop_tensor.errors import warn
from uop_tensor.ops.rules import check_dtype, positions, sizes_of

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

Size = int | Sequence[int]

# A constant of up to this many elements is stored. It is often a weight or a moment, and the first
# step then has the same plan as the later ones. A larger one takes no memory until it is read.
LARGEST_STORED = 1 << 26
SMALLEST_BATCH = 4096  # elements; less than this is more likely a constant inside a model

wrap: Callable[[Value], Tensor] = handle.wrap  # the engine cannot name `Tensor`

_F32 = np.dtype(np.float32)


def value_from(data: Any, dtype: DType | None = None) -> Value:
    """A copy of a number, nested sequences of them, or an array."""
    array = foreign.array_of(data)
    if dtype is not None or array.dtype is not _F32:
        dtype = _type_for(array, dtype, typed=hasattr(data, "dtype"))
    if array.size >= SMALLEST_BATCH:
        state.clock += 1  # a new batch is a sign that the user's loop has turned
    block = allocate(dtype or dtypes.f32, array.size)
    if array.dtype is block.array.dtype:
        block.array.reshape(array.shape)[...] = array
    else:
        with np.errstate(over="ignore"):
            np.copyto(block.array.reshape(array.shape), array, casting="unsafe")
    return Value((dtype or dtypes.f32, array.shape), block=block)


def _type_for(array: NDArray[Any], asked: DType | None, typed: bool) -> DType:
    kind, width = array.dtype.kind, array.dtype.itemsize
    if kind == "O" and array.size and all(isinstance(x, int | float) for x in array.flat):
        kind = "f" if any(isinstance(x, float) for x in array.flat) else "u"  # past 64 bits
    elif kind == "V" and array.dtype.name == "bfloat16":
        kind = "f"
    if kind not in "biuf":
        raise TypeError(f"a Tensor holds bools, integers or real numbers, not {array.dtype}")
    if asked is not None:
        dtype = check_dtype(asked)
    elif kind in "bf":
        dtype = dtypes.f32 if kind == "f" else dtypes.bool
    elif not typed:
        if _fits(array, dtypes.i32):
            return dtypes.i32
        dtype = dtypes.i64
    elif kind == "u":
        dtype = {1: dtypes.u8, 2: dtypes.i32}.get(width, dtypes.i64)
    else:
        dtype = dtypes.i64 if width == 8 else dtypes.i32
    if dtype.is_int and array.dtype != dtype.numpy and not _fits(array, dtype):
        raise OverflowError(f"values from {array.min()} to {array.max()} do not fit in {dtype}")
    return dtype


def _fits(array: NDArray[Any], dtype: DType) -> bool:
    if not array.size:
        return True
    if array.size == 1:  # such as a position, which comes with every token
        least = most = array.item()
    else:
        with np.errstate(invalid="ignore"):
            least, most = (np.asarray(end).item() for end in (array.min(), array.max()))
    return bool(dtype.limits[0] - 1 < least and most < dtype.limits[1] + 1)


def check_fits(value: Any, dtype: DType) -> None:
    """Refuse a number that an integer type cannot hold, and warn of one that becomes infinite."""
    value = value.item() if isinstance(value, np.generic) else value
    if dtype.is_int and not dtype.limits[0] - 1 < value < dtype.limits[1] + 1:
        raise OverflowError(f"{value} does not fit in {dtype}; cast the tensor to a wider type")
    if dtype.is_float and 2**15 < abs(value) < math.inf and math.isinf(dtype.convert(value)):
        warn(f"{value} does not fit in {dtype}, and becomes infinite; write inf if you mean it")


def adopt(array: NDArray[Any], requires_grad: bool = False) -> Tensor:
    """A tensor on `array`'s own memory, if that is contiguous. Nobody may change it afterwards."""
    flat = np.require(array, requirements=["C", "A"]).reshape(-1)
    tensor = wrap(Value((dtypes.from_numpy(array.dtype), array.shape), block=Block(flat)))
    return _marked(tensor, requires_grad)


def value_from_graph(graph: UOp) -> Value:
    """The value of a node. Its arrays become data, so equal graphs share one plan."""
    if graph.dtype is dtypes.void or graph.is_memory:
        raise TypeError(f"a Tensor holds a value, and {graph} is an effect or memory")
    (graph,) = inline_calls([graph])
    nodes = toposort([graph])
    if any(u.op is Op.BUFFER for u in nodes):
        raise ValueError("this graph reads a buffer, which has no data; use UOp.array(data)")
    leaves = [u for u in nodes if u.op in (Op.ARRAY, Op.PARAM)]
    src = [_leaf_value(u) for u in leaves]
    if leaves == [graph]:
        return src[0]
    params = {u: UOp.param(k, u.dtype, u.shape) for k, u in enumerate(leaves)}
    return record(interned(list(params.values()), substitute([graph], params)), src).alias()


def _leaf_value(leaf: UOp) -> Value:
    if leaf.op is Op.PARAM:
        return record(interned([], [leaf]), [])
    block = Block(np.require(leaf.arg.data, requirements=["C", "A"]).reshape(-1))
    block.node = leaf
    return Value((leaf.dtype, leaf.shape), block=block)


def host_data(read: Callable[[], Any], dtype: DType = dtypes.f32) -> Tensor:
    """`read()` as a tensor. Under `jit` it is read again on every call."""
    if state.trace is not None:
        return wrap(state.trace.host_input(read, dtype))
    array = np.array(read(), dtype.numpy)
    return wrap(Value((dtype, array.shape), block=Block(array.reshape(-1))))


def from_dlpack(source: Any) -> Tensor:
    """A copy of any array that speaks DLPack, in its own dtype."""
    array = foreign.from_dlpack(source)
    is_ours = array.dtype.kind in "fV" or array.dtype.itemsize <= 2  # "V" is bf16
    kept = dtypes.from_numpy(array.dtype) if is_ours else None
    return wrap(value_from(array, kept))


def _marked(tensor: Tensor, requires_grad: bool) -> Tensor:
    return tensor.requires_grad_() if requires_grad else tensor


def _shape(given: tuple[Size, ...]) -> Shape:
    shape = sizes_of(given)
    if min(shape, default=0) < 0:
        raise ValueError(f"shape {shape} has a negative size")
    if math.prod(shape) >= 2**62:
        raise MemoryError(f"shape {shape} has more elements than can be addressed")
    return shape


def full(
    shape: Size, v: Scalar, dtype: DType = dtypes.f32, *, requires_grad: bool = False
) -> Tensor:
    """`v` in every place."""
    sizes, scalar = _shape((shape,)), value_from(v, check_dtype(dtype))
    if scalar.type[1]:
        raise TypeError(f"full: the value must be one number, not {v!r}")
    assert scalar.block is not None
    if isinstance(v, int | float | np.generic):
        check_fits(v, dtype)
    if state.symbolic or math.prod(sizes) > LARGEST_STORED:
        tensor = apply(UOp.expand, (number(scalar.block.array.item(), dtype),), sizes)
    else:
        block = allocate(dtype, math.prod(sizes))
        block.array[:] = scalar.block.array
        tensor = wrap(Value((dtype, sizes), block=block))
    return _marked(tensor, requires_grad)


def zeros(*shape: Size, dtype: DType = dtypes.f32, requires_grad: bool = False) -> Tensor:
    """All zeros."""
    return full(sizes_of(shape), 0, dtype, requires_grad=requires_grad)


def ones(*shape: Size, dtype: DType = dtypes.f32, requires_grad: bool = False) -> Tensor:
    """All ones."""
    return full(sizes_of(shape), 1, dtype, requires_grad=requires_grad)


def full_like(x: Tensor, v: Scalar, *, dtype: DType | None = None) -> Tensor:
    """`v`, in the shape and dtype of `x`."""
    return full(x.shape, v, dtype or x.dtype)


def zeros_like(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    """Zeros, in the shape and dtype of `x`."""
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Tensor, *, dtype: DType | None = None) -> Tensor:
    """Ones, in the shape and dtype of `x`."""
    return full_like(x, 1, dtype=dtype)


def arange(
    n: float, stop: float | None = None, step: float = 1, *, dtype: DType | None = None
) -> Tensor:
    """0 to n - 1; or from `n` up to `stop` by `step`. Integers give i32, and others f32."""
    ends = (0, n, step) if stop is None else (n, stop, step)
    start, stop, step = (np.asarray(end).item() for end in ends)
    if step == 0 or not math.isfinite(stop - start) or (stop - start) * step < 0:
        raise ValueError(f"arange: steps of {step} do not lead from {start} to {stop}")
    if all(isinstance(end, int) for end in (start, stop, step)):
        count = -((start - stop) // step)
        small = max(abs(start), abs(stop), abs(stop - start)) < 2**31
        default = wide = dtypes.i32 if small else dtypes.i64
    else:
        count, wide, default = math.ceil((stop - start) / step), dtypes.f64, dtypes.f32
    for end in (start, start + (count - 1) * step) if count and dtype else ():
        check_fits(end, check_dtype(dtype))
    line: Tensor = apply(_arange, (number(start, wide), number(step, wide)), _shape((count,)))
    return line.cast(dtype or default)


def _arange(start: UOp, step: UOp, shape: Shape) -> UOp:
    return positions(shape, 0).cast(start.dtype) * step.expand(shape) + start.expand(shape)


def linspace(start: float, end: float, steps: int, *, dtype: DType = dtypes.f32) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    gaps, ends = max(steps - 1, 1), [np.asarray(x).item() for x in (start, end) if np.isscalar(x)]
    for given in ends:
        check_fits(given, check_dtype(dtype))
    if dtype.is_int and len(ends) == 2 and all(given == int(given) for given in ends):
        return _whole_line(int(start), int(end), steps, gaps).cast(dtype)
    k = arange(steps, dtype=dtypes.f64)
    # Dividing last keeps exact each point that is a whole number of steps from the start.
    return k.eq(gaps).where(end, k * (end - start) / gaps + start).cast(dtype)


def _whole_line(start: int, end: int, steps: int, gaps: int) -> Tensor:
    """Each point rounded toward zero. Integer arithmetic leaves none a hair short of its place."""
    k, (stride, spare) = arange(steps, dtype=dtypes.i64), divmod(end - start, gaps)
    below = k * stride + k * spare // gaps + start
    return below + (below.lt(0) & (k * spare % gaps).ne(0))


def eye(n: int, m: int | None = None, *, dtype: DType = dtypes.f32) -> Tensor:
    """The identity matrix, with `m` columns if that is given."""
    return arange(n).unsqueeze(1).eq(arange(n if m is None else m)).cast(dtype)


def randn(*shape: Size, requires_grad: bool = False) -> Tensor:
    """Standard normal numbers from `Tensor.rng`."""
    return _marked(wrap(value_from(random.host().standard_normal(_shape(shape)))), requires_grad)


def uniform(*shape: Size, low: float = -1, high: float = 1, requires_grad: bool = False) -> Tensor:
    """Uniform numbers between `low` and `high`, from `Tensor.rng`."""
    return _marked(wrap(value_from(random.host().uniform(low, high, _shape(shape)))), requires_grad)


def rand(*shape: Size, requires_grad: bool = False) -> Tensor:
    """Uniform numbers in [0, 1), from `Tensor.rng`."""
    return _marked(wrap(value_from(random.host().random(_shape(shape), _F32))), requires_grad)


def randint(low: int, high: int, shape: Size, *, dtype: DType = dtypes.i32) -> Tensor:
    """Integers in [low, high), from `Tensor.rng`."""
    return wrap(value_from(random.host().integers(low, high, _shape((shape,))), dtype))


def kaiming(*shape: Size, requires_grad: bool = True) -> Tensor:
    """Uniform in ±1/√n, n being the product of `shape[1:]`, or the length of a vector."""
    sizes = _shape(shape)
    bound = 1 / math.sqrt(math.prod(sizes[1:] or sizes) or 1)
    return uniform(sizes, low=-bound, high=bound, requires_grad=requires_grad)
