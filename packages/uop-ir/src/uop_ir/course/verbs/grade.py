"""Mark a class: grade a folder of submissions into a table.

Each entry of the folder is one student's: a lab's folder, a .py file or an archive. It is graded as
by `uop check --own-work`, in a copy of its own, and a level that passes earns its points. The exit
status is 0 whatever the marks are.

examples:
    uop grade expander submissions/ --seed 4242 --csv grades.csv
    uop grade expander submissions/ --hidden cases/ --points sin=3,hidden=5 --feedback feedback/
    uop grade expander /autograder/submission --gradescope /autograder/results/results.json
"""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from uop_ir.course.verbs import flags
from uop_ir.errors import UopError
from uop_ir.swap.config import KINDS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("kind", choices=KINDS, metavar="STAGE", help=", ".join(KINDS))
    add("folder", type=Path, metavar="DIR", help="the submissions")
    add("--csv", type=Path, metavar="FILE", help="where the table goes (default: grades.csv)")
    add("--feedback", type=Path, metavar="DIR", help="write a report for each student here")
    add(
        "--gradescope",
        type=Path,
        metavar="FILE",
        help="DIR is one submission: write Gradescope's results.json, in place of a table",
    )
    add(
        "--points",
        type=_points,
        action="extend",
        default=[],
        metavar="LEVEL=N,...",
        help="what levels are worth, by name or number (default: 1 each)",
    )
    add("--hidden", type=Path, metavar="DIR", help="your own .uir cases, as further levels")
    add("--level", action="append", help="only this level of the lab; may be repeated")
    add("--seed", type=int, default=0, help="for the random programs (default: 0, as students')")
    add("--random", type=flags.count, metavar="N", help="how many random programs each level has")
    add("--timeout", type=flags.seconds, metavar="SECONDS", help=flags.TIMEOUT_HELP)
    add("--memory", type=flags.megabytes, metavar="MB", help=flags.MEMORY_HELP)
    add(
        "--own-work",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="fail a stage that calls ours (default: yes)",
    )
    add("--jobs", type=flags.count, default=1, metavar="N", help="submissions at once (default: 1)")


def _points(text: str) -> list[tuple[str, float]]:
    found = [re.fullmatch(r"\s*(.+?)\s*=\s*([0-9]*\.?[0-9]+)\s*", x) for x in text.split(",")]
    if not all(found):
        raise argparse.ArgumentTypeError(f"expected points like floor=2,sin=0.5, found {text!r}")
    return [(x[1], float(x[2])) for x in found if x]


def run(args: argparse.Namespace) -> int:
    from uop_ir.course.classroom import results
    from uop_ir.course.classroom.marking import Marker
    from uop_ir.course.classroom.scheme import marking_scheme
    from uop_ir.course.classroom.submissions import Submission, submissions_in
    from uop_ir.course.grader.worker import Terms

    table = args.csv or (None if args.gradescope else Path("grades.csv"))
    flags.check_output(table)
    flags.check_output(args.gradescope)
    if not args.folder.is_dir():
        raise UopError(f"{args.folder} is not a folder; if it is an archive, unpack it first")
    if args.gradescope:
        submissions = [Submission("submission", args.folder)]
    else:
        submissions = submissions_in(args.folder, leave_out=[table, args.feedback, args.hidden])
    if args.feedback:
        args.feedback.mkdir(parents=True, exist_ok=True)

    scheme = marking_scheme(args.kind, args.level, args.seed, args.random, args.hidden, args.points)
    terms = Terms(args.timeout or Terms.seconds, args.memory or Terms.megabytes, args.own_work)
    marker = Marker(args.kind, scheme, terms, shrinks=bool(args.feedback or args.gradescope))
    marker.try_our_stage()
    marks = []
    for mark in marker.mark_all(submissions, args.jobs):
        marks.append(mark)
        print(results.summary(mark), flush=True)
        if args.feedback:
            results.write_feedback(mark, args.feedback)
    if args.gradescope:
        results.write_gradescope(marks[0], args.gradescope)
    if table:
        results.write_table(marks, table)
        print(f"\nThe marks are in {table}.")
    return 0
