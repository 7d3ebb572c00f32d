"""Hand-written loops: where each node runs (`nest`), and the kernels that they become (`lower`)."""

from uop_ir.loops.lower import lower_loops

__all__ = ["lower_loops"]
