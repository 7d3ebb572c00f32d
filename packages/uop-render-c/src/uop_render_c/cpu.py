"""What this machine's processor offers."""

from __future__ import annotations

import functools
import os
import platform
from pathlib import Path

CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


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


@functools.cache
def caches() -> dict[str, int]:
    """The sizes of one core's data caches, by their names in `Target`, where Linux tells them."""
    sizes = {}
    for folder in sorted(CACHES.glob("index*")):
        try:
            level, kind, size, sharing = (
                (folder / name).read_text().strip()
                for name in ("level", "type", "size", "shared_cpu_map")
            )
            whole, users = int(size.removesuffix("K")) << 10, int(sharing.replace(",", ""), 16)
        except (OSError, ValueError):
            continue
        if whole and users and kind != "Instruction" and level in ("1", "2"):
            # Threads that share an L2 cache each keep a block in it. L1 is never planned full.
            sizes[f"l{level}_bytes"] = whole // users.bit_count() if level == "2" else whole
    return sizes


def cores() -> int:
    """How many cores this process may be scheduled on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
