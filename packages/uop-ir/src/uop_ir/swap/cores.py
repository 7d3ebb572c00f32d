"""How many cores this process may use: the least of its affinity and its cgroups' CPU quotas."""

from __future__ import annotations

import math
import os
from functools import cache
from pathlib import Path


def usable_cores(*, affinity: bool = True) -> int:
    """The cores for this process; without `affinity`, for all that share its machine and quota."""
    pinned = affinity and hasattr(os, "sched_getaffinity")
    allowed = len(os.sched_getaffinity(0)) if pinned else os.cpu_count()
    return min(allowed or 1, cgroup_cores() or allowed or 1)


@cache
def cgroup_cores(root: str = "/") -> int | None:
    """The tightest CPU quota, rounded up, on this process's cgroup or one above it."""
    quotas = []
    for line in _read(Path(root, "proc/self/cgroup")).splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may see its own group at the top, so every level is tried.
        path = Path(group.lstrip("/"))
        for level in (path, *path.parents):
            quotas.append(_quota(Path(root, "sys/fs/cgroup", controllers, level)))
    return min(filter(None, quotas), default=None)


def _quota(folder: Path) -> int | None:
    version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
    words = (_read(folder / "cpu.max") or version_1).split()
    if len(words) != 2 or not all(word.isdigit() and int(word) for word in words):
        return None
    return math.ceil(int(words[0]) / int(words[1]))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
