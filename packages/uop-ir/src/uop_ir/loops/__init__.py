"""Hand-written loops, from a graph's ranges and ends to kernels.

nest      where and when each node runs
early     the effects of an `end` that run before its loop
races     thread loops: private scratch, and the race rule
kinds     which of the kinds that `kind=` asks for are safe
lower     the kernels that loops become
fit       those kernels, fitted to what a target can take
totals    upcast loops over a row of totals, as vectors
"""

from uop_ir.loops.lower import lower_loops

__all__ = ["lower_loops"]
