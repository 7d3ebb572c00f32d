"""What this machine's processor offers."""

from __future__ import annotations

import functools
import os
import platform


@functools.cache
def description() -> tuple[str, ...]:
    """The processor's model and features: all that `-march=native` can depend on."""
    wanted = ("vendor_id", "cpu family", "model", "flags", "CPU part", "Features", "isa")
    words = [platform.machine()]
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            for line in file:
                if not line.strip():  # the first core speaks for all
                    break
                key, _, value = line.partition(":")
                if key.strip() in wanted:
                    words += value.split()
    except OSError:
        words.append(platform.node())  # with no features to go by, trust only this machine's code
    return tuple(words)


def is_x86() -> bool:
    return description()[0].lower() in ("x86_64", "amd64")


def vector_unit() -> tuple[int, int]:
    """The size of a vector register in bytes, or 0, and how many registers there are."""
    words = description()
    if words[0].lower() in ("aarch64", "arm64"):
        return 16, 32
    if not is_x86():
        return 0, 16
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= set(words):
        return 64, 32
    return (32 if "avx2" in words else 16), 16


def cores() -> int:
    """How many cores this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
