"""The code in the pages about tensors runs, and the reference names every public attribute."""

import re
from pathlib import Path

import pytest

from uop_tensor import Tensor

ROOT = Path(__file__).resolve().parent.parent


@pytest.mark.parametrize(
    "page", ["docs/tensor.md", "docs/from-pytorch.md", "packages/uop-tensor/README.md"]
)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)
    assert blocks
    Tensor.manual_seed(0)
    exec(compile("\n".join(blocks), page, "exec"), {"__name__": "example"})


def test_the_reference_is_complete():
    code = re.findall(r"`([^`\n]+)`", (ROOT / "docs/tensor.md").read_text("utf-8"))
    named = set(re.findall(r"\w+", " ".join(code)))
    assert {name for name in dir(Tensor) if not name.startswith("_")} - named == set()
