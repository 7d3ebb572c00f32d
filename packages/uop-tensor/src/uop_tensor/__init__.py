"""Lazy tensors that run as compiled code, with gradients, `jit`, and layers in `uop_tensor.nn`."""

from uop_ir import dtypes
from uop_tensor.autograd import Function, grad
from uop_tensor.engine.jit.function import jit
from uop_tensor.engine.jit.pure import pure
from uop_tensor.engine.modes import no_grad
from uop_tensor.errors import AnomalyError, ExportError, GradientError, JitError
from uop_tensor.exporting import Size, export
from uop_tensor.graphs import plan
from uop_tensor.scanning import scan
from uop_tensor.tensor import Tensor

__all__ = [
    "AnomalyError",
    "ExportError",
    "Function",
    "GradientError",
    "JitError",
    "Size",
    "Tensor",
    "dtypes",
    "export",
    "grad",
    "jit",
    "no_grad",
    "plan",
    "pure",
    "scan",
]
