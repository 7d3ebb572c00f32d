"""What differs from one system to the next: users, processes and the processor."""

from __future__ import annotations

import functools
import importlib
import os
import platform
import sys

from uop_ir.errors import UopError

_CPUINFO_KEYS = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features", "isa")


def require_posix(job: str) -> None:
    """Refuse a job that needs process groups or the dynamic loader, if this is Windows."""
    if sys.platform == "win32" or not hasattr(os, "killpg"):
        raise UopError(f"{job} needs Linux or macOS. On Windows, use WSL: run `wsl --install`")


def user_id() -> int:
    """A number for the names of this user's folders. On Windows, they lie apart already."""
    return os.geteuid() if hasattr(os, "geteuid") else 0


@functools.cache
def describe_processor() -> tuple[str, ...]:
    """The processor's architecture, and then its model and features, in Linux's words."""
    words = [platform.machine()]
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            for line in file:
                if not line.strip():  # the first core speaks for all
                    break
                key, _, value = line.partition(":")
                if key.strip() in _CPUINFO_KEYS:
                    words += value.split()
    except OSError:  # as on a Mac. NumPy has asked the processor itself
        features = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
        words += [name.lower() for name, is_present in features.items() if is_present]
    return tuple(words)
