"""What `uop check` and `uop grade` have in common on their command lines."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

from uop_ir.errors import UopError

TIMEOUT_HELP = "of processor time, for one case (default: 10)"
MEMORY_HELP = "for a stage and all that it starts (default: 2048)"


def count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise argparse.ArgumentTypeError(f"expected a whole number, found {text!r}")
    return int(text)


def seconds(text: str) -> float:
    return _positive(text, "seconds")


def megabytes(text: str) -> float:
    return _positive(text, "megabytes")


def _positive(text: str, unit: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e6:
        raise argparse.ArgumentTypeError(f"expected a positive number of {unit}, found {text!r}")
    return number


def check_output(file: str | Path | None) -> None:
    """Refuse a file that cannot be written now, and not after all the grading."""
    if file and (Path(file).is_dir() or not Path(file).parent.is_dir()):
        raise UopError(f"cannot write {file}: name a file in a folder that exists")
