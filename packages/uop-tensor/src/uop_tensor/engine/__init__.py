"""What makes a tensor lazy. Nothing here knows any particular operation.

value      the record of what was asked for, and its translation to a `UOp` graph
handle     a tensor's two variables, its value and its gradient, and the state of a thread
record     applying an operation, traced once for each signature
backward   gradients of a record
run        the plan cache, and running a plan
realize    reading, assigning and stepping, all or nothing
memory     aligned blocks, recycled
random     the two generators
jit/       a whole step, traced once and then replayed
"""
