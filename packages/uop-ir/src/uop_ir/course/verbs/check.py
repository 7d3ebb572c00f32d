"""Grade a stage, or a whole compiler, against the interpreter.

A stage is graded in levels, one for each step of its lab: fixed cases, then seeded random programs.
A level's first failure is shrunk to a small .uir file. Exits with 0 if all pass, and 1 if not.

examples:
    uop check kernelizer
    uop check expander my_lab:expand --level exp2
    uop check expander my_lab:expand --case uop-failures/expander-exp2.uir
    uop check expander my_lab:expand --own-work
    uop check cli --command ./my-compiler cases/ --junit results.xml
"""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from uop_ir.course.verbs import flags
from uop_ir.course.verbs.flags import count
from uop_ir.errors import UopError
from uop_ir.swap.config import KINDS

if TYPE_CHECKING:
    from uop_ir.course.grader.report import LevelResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True, metavar="STAGE", prog="uop check")
    for kind in KINDS:
        summary = f"grade a stage that stands in for our {kind}"
        add = _subcommand(kinds, kind, summary, f"my_{kind} --level 1").add_argument
        add(
            "spec",
            nargs="?",
            metavar="MODULE:ATTRIBUTE",
            help=f"or a registered name (default: ours, unless UOP_{kind.upper()} is set)",
        )
        add("--level", action="append", help="only this level, by name or number; may be repeated")
        add("--case", type=Path, metavar="FILE", help="only this .uir program")
        add(
            "--random",
            type=count,
            metavar="N",
            help="how many random programs each level has",
        )
        add("--memory", type=flags.megabytes, metavar="MB", help=flags.MEMORY_HELP)
        add("--own-work", action="store_true", help="fail a stage that calls ours")
    summary = "run .uir cases against a compiler in any language"
    add = _subcommand(kinds, "cli", summary, "--command ./my-compiler cases/").add_argument
    add("--command", required=True, metavar="CMD", help="it is run as CMD run|simplify|render FILE")
    add("paths", nargs="*", type=Path, metavar="DIR", help="a folder of cases, or one .uir file")
    add(
        "--jobs",
        type=count,
        default=0,
        metavar="N",
        help="cases at once (default: the cores)",
    )


def _subcommand(
    kinds: argparse._SubParsersAction[argparse.ArgumentParser], name: str, summary: str, usual: str
) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        name,
        help=summary,
        description=f"{summary.capitalize()}.\n\nexample:\n    uop check {name} {usual}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--seed", type=int, default=0, help="for the random programs and inputs (default: 0)")
    add("--timeout", type=flags.seconds, metavar="SECONDS", help=flags.TIMEOUT_HELP)
    add(
        "--out",
        type=Path,
        default=Path("uop-failures"),
        metavar="DIR",
        help="where reproducers go (default: uop-failures)",
    )
    add(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="write the results as JSON; with no FILE, print that and nothing else",
    )
    add("--junit", metavar="FILE", help="write the results as JUnit XML")
    return parser


def run(args: argparse.Namespace) -> int:
    from uop_ir.course.grader.report import Report

    _reclaim_from_json(args)
    for file in (args.json, args.junit):
        flags.check_output(file)
    subject, results = _compiler(args) if args.kind == "cli" else _stage(args)
    report, quiet = Report(args.kind, subject, args.seed), "-" in (args.json, args.junit)
    if not quiet:
        print(f"{args.kind} {subject}, seed {args.seed}\n", flush=True)
    for result in results:
        report.levels.append(result)
        if not quiet:
            print(result, flush=True)
    if not quiet:
        print(f"\n{report.details()}")
    for file, text in ((args.json, report.json() + "\n"), (args.junit, report.junit())):
        if file == "-":
            sys.stdout.write(text)
        elif file:
            Path(file).write_text(text, encoding="utf-8")
    return 0 if report.ok else 1


def _reclaim_from_json(args: argparse.Namespace) -> None:
    """In `--json my_lab:expand` and `--json cases/`, the word is what to grade, and not a file."""
    if args.json in (None, "-"):
        return
    if args.kind == "cli":
        if Path(args.json).is_dir() or args.json.endswith(".uir"):
            args.paths, args.json = [Path(args.json), *args.paths], "-"
    elif args.spec is None and re.fullmatch(r"[\w.]+:[\w.]+|[\w-]+", args.json):
        args.spec, args.json = args.json, "-"


def _stage(args: argparse.Namespace) -> tuple[str, Iterator[LevelResult]]:
    from uop_ir import options, stage_name
    from uop_ir.course.grader.grading import Grader
    from uop_ir.course.grader.levels import choose_levels
    from uop_ir.course.grader.worker import Terms, Worker

    with options(**{args.kind: args.spec}):
        spec = stage_name(args.kind)
    terms = Terms(args.timeout or Terms.seconds, args.memory or Terms.megabytes, args.own_work)
    grader = Grader(Worker(args.kind, spec, terms), args.out, args.seed, args.random)
    if args.case:
        return spec, grader.repeat(args.case)
    return spec, grader.grade(choose_levels(args.kind, args.level))


def _compiler(args: argparse.Namespace) -> tuple[str, Iterator[LevelResult]]:
    from uop_ir.course.grader.foreign import Compiler

    if not args.paths:
        raise UopError("expected a folder of .uir cases after the flags, found none")
    compiler = Compiler(args.command, args.out, args.timeout, args.seed)
    return args.command, compiler.grade(args.paths, args.jobs)
