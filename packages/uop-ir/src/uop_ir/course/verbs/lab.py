"""Start a lab: a package in which you write one stage of the compiler.

It has a skeleton, a task sheet in steps (README.md), and a test for each step.

example:
    uop lab new expander my-expander
    pip install -e my-expander
    uop check expander my_expander
"""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path

from uop_ir.swap.config import KINDS

_HANDOUT = """\
Write what students install: this very installation of uop as wheels, with no lab's solution.

example:
    uop lab handout my-expander/handout --docs docs
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, prog="uop lab")
    add = actions.add_parser(
        "new",
        help="write a new lab package",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument
    add("kind", choices=KINDS, metavar="STAGE", help=", ".join(KINDS))
    add("folder", type=Path, metavar="DIR", help="a folder that is new, or empty")
    add("--name", help="what the package, its module and its stage are called (default: my_STAGE)")
    add = actions.add_parser(
        "handout",
        help="write what students install",
        description=_HANDOUT,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    ).add_argument
    add("folder", type=Path, metavar="DIR", help="a folder that is new, or empty")
    add("--docs", type=Path, metavar="DIR", help="also copy this folder: uop's docs/")


def run(args: argparse.Namespace) -> int:
    return _handout(args) if args.action == "handout" else _new(args)


def _handout(args: argparse.Namespace) -> int:
    from uop_ir.course.classroom.handout import write_handout

    wheels = write_handout(args.folder, args.docs)
    print(f"Wrote {len(wheels)} wheels. {args.folder / 'README.md'} says how to install them.")
    return 0


def _new(args: argparse.Namespace) -> int:
    from uop_ir.course.lab import scaffold

    name = args.name or f"my_{args.kind}"
    scaffold(args.kind, args.folder, name)
    print(
        f"Read {args.folder / 'README.md'}, and write your {args.kind} in "
        f"{args.folder / name}.py. To begin:\n\n"
        f"    pip install -e {shlex.quote(str(args.folder.absolute()))}\n"
        f"    uop check {args.kind} {name}"
    )
    return 0
