"""Loops over values: one body, repeated. This is what `scan` builds.

    h = start                           loop = repeat T start xs w; the body, over its params
    for x in xs:                        last loop; h
        h = tanh(x + h @ w)             history loop; tanh(x + h @ w)

The REPEAT node says only how the carries follow from each other. A HISTORY node may ask it for any
value of the body, so a gradient reads what it needs of the very loop that the forward pass runs.

views      values that are only another way to read others
loop       taking a REPEAT apart, and putting one together
sums       a sum over the steps, as one large reduction after the loop
gradient   the gradient of a loop, which is a loop in the other direction
columns    the body that some written-out steps have in common
roll       finding written-out steps in a graph, and making them a loop

No stage meets these ops: `lower/repeats.py` turns each loop into a kernel.
"""
