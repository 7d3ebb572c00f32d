"""From a shaped graph to a `Plan`: fuse, rangeify, schedule loops, plan memory."""

from uop_kernelize.cpu.choose.scheduler import candidates, schedule
from uop_kernelize.cpu.schedules import Loops, Partials, Passes, Schedule, Squares, Tiles
from uop_kernelize.cpu.work import Work
from uop_kernelize.pipeline import kernelize

__all__ = [
    "Loops",
    "Partials",
    "Passes",
    "Schedule",
    "Squares",
    "Tiles",
    "Work",
    "candidates",
    "kernelize",
    "schedule",
]
