"""A solution to the runtime lab: a C compiler, `ctypes`, and one thread.

uop check runtime my_runtime:load
"""

import ctypes
import hashlib
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

from uop_ir import StageError, c_compiler

FLAGS = ["-O2", "-march=native", "-fno-math-errno", "-shared", "-fPIC", "-w"]


def load(plan, source, context):
    """The plan's source, compiled and ready to run."""
    return Program(plan, build(source, context.numerics))


def build(source, numerics):
    """A library stays loaded when its file is gone. The loader knows it by its path."""
    cc = c_compiler()
    contract = "-ffp-contract=off" if numerics == "exact" else "-ffp-contract=fast"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, hashlib.sha256((contract + source).encode()).hexdigest() + ".so")
        command = [*cc.command, *FLAGS, contract, "-x", "c", "-", "-o", path, "-lm"]
        done = subprocess.run(
            command, input=source, capture_output=True, text=True, env=cc.environment()
        )
        if done.returncode:
            raise StageError(f"the C compiler failed:\n{done.stderr}")
        return ctypes.CDLL(str(path))


class Program:
    def __init__(self, plan, library):
        self.plan, self.library, self.local = plan, library, threading.local()
        pointer, number = ctypes.c_void_p, ctypes.c_int64
        library.uop_run.argtypes = [pointer, number, number, pointer]
        library.uop_run.restype = ctypes.c_int

    def run(self, buffers, start=0, stop=None):
        """Run some of the kernels. Returns the lowest code of a failed check, or -1."""
        given = [storage for storage in self.plan.buffers if storage.slot is not None]
        for storage, array in zip(given, buffers, strict=True):
            fits = (array.dtype, array.size) == (storage.dtype.numpy, storage.size)
            if not (fits and array.flags.c_contiguous):
                raise ValueError(f"expected a contiguous array for {storage}")
        arrays = [*buffers, *self.temporaries(self.plan.buffers[len(given) :], start)]
        pointers = (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
        stop = len(self.plan.kernels) if stop is None else stop
        return self.library.uop_run(pointers, start, stop, None)

    def temporaries(self, storages, start):
        """This thread's own, which keep their contents unless a run begins."""
        if not hasattr(self.local, "arrays"):
            self.local.arrays = [np.zeros(s.size, s.dtype.numpy) for s in storages]
        for storage, array in zip(storages, self.local.arrays, strict=True):
            if storage.zeroed and start == 0:
                array.fill(0)
        return self.local.arrays
