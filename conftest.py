"""Settings for every test: caches stay out of the home folder, and data comes from ../shared."""

import os
import signal
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MNIST = ROOT.parent / "shared" / "data" / "mnist"

# A job in a shell's background starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# One cache for all runs and all Pythons, so that each kernel is compiled once.
os.environ.setdefault("UOP_CACHE", str(ROOT / ".tox" / "cache"))
if MNIST.is_dir():
    os.environ.setdefault("UOP_DATA_MIRROR", str(MNIST))
