"""How a nest runs on a CPU. Only this folder knows of vectors, caches and threads.

`schedules` has the records that say how. `choose` lists and prices them, `legal` checks one, and
`emit` turns one into statements. `body` and `kernels` do that for each nest of each kernel.
"""
