"""What makes a tensor lazy. Nothing here knows any particular operation.

Each module imports only those above it.

interrupts   changes that Ctrl-C cannot split
memory       aligned blocks, recycled
value        the record of what was asked for, and its translation to a `UOp` graph
handle       a tensor's two variables, its value and its gradient, and the state of a thread
cache        bounded caches, and Python numbers that turn out to change
modes        `no_grad`, and the end of a `train` block
random       the two generators
origins      which line asked for each operation
anomaly      finding where a NaN first appears
faults       the error for a failed check
executable   a compiled plan
sizes/       one plan for many shapes
loans        lending a tensor's memory to the plan that replaces its value
holders      which values a plan replaces, and whether anyone could still read them
run          the plan cache
realize      reading, assigning and stepping, all or nothing
record       applying an operation, traced once for each signature
custom       a value with a gradient of the user's own
backward     gradients of a record
jit/         a whole step, traced once and then replayed
"""
