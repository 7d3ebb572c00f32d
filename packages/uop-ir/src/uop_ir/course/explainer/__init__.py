"""One web page that shows what the compiler did with each program that ran.

    recorder   notes and times each program as it is about to run
    report     turns one of those into plain data: `graphs`, `lines`, `listings` and `rewrites`
               give parts
    roofs      measures the machine, for the roofline
    document   puts the data and the files of `page/` into one file

All drawing is the page's own, so nothing here writes HTML around a user's text.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from uop_ir.course.explainer.document import write_page
from uop_ir.course.explainer.recorder import Recorder
from uop_ir.course.explainer.report import report
from uop_ir.driver.compiled import OBSERVERS
from uop_ir.swap.config import EXPLAINING

__all__ = ["explain"]


@contextmanager
def explain(path: str | os.PathLike[str], *, title: str | None = None) -> Iterator[None]:
    """Write to `path` a page about each compiled program that runs inside a `with` block.

        with uop_ir.explain("step.html"):
            train_step(images, labels).item()

    That includes programs compiled earlier, and those run by other threads. A `jit`
    function is traced once more, to learn its lines. Results are not changed. The page is
    written however the block ends.
    """
    with recording(path, Path(path).stem if title is None else title):
        yield


@contextmanager
def recording(path: str | os.PathLike[str], title: str) -> Iterator[Recorder]:
    target, recorder = _writable(path), Recorder()
    OBSERVERS.append(recorder)
    EXPLAINING.append(recorder)
    try:
        yield recorder
    finally:
        EXPLAINING.remove(recorder)
        OBSERVERS.remove(recorder)
        write_page(target, title, report(recorder))


def _writable(path: str | os.PathLike[str]) -> Path:
    """`path`, safe from a change of folder. A bad one is refused before any work is done."""
    target = Path(path).absolute()
    if target.is_dir():
        problem = errno.EISDIR
    elif not target.parent.is_dir():
        problem = errno.ENOENT
    elif not os.access(target if target.exists() else target.parent, os.W_OK):
        problem = errno.EACCES
    else:
        return target
    raise OSError(problem, os.strerror(problem), os.fspath(path))
