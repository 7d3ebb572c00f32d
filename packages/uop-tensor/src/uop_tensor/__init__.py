"""Lazy tensors that run as compiled code, with gradients, `jit`, and layers in `uop_tensor.nn`."""

from uop_ir import dtypes
from uop_tensor.engine.handle import no_grad
from uop_tensor.engine.jit import jit
from uop_tensor.errors import GradientError, JitError
from uop_tensor.graphs import plan
from uop_tensor.tensor import Tensor

__all__ = ["GradientError", "JitError", "Tensor", "dtypes", "jit", "no_grad", "plan"]
