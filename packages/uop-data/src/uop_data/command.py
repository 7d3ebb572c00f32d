"""Download a data set or a file, verify it, and print where it is kept.

examples:
  uop fetch mnist
  uop fetch https://example.org/weights.bin --sha256 "$(cat weights.sha256)"
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from uop_data.datasets import mnist_files, shakespeare_files
from uop_data.fetcher import fetch

_NAMED = {"mnist": mnist_files, "shakespeare": shakespeare_files}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", metavar="NAME|URL", help=f"{', '.join(_NAMED)}, or a URL")
    parser.add_argument("--sha256", metavar="HEX", help="the file's hash; required with a URL")
    parser.add_argument("--size", type=int, metavar="BYTES", help="drop any longer body at once")
    parser.add_argument(
        "--mirror", action="append", default=[], metavar="URL", help="another URL of the same file"
    )


def run(args: argparse.Namespace) -> int:
    try:
        paths = _files(args)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(*paths, sep="\n")
    return 0


def _files(args: argparse.Namespace) -> list[Path]:
    if args.what in _NAMED:
        if args.sha256 or args.mirror or args.size is not None:
            raise ValueError(f"--sha256, --size and --mirror go with a URL, not with {args.what}")
        return _NAMED[args.what]()
    if "://" not in args.what:
        raise ValueError(f"no data set {args.what!r}: expected {', '.join(_NAMED)} or a URL")
    if args.sha256 is None:
        raise ValueError("a URL needs --sha256: nothing is kept that cannot be verified")
    return [fetch(args.what, args.sha256, size=args.size, mirrors=args.mirror)]


def main(argv: Sequence[str] | None = None) -> int:
    """`python -m uop_data`, which is `uop fetch` for those who have this package alone."""
    program = "python -m uop_data"
    parser = argparse.ArgumentParser(
        program,
        description=(__doc__ or "").replace("uop fetch", program),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_arguments(parser)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        return run(parser.parse_args(words[1:] if words[:1] == ["fetch"] else words))
    except KeyboardInterrupt:
        return 130
