"""Sizes that change: one plan for many shapes.

A program is recorded again for each new shape, so its Python only ever sees plain ints. When two
records differ in nothing but their numbers, those that differ become data of one plan.

form       a graph with its numbers taken out
pattern    which of those numbers change, and which change together
gradients  the gradient at new sizes, from two earlier ones
padded     a value whose changing axes are padded to a capacity
reshaping  reshapes of such a value
rules      every other op on such values
graph      a whole record, by those rules
plan       its capacities, and the copies into and out of its padding
family     the records of one form, and which plan serves each
"""
