"""Element types. Each exists once, so they compare with `is`."""

from __future__ import annotations

import builtins
import math
import struct
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Scalar = bool | int | float


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type: its name in `.uir` text, its kind and its size in bytes."""

    name: str
    kind: Literal["void", "bool", "int", "float"]
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (dtypes, self.name)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_int(self) -> bool:
        return self.kind == "int"

    @property
    def is_storage(self) -> bool:
        """f16 and bf16 can be moved, chosen and cast, but arithmetic on them goes through f32."""
        return self.kind == "float" and self.itemsize == 2

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type, or of bool."""
        return _LIMITS[self]

    @property
    def numpy(self) -> np.dtype[Any]:
        if self is dtypes.bf16:
            import ml_dtypes  # slow to import, and seldom needed

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return _NUMPY[self]

    def convert(self, value: Scalar) -> Scalar:
        """`value` as this type holds it: floats round to nearest, integers wrap."""
        if self.kind == "int":
            low, high = _LIMITS[self]
            return (int(value) - low) % (high - low + 1) + low
        if self.kind == "bool":
            return bool(value)
        if value != value:
            return math.nan
        if self is dtypes.f32 and abs(value) < 3e38:
            return float(struct.unpack("f", struct.pack("f", value))[0])
        with np.errstate(over="ignore"):
            return float(self.numpy.type(float(value)))


class dtypes:  # noqa: N801  (a namespace, used like a module: `dtypes.f32`)
    """Every element type. `void` is the type of an effect, which has no value."""

    void = DType("void", "void", 0)
    bool = DType("bool", "bool", 1)
    u8 = DType("u8", "int", 1)
    i8 = DType("i8", "int", 1)
    u16 = DType("u16", "int", 2)
    i16 = DType("i16", "int", 2)
    i32 = DType("i32", "int", 4)
    i64 = DType("i64", "int", 8)
    f16 = DType("f16", "float", 2)
    bf16 = DType("bf16", "float", 2)
    f32 = DType("f32", "float", 4)
    f64 = DType("f64", "float", 8)

    all = (bool, u8, i32, i64, f16, bf16, f32, f64, i8, i16, u16)

    @staticmethod
    def from_numpy(dtype: np.dtype[Any]) -> DType:
        """The type with the same bits as a native-endian NumPy dtype."""
        found = dtypes.bf16 if dtype.kind == "V" and dtype.name == "bfloat16" else _OURS.get(dtype)
        if found is None:
            raise TypeError(f"NumPy's {dtype} is none of {', '.join(map(str, dtypes.all))}")
        return found


# A stage meets these only if it lists them in its `dtypes`.
NARROW_INTEGERS = frozenset((dtypes.i8, dtypes.i16, dtypes.u16))

_NUMPY: dict[DType, np.dtype[Any]] = {
    dtypes.bool: np.dtype(builtins.bool),
    dtypes.u8: np.dtype(np.uint8),
    dtypes.i8: np.dtype(np.int8),
    dtypes.u16: np.dtype(np.uint16),
    dtypes.i16: np.dtype(np.int16),
    dtypes.i32: np.dtype(np.int32),
    dtypes.i64: np.dtype(np.int64),
    dtypes.f16: np.dtype(np.float16),
    dtypes.f32: np.dtype(np.float32),
    dtypes.f64: np.dtype(np.float64),
}
_OURS = {theirs: ours for ours, theirs in _NUMPY.items()}
_LIMITS = {
    dtypes.bool: (0, 1),
    dtypes.u8: (0, 255),
    dtypes.i8: (-128, 127),
    dtypes.u16: (0, 2**16 - 1),
    dtypes.i16: (-(2**15), 2**15 - 1),
    dtypes.i32: (-(2**31), 2**31 - 1),
    dtypes.i64: (-(2**63), 2**63 - 1),
}
