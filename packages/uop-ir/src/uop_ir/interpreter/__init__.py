"""The NumPy interpreter: what every graph and every plan means.

It is slow and plain on purpose. Each stage of the compiler is tested against it, bit for bit in
`exact` numerics. In `fast` numerics it takes math and sums in float64, and rounds them once.
"""

from uop_ir.interpreter.graphs import FailedAssertError, evaluate, interpret
from uop_ir.interpreter.plans import interpret_plan

__all__ = ["FailedAssertError", "evaluate", "interpret", "interpret_plan"]
