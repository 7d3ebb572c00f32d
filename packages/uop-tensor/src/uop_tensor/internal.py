"""What layers and optimizers use of the engine. It is not public, and may change."""

import operator
from collections.abc import Callable
from typing import Any

from uop_tensor.engine.handle import state
from uop_tensor.engine.random import random_state, set_random_state
from uop_tensor.engine.realize import after_step, commit, defer, take_step
from uop_tensor.engine.record import traced
from uop_tensor.ops.create import adopt, host_data
from uop_tensor.protocols import peek

__all__ = [
    "adopt",
    "after_step",
    "assume",
    "can_trace_again",
    "commit",
    "defer",
    "host_data",
    "peek",
    "random_state",
    "set_random_state",
    "take_step",
    "trace_locals",
    "traced",
    "tracing",
]


def tracing() -> bool:
    """Whether a `jit` function is being traced on this thread."""
    return state.trace is not None


def assume(read: Callable[[], Any]) -> Any:
    """`read()`, a plain value. A jitted step that asked is traced again when that changes."""
    return read() if state.trace is None else state.trace.assume(read)


def can_trace_again() -> bool:
    """Whether what is assumed will be checked. It is not in a step that is being exported."""
    return state.trace is None or state.trace.assume is not operator.call


def trace_locals() -> dict[Any, Any]:
    """A dict that lasts as long as the current trace; outside one, a new dict."""
    return {} if state.trace is None else state.trace.locals
