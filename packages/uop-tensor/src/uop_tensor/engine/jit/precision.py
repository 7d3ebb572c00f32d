"""NumPy arguments keep, under `jit`, the precision that they have without it.

Without `jit`, a float64 array stays one while NumPy works on it and when it meets an f64 tensor,
and is otherwise narrowed to f32. Under `jit` it is a tensor from the start. That tensor is f32, but
it has an f64 twin, and an operation uses the twins wherever the plain program would keep f64.

    then - then.min()     on twins, and the result has a twin
    now - then            on the twin, if `now` is f64
    weights * then        in f32
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from uop_ir import UOp, dtypes
from uop_tensor.engine.handle import Handle, wrap
from uop_tensor.engine.record import apply_to_values
from uop_tensor.engine.value import Value, number_value


class Precision:
    def __init__(self) -> None:
        self.twins: dict[Value, Value] = {}
        # A NumPy integer promotes as a Python int does, by its size. This has each one's value in
        # the call being traced; the signature says that later ones fit the same dtypes.
        self.integers: dict[Value, int] = {}

    def argument(self, tensor: Handle, original: Any) -> Handle:
        """What the function is given for the array `original`, whose data is in `tensor`."""
        value = tensor._value
        if isinstance(original, np.integer):
            self.integers[value] = int(original)
        return wrap(self._narrowed(value)) if value.type[0] is dtypes.f64 else tensor

    def apply(
        self, build: Callable[..., UOp], src: list[Value], settings: tuple[Hashable, ...]
    ) -> Value:
        """Record an operation, as `apply_to_values` does outside `jit`."""
        arrays = [x for x in src if x.number is None]
        if any(x in self.twins for x in arrays):
            asked = dtypes.f64 in settings or any(x.type[0] is dtypes.f64 for x in arrays)
            if asked or all(x in self.twins for x in arrays):
                settings = tuple(dtypes.f64 if x is dtypes.f32 else x for x in settings)
                result = apply_to_values(build, [*map(self._widened, src)], settings)
                narrow = result.type[0] is dtypes.f64 and not asked
                return self._narrowed(result) if narrow else result
        result = apply_to_values(build, src, settings)
        is_integer = result.type[0].is_int and not result.type[1]
        if is_integer and arrays and all(x in self.integers for x in arrays):
            # Arithmetic among them is in 64 bits, and is taken to give a number of their size.
            self.integers[result] = max((self.integers[x] for x in arrays), key=abs)
        return result

    def _widened(self, value: Value) -> Value:
        if value.number is not None and value.type[0] is dtypes.f32:
            return number_value(value.number, dtypes.f64)
        return self.twins.get(value, value)

    def _narrowed(self, wide: Value) -> Value:
        narrow = apply_to_values(UOp.cast, [wide], (dtypes.f32,))
        self.twins[narrow] = wide
        return narrow
