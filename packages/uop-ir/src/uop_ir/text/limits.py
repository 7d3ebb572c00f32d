"""How large a program may be. docs/limits.md gives the same figures."""

MAX_SOURCE_BYTES = 128 * 2**20
MAX_LINES = 2_000_000  # counted before any is read, so that the refusal is quick
MAX_NODES = 2_000_000  # about 2.5 GB of Python objects
MAX_RANK = 32  # half of NumPy's limit, which leaves room for the axes that passes add
MAX_ELEMENTS = 2**40  # in one value; an `expand` may be far larger than memory
MAX_CALL_DEPTH = 10_000
MAX_PARAMS = 4096  # different `param` lines; each node keeps one bit for each
