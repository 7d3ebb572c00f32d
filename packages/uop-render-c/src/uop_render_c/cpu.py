"""What this machine's processor offers."""

from __future__ import annotations

import functools
from pathlib import Path

from uop_ir import Op, describe_processor, usable_cores

CACHES = Path("/sys/devices/system/cpu/cpu0/cache")


def description() -> tuple[str, ...]:
    """The processor's model and features: all that `-march=native` can depend on."""
    return describe_processor()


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


def dot_products() -> frozenset[Op]:
    """The integer dot products that the processor does in up to three instructions."""
    words = description()
    if not is_x86():
        return frozenset([Op.DOT_I8] * ("asimddp" in words))
    has_vnni = "avx512_vnni" in words or ("avx_vnni" in words and vector_unit()[0] == 32)
    bytewise = [Op.DOT_U8_I8] if has_vnni else [Op.DOT_SATURATING] * ("avx2" in words)
    return frozenset([Op.DOT_I16, *bytewise])


def cores() -> int:
    """How many compilers are worth running at once, which a container's CPU quota limits too."""
    return usable_cores()
