"""Changes that Ctrl-C cannot split.

Python raises `KeyboardInterrupt` when it enters a Python function, jumps back in a loop, or returns
from a call that it made to C. It never does so while C code runs, nor between plain stores. So what
must not be split here is done by C functions that call one another.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import call


def finish(actions: Sequence[Callable[[], object]]) -> None:
    """Call all of `actions` in order. An interrupt is held back until the last has returned.

    The action that was interrupted is called again. So whatever it cannot do twice, such as
    advancing a count, must be one store, and its last statement.
    """
    done: list[object] = []
    try:
        done.extend(map(call, actions))
    except BaseException as error:
        if not isinstance(error, Exception):
            finish(actions[len(done) :])
        raise


def as_exit(undo: Callable[[], object]) -> Callable[..., str]:
    """An `__exit__` that calls `undo`, a C function, without entering any Python function.

    An `__exit__` written in Python can be interrupted before its first line. This one is
    `str.format`, which ignores the three arguments that `with` passes. Its template looks up a
    missing key, which makes the dict call `undo`, and keeps no character of the result. The empty
    string is false, so an exception goes on its way.
    """
    return partial("{0[undo]!s:.0}".format, defaultdict(undo))
