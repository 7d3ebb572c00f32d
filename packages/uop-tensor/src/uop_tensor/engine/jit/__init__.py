"""`jit`: a whole step, traced once and then replayed.

function   the decorator: it finds a trace that fits the call, or makes one
trace      one run of the function on placeholders, and what it touched
captures   where the function finds the tensors that it was not given
replay     a finished trace as a compiled step
exchange   a step that leaves its compiled code midway
"""
