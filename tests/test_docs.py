"""The manual is true: its code runs, its links lead somewhere, and its lists are whole.

A page whose examples need more than running, such as the tour, has a test beside its subject's.
"""

import re
from pathlib import Path

import pytest

from uop_ir import cli
from uop_ir.swap.config import KINDS
from uop_tensor import Tensor

ROOT = Path(__file__).resolve().parent.parent
RUN_HERE = [
    "README.md",
    *(f"docs/{name}.md" for name in ("tensor", "from-pytorch", "nn", "numerics", "settings")),
    "docs/loops.md",
    "docs/onnx.md",
    *(
        f"packages/uop-{name}/README.md"
        for name in ("data", "kernelize", "onnx", "render-c", "tensor")
    ),
]


def read(page):
    return (ROOT / page).read_text("utf-8")


@pytest.mark.parametrize("page", RUN_HERE)
def test_examples_run(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", read(page), re.S)
    assert blocks
    monkeypatch.chdir(tmp_path)
    Tensor.manual_seed(0)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "example"})


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"(?m)^#+ (.*)", read(target))
    return anchor in [re.sub(r"[^\w -]", "", words).lower().replace(" ", "-") for words in headings]


def test_no_link_is_dead():
    patterns = ("*.md", "docs/*.md", "packages/*/*.md", "examples/*/*.md")
    pages = [page for pattern in patterns for page in ROOT.glob(pattern)]
    links = [(p, link) for p in pages for link in re.findall(r"\]\((?!http)(\S+?)\)", read(p))]
    assert links
    assert [f"{p.name}: {link}" for p, link in links if not leads_somewhere(p, link)] == []


def test_the_index_lists_every_page():
    listed = {"README.md", *re.findall(r"\(([\w-]+\.md)\)", read("docs/README.md"))}
    assert {page.name for page in ROOT.glob("docs/*.md")} <= listed


def test_the_settings_page_lists_every_variable():
    source = "".join(map(read, ROOT.glob("packages/*/src/**/*.py")))
    names = (*KINDS, "numerics", "opt", "threads", "debug", "fuse_reduce", "detect_anomaly")
    used = {*re.findall(r'environ\.get\("(UOP_\w+)"', source), *(f"UOP_{n.upper()}" for n in names)}
    assert set(re.findall(r"(?m)^\| `(UOP_\w+)` \|", read("docs/settings.md"))) == used


def test_the_tensor_reference_is_complete():
    code = re.findall(r"`([^`\n]+)`", read("docs/tensor.md"))
    named = set(re.findall(r"\w+", " ".join(code)))
    assert {name for name in dir(Tensor) if not name.startswith("_")} - named == set()


@pytest.mark.parametrize("verb", [*cli._verbs(), "lab new", "check cli", "check renderer"])
def test_every_help_has_an_example(verb, capsys):
    assert cli.main([*verb.split(), "--help"]) == 0
    assert f"uop {verb}" in re.split(r"(?m)^examples?:", capsys.readouterr().out)[1]
