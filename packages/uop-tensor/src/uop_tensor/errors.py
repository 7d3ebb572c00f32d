"""The errors that are particular to tensors."""

import inspect
import warnings

from uop_ir import UopError


class GradientError(UopError, ValueError, RuntimeError):
    """A gradient that cannot be taken. It is also a `RuntimeError`, as in PyTorch."""


class AnomalyError(UopError, FloatingPointError, ValueError):
    """A NaN or an infinity that `UOP_DETECT_ANOMALY` found. The step has changed nothing."""


class JitError(UopError, RuntimeError):
    """Something that a `jit` function cannot do."""


class ExportError(UopError, RuntimeError):
    """Something that an exported function cannot do."""


def warn(message: str) -> None:
    """Warn at the user's own line: the innermost one that is outside this package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("uop_tensor."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
