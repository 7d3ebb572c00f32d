"""How a tensor leaves the graph and meets Python: numbers, arrays, iteration, pickling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import DType, dtypes
from uop_tensor.engine.handle import Handle, state, value_of
from uop_tensor.engine.realize import read
from uop_tensor.errors import warn
from uop_tensor.foreign import array_of, to_dlpack
from uop_tensor.ops.arithmetic import Binary, Operand
from uop_tensor.ops.create import adopt

if TYPE_CHECKING:
    from uop_tensor.tensor import Tensor

_OPERANDS: tuple[Any, ...] = (Handle, int, float, np.generic, np.ndarray, list, tuple)


def numpy(x: Tensor) -> NDArray[Any]:
    """The value, as an array of your own."""
    return read(x, np.ndarray.copy)


def peek(x: Tensor) -> NDArray[Any]:
    """The value, read-only and not copied. It is valid for as long as `x` keeps it."""
    view = read(x, lambda data: data)
    view.flags.writeable = False
    return view


def item(x: Tensor) -> Any:
    """The only element, as a Python number."""
    if x.numel() != 1:
        raise ValueError(f"a tensor of shape {x.shape} is not one number; reduce it or index it")
    return read(x, np.ndarray.item)


def tolist(x: Tensor) -> Any:
    """The value, as nested lists of Python numbers."""
    return read(x, np.ndarray.tolist)


def as_bool(x: Tensor) -> bool:
    if x.numel() != 1:
        raise ValueError(f"the truth of a tensor of shape {x.shape} is unclear; use any() or all()")
    return bool(item(x))


def as_float(x: Tensor) -> float:
    return float(item(x))


def as_int(x: Tensor) -> int:
    return int(item(x))


def as_index(x: Tensor) -> int:
    """NumPy tries this first on an index, and takes it for an array only if this raises."""
    is_bool = x.dtype is dtypes.bool
    if x.dtype.is_float or x.numel() != 1 or (is_bool and x.ndim):
        raise TypeError(
            f"only a tensor of one integer can stand for an int, not {x!r}; use item() or numpy()"
        )
    if is_bool:
        warn("a bool tensor is taken for 0 or 1 here. Write int(x) for that, or x.numpy() to mask")
    return int(item(x))


def formatted(x: Tensor, spec: str) -> str:
    """A scalar formats as its number, as in PyTorch. So does one element, given a `spec`."""
    return format(item(x), spec) if spec or not (x.ndim or state.symbolic) else repr(x)


def length(x: Tensor) -> int:
    if not x.ndim:
        raise TypeError("a scalar tensor has no length")
    return x.shape[0]


def rows(x: Tensor) -> Iterator[Tensor]:
    count = length(x)
    if not state.symbolic:
        x.realize()  # once, and not again for each row
    held = x.clone()  # which a later `assign` leaves alone
    return (held[k] for k in range(count))


def contains(x: Tensor, element: Operand) -> bool:
    return as_bool(x.eq(element).any())


def as_array(x: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if copy is False:
        raise ValueError("a Tensor cannot become an array without a copy")
    return read(x, lambda data: np.array(data, dtype))


def dlpack(x: Tensor, **options: Any) -> Any:
    """A copy, since whoever takes it may write to it."""
    if options.pop("copy", None) is False:
        raise BufferError("a Tensor cannot be exported without a copy")
    return to_dlpack(numpy(x), **{k: v for k, v in options.items() if v is not None})


def dlpack_device(x: Tensor) -> tuple[int, int]:
    return 1, 0  # the CPU


def pickled(x: Tensor) -> tuple[Any, ...]:
    """Pickling and copying keep the value, being a parameter and the gradient, but no history."""
    data = read(x, np.ndarray.tobytes)
    return unpickle, (data, x.dtype, x.shape, value_of(x).leaf is not None, x.grad)


def unpickle(
    data: bytes, dtype: DType, shape: tuple[int, ...], parameter: bool, grad: Tensor | None
) -> Tensor:
    array = np.frombuffer(data, np.uint8).copy().view(dtype.numpy).reshape(shape)
    x = adopt(array_of(array), parameter)
    x.grad = grad
    return x


def operator(method: Binary) -> Callable[[Tensor, Any], Tensor]:
    """`method`, but it leaves an operand of another class to that class."""

    def call(x: Tensor, other: Any) -> Tensor:
        return method(x, other) if isinstance(other, _OPERANDS) else NotImplemented

    return call
