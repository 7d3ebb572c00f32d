"""The scaffolder behind `uop lab new`: a skeleton, its task sheet and its tests, as a package."""

from __future__ import annotations

import keyword
import re
import sys
import textwrap
from pathlib import Path
from string import Template

from uop_ir.course.grader.levels import brief_of, choose_levels
from uop_ir.course.lab.workflow import workflow_fields
from uop_ir.errors import UopError

__all__ = ["scaffold"]

# What each skeleton calls its stage.
FUNCTIONS = {
    "autodiff": "gradients",
    "expander": "expand",
    "simplifier": "simplify",
    "kernelizer": "kernelize",
    "scheduler": "schedule",
    "renderer": "render",
    "runtime": "load",
}
_TAKEN = {*sys.stdlib_module_names, "default", "numpy", "pytest", "test_steps", "uop"}


def scaffold(kind: str, folder: Path, name: str) -> None:
    """Write the lab for a stage. `name` is that of the package, its module and its entry point."""
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name):
        raise UopError(f"--name {name!r}: expected a module's name in lower case, like my_{kind}")
    if name in _TAKEN or name.startswith("uop_"):
        raise UopError(f"--name {name!r} is taken by Python or by uop; try my_{kind}")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UopError(f"{folder} is in the way; name a folder that is new, or empty")
    levels = choose_levels(kind)
    steps = [f"### {step}. {level.name}\n\n{_wrapped(level.task)}" for step, level in levels]
    fields = {
        "kind": kind,
        "name": name,
        "variable": f"UOP_{kind.upper()}",
        "function": FUNCTIONS[kind],
        "brief": brief_of(kind),
        "nodes": "" if kind == "scheduler" else _template("nodes.md"),  # it builds none
        "steps": "\n\n".join(steps),
        "levels": "".join(f'    "{level.name}",\n' for _, level in levels),
        **workflow_fields(kind, f"{name}:{FUNCTIONS[kind]}", levels),
    }
    files = {
        f"{name}.py": f"{kind}.py",
        "README.md": "README.md",
        "pyproject.toml": "pyproject.toml",
        "tests/test_steps.py": "test_steps.py",
        ".gitignore": "gitignore",
        ".github/workflows/classroom.yml": "classroom.yml",
    }
    for file, source in files.items():
        text = Template(_template(source)).substitute(fields)
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text, encoding="utf-8")


def _template(name: str) -> str:
    return (Path(__file__).parent / "templates" / f"{name}.in").read_text(encoding="utf-8")


def _wrapped(text: str) -> str:
    """Lines of 100 columns that break no span of code."""
    glued = re.sub("`[^`]*`", lambda code: code[0].replace(" ", "\0"), text)
    lines = textwrap.fill(glued, 100, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\0", " ")
