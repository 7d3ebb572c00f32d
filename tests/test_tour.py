"""The code of the two tours runs, and prints what the pages say that it does."""

import re
from pathlib import Path

import pytest

from uop_render_c import cpu

DOCS = Path(__file__).resolve().parents[1] / "docs"


@pytest.mark.parametrize("page", ["tour.md", "kernelizer.md"])
@pytest.mark.parametrize("narrow", [False, True], ids=["this machine", "16-byte vectors"])
def test_each_block_prints_what_is_shown(page, narrow, capsys, monkeypatch):
    if narrow:
        monkeypatch.setattr(cpu, "vector_unit", lambda: (16, 16))
    text = (DOCS / page).read_text("utf-8")
    blocks = re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", text, re.S)
    assert sum(bool(shown) for _, shown in blocks) == text.count("```text") > 0
    names = {}
    for code, shown in blocks:
        exec(code, names)
        assert capsys.readouterr().out.rstrip() == shown.rstrip(), code
