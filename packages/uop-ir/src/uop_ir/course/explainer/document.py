"""The files of `page/` and a report, as one HTML file.

The report goes in as JSON, and the scripts put text on the page only as text. A content security
policy lets the browser run those scripts alone, and fetch nothing.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

_SCRIPTS = ("common", "layout", "graph", "kernels", "python", "roofline", "code", "main")


def write_page(path: Path, title: str, report: Mapping[str, Any]) -> None:
    style, script = _read("page.css"), "\n".join(_read(f"{name}.js") for name in _SCRIPTS)
    text = Template(_read("page.html")).substitute(
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
        title=html.escape(title),
        style=style,
        script=script,
        # With no "<", nothing in the data can end its element.
        report=json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"),
    )
    path.write_bytes(text.encode(errors="replace"))


def _read(name: str) -> str:
    return (resources.files("uop_ir.course.explainer") / "page" / name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
