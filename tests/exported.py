"""Building and running exported folders, for the tests of export."""

import re
import shutil
import subprocess

import numpy as np
import pytest

STRICT = ["-O2", "-Wall", "-Wextra", "-Werror"]
ARM = "aarch64-linux-gnu-gcc"


def build(folder, compiler="cc", *flags):
    """The command that runs a folder's program, once it is built with no other flags than these."""
    tools = [compiler, *["qemu-aarch64"] * (compiler == ARM)]
    if not all(map(shutil.which, tools)):
        pytest.skip(f"needs {' and '.join(tools)}")
    sources = sorted(path.name for path in folder.glob("*.c"))
    flags = [*STRICT, *flags, *["-static"] * (compiler == ARM)]
    subprocess.run([compiler, *flags, *sources, "-lm", "-o", "demo"], cwd=folder, check=True)
    return [*tools[1:], "./demo"]


def call(folder, command, calls, *flags):
    """The raw results of the demo, given the arrays of each call."""
    (folder / "in").write_bytes(b"".join(x.tobytes() for arrays in calls for x in arrays))
    subprocess.run([*command, "-i", "in", "-o", "out", *flags], cwd=folder, check=True)
    return (folder / "out").read_bytes()


def weights_of(folder, name, file):
    """A weights file as a record, laid out by what the header says."""
    types = {"float": "f4", "double": "f8", "int32_t": "i4", "int64_t": "i8", "uint8_t": "u1"}
    struct = (folder / f"{name}.h").read_text().split("_TAG */\n")[1].split("}")[0]
    fields = re.findall(r"^  (\w+) (\w+)\[?(\d*)", struct, re.M)
    layout = [("tag", "u8"), *((word, types[kind], (int(n or 1),)) for kind, word, n in fields)]
    (record,) = np.fromfile(folder / file, layout)
    return record
