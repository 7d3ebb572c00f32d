"""The errors that are particular to tensors."""

from uop_ir import UopError


class GradientError(UopError, ValueError, RuntimeError):
    """A gradient that cannot be taken. It is also a `RuntimeError`, as in PyTorch."""


class AnomalyError(UopError, FloatingPointError, ValueError):
    """A NaN or an infinity that `UOP_DETECT_ANOMALY` found. The step has changed nothing."""


class JitError(UopError, RuntimeError):
    """Something that a `jit` function cannot do."""


class ExportError(UopError, RuntimeError):
    """Something that an exported function cannot do."""
