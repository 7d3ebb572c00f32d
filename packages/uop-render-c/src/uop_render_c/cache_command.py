"""Show or empty the cache of compiled plans and kernels.

Downloaded data is kept apart, and `clear` leaves it alone.

examples:
    uop cache info
    uop cache clear
"""

from __future__ import annotations

import argparse
from collections import Counter

from uop_ir import DiskCache, UopError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="what to do")


def run(args: argparse.Namespace) -> int:
    cache = DiskCache.current()
    entries = cache.entries()
    counts = Counter(path.suffix for path, _ in entries)
    size = f"{sum(status.st_size for _, status in entries) / 2**20:.1f} MB"
    if args.action == "info":
        print(f"folder:    {cache.folder}")
        print(f"libraries: {counts['.so']}")
        print(f"plans:     {counts['.plan']}")
        print(f"kernels:   {counts['.part']}")
        print(f"size:      {size} of {cache.limit >> 20} MB")
        return 0
    cache.clear()
    if left := cache.entries():
        raise UopError(
            f"{len(left)} files in {cache.folder} could not be removed; is it read-only?"
        )
    removed = f"{counts['.so']} libraries, {counts['.plan']} plans and {counts['.part']} kernels"
    print(f"removed {removed} ({size}) from {cache.folder}")
    return 0
