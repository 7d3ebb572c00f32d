"""The two generators.

NumPy's, on the host, fills `randn` and its like. Dropout and sampling instead hash each element's
position with a key inside the kernel. The key is made of a seed and a count of the draws so far.
"""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from uop_tensor.engine.handle import state
from uop_tensor.errors import JitError

_WORD = 2**64


class _Generators:
    def __init__(self) -> None:
        self.host: np.random.Generator | None = None  # made on first use: the import is slow
        self.seed = self.counter = 0
        self.lock = threading.Lock()


_shared = _Generators()
if hasattr(os, "register_at_fork"):  # the thread that holds the lock does not exist in a child
    os.register_at_fork(after_in_child=lambda: setattr(_shared, "lock", threading.Lock()))


def manual_seed(seed: int) -> None:
    """Restart both generators, for all threads."""
    if state.symbolic:
        raise JitError("manual_seed would run only once under `jit`: call it outside")
    set_host(np.random.default_rng(operator.index(seed)))
    _shared.seed, _shared.counter = operator.index(seed) % _WORD, 0
    state.draws.clear()


def host() -> np.random.Generator:
    if state.symbolic:
        raise JitError(
            "under `jit`, numbers from the host generator (randn, uniform, Tensor.rng) would be "
            "drawn once and frozen. Draw them outside and pass them in, or use rand_like or "
            "randn_like, which draw inside the kernel"
        )
    if _shared.host is None:
        _shared.host = np.random.default_rng(0)
    return _shared.host


def set_host(generator: np.random.Generator) -> None:
    _shared.host = generator


def next_key() -> list[int]:
    """Two well-mixed signed 32-bit words, from the next value of the counter."""
    draws = state.draws
    with _shared.lock:
        counter = _shared.counter
        _shared.counter += 1
        draws[:] = (draws[0] if draws and draws[1] == counter else counter), counter + 1
    key = _mix(_mix(_shared.seed) + counter)
    return [(key >> 32) - 2**31, key % 2**32 - 2**31]


def _mix(x: int) -> int:
    """One step of SplitMix64 (Steele, Lea and Flood, 2014), a bijection on 64 bits."""
    x = (x + 0x9E3779B97F4A7C15) % _WORD
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
    return x ^ x >> 31


def take_back() -> None:
    """Undo this thread's draws for a step that failed, unless another thread has drawn since."""
    with _shared.lock:
        if state.draws and state.draws[1] == _shared.counter:
            _shared.counter = state.draws[0]
    state.draws.clear()


def kernel_state() -> tuple[int, int]:
    """The seed and the counter that the next key will be made of."""
    return _shared.seed, _shared.counter


def random_state() -> dict[str, Any]:
    """Both generators' state, in a form that JSON can hold."""
    return {"host": host().bit_generator.state, "seed": _shared.seed, "counter": _shared.counter}


def set_random_state(saved: Mapping[str, Any]) -> None:
    """Restore what `random_state` gave. If that is malformed, nothing changes."""
    generator = np.random.default_rng(0)
    try:
        generator.bit_generator.state = saved["host"]
        seed, counter = operator.index(saved["seed"]), operator.index(saved["counter"])
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"not a saved random state: {error!r}") from None
    _shared.host, _shared.seed, _shared.counter = generator, seed, counter
    state.draws.clear()
