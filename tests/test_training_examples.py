"""The training examples run and learn. The long ones are cut short here."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
pytestmark = pytest.mark.slow


@pytest.fixture
def figure(monkeypatch, capsys):
    """Run an example, and give the number that it prints after `label`."""

    def run(command, label, mirror=DATA / "mnist"):
        monkeypatch.setenv("UOP_DATA_MIRROR", str(mirror))
        monkeypatch.setattr(sys, "argv", command.split())
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
        return float(re.search(rf"{label} ([\d.]+)", capsys.readouterr().out)[1])

    return run


@needs_data
def test_mlp(figure):
    assert figure("mnist_mlp.py", "test accuracy") == pytest.approx(94.06, abs=0.15)


def test_cnn(figure):
    assert figure("mnist_cnn.py --data sample --steps 100", "test accuracy") > 90


@needs_data
def test_character_gpt(figure):
    # Knowing how common each character is gives 3.3.
    assert (
        figure("char_gpt.py --layers 1 --steps 60 --characters 20", "validation loss", DATA) < 2.8
    )
