"""Settings for every test: caches stay out of the home folder, and data comes from ../shared."""

import os
import signal
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parent
MNIST = ROOT.parent / "shared" / "data" / "mnist"

# A job in a shell's background starts with Ctrl-C ignored, and its children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# One cache for all runs and all Pythons, so that each kernel is compiled once.
os.environ.setdefault("UOP_CACHE", str(ROOT / ".tox" / "cache"))
if MNIST.is_dir():
    os.environ.setdefault("UOP_DATA_MIRROR", str(MNIST))

# These files check what the compiler computes, and lean on nothing that changes between Pythons,
# such as bytecode, reference counts, signals or argparse. So tox does not repeat them under each.
# The random programs and the Tensor fuzzer are left out, to take every Python through every stage.
ARITHMETIC = """
    autodiff expander fault_checks index_arithmetic interpret_* labelled_loops* lower_loops
    lowering math_accuracy prefixes simplifier thread_overlap
    chosen_schedules convolutions fusion schedules tuned_schedules compiler_effort
    c_elementwise c_fast_math c_loops c_portable
    nn_layers nn_recurrent sizes sizes_rules tensor_dtypes tensor_lookups tensor_numerics
    tensor_ops tensor_published tensor_random tensor_scan tensor_shapes
    large_sizes narrow_integers integer_products masked_attention sum_orders
    definitions example_configs export_sizes uir_cases uir_compiled
""".split()  # noqa: SIM905


def pytest_itemcollected(item):
    if any(fnmatch(item.path.stem, f"test_{name}") for name in ARITHMETIC):
        item.add_marker("arithmetic")
