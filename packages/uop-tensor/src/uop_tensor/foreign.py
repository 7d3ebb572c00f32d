"""Other libraries' arrays, as NumPy's: through DLPack, and with bools that kernels can count on.

DLPack has a type for bf16, but NumPy neither sends nor takes it. So bf16 travels through NumPy as
16-bit integers, and the type is relabelled inside the DLPack capsule.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import dtypes

_UINT, _BFLOAT = 1, 4  # `DLDataTypeCode` in dlpack.h


class _DLTensor(ctypes.Structure):
    """The start of `DLTensor` in dlpack.h, which is also how a `DLManagedTensor` starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


def _tensor_in(capsule: object) -> _DLTensor:
    text, anything = ctypes.c_char_p, ctypes.py_object
    name = ctypes.PYFUNCTYPE(text, anything)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, anything, text)
    address = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor_versioned":
        tensor: _DLTensor = _DLManagedTensorVersioned.from_address(address).tensor
        return tensor
    return _DLTensor.from_address(address)


def to_dlpack(array: NDArray[Any], **options: Any) -> Any:
    """A capsule on the array's own memory."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _tensor_in(capsule).code = _BFLOAT
    return capsule


class _Relabelling:
    """Stands for `source` before NumPy, and passes its bf16 off as integers."""

    def __init__(self, source: Any) -> None:
        self.source, self.was_bf16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if (tensor := _tensor_in(capsule)).code == _BFLOAT:
            tensor.code, self.was_bf16 = _UINT, True
        return capsule


def from_dlpack(source: Any) -> NDArray[Any]:
    """An array on the memory of `source`."""
    if not hasattr(source, "__dlpack__"):
        raise TypeError(f"a {type(source).__name__} does not speak DLPack; use Tensor(data)")
    relabelling = _Relabelling(source)
    array = np.from_dlpack(relabelling)
    return array.view(dtypes.bf16.numpy) if relabelling.was_bf16 else array


def is_pytorchs(data: object) -> bool:
    return any(kind.__module__ == "torch" for kind in type(data).__mro__)


def array_of(data: Any) -> NDArray[Any]:
    """`np.asarray(data)`, with each bool stored as 0 or 1. Pillow, for one, stores True as 255.

    It also takes the tensors that PyTorch keeps from NumPy: parameters, and those of bf16.
    """
    if type(data) is not np.ndarray and hasattr(data, "detach") and is_pytorchs(data):
        data = from_dlpack(data.detach()) if "bfloat16" in str(data.dtype) else data.detach()
    array = np.asarray(data)
    return np.asarray(array.view(np.uint8) != 0) if array.dtype.kind == "b" else array
