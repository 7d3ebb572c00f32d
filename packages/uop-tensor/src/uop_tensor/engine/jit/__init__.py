"""`jit`: a whole step, traced once and then replayed. Each module imports only those above it.

trees       tensors in nested tuples, lists, dicts and dataclasses
guards      what must still be true for a trace to be used again
modules     whose code is watched
lookup      looking into objects without running their code
bytecode    Python's instructions, in a few words
events      having Python report each instruction
reads       the Python state that a function read, as guards
shadow      following the values on one frame's stack
watch       running a function while noting that state
captures    a search for where a function's tensors are held
arguments   a call's tensors and its signature
precision   NumPy arguments keep their precision
exchange    a step that leaves its compiled code midway
trace       one run of the function on placeholders, and the tensors that it touched
replay      a finished trace as a compiled step
wrapper     a jitted model
function    the decorator: it finds a trace that fits the call, or makes one
"""
