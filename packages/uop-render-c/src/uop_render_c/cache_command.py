"""Show or empty the cache of compiled kernels.

Downloaded data is kept apart, and `clear` leaves it alone.

examples:
    uop cache info
    uop cache clear
"""

from __future__ import annotations

import argparse

from uop_ir import UopError
from uop_render_c.runtime import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("info", "clear"), help="what to do")


def run(args: argparse.Namespace) -> int:
    folder = cache.location()
    sizes = [status.st_size for _, status in cache.entries(folder)]
    if args.action == "info":
        print(f"folder:    {folder}")
        print(f"libraries: {len(sizes)}")
        print(f"size:      {sum(sizes) / 2**20:.1f} MB of {cache.size_limit() >> 20} MB")
        return 0
    cache.clear(folder)
    if left := cache.entries(folder):
        raise UopError(f"{len(left)} libraries in {folder} could not be removed; is it read-only?")
    print(f"removed {len(sizes)} libraries ({sum(sizes) / 2**20:.1f} MB) from {folder}")
    return 0
