"""Random programs, for testing a stage against the interpreter.

    sample = generate(seed, Feature.SHAPES | Feature.REDUCTIONS)
    fails = lambda s: s.difference(uop_ir.compile(s.graph).run)
    if fails(sample):
        print(uop_ir.format_uir(shrink(sample, fails).graph))

A seed and a set of features always give the same program.
"""

from uop_ir.fuzz.builder import Feature
from uop_ir.fuzz.program import generate
from uop_ir.fuzz.sample import Sample
from uop_ir.fuzz.shrinking import shrink

__all__ = ["Feature", "Sample", "generate", "shrink"]
