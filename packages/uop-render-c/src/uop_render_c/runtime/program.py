"""The runtime stage: C source to a `Program`.

It takes any source that defines `uop_run` as in `c/abi.h`, or only the table that ours would walk.
A run is one call into `c/launch.c`, which checks the arrays, lets go of the GIL and lends the
source the thread pool.

Temporaries and scratch lie in an arena. Each Python thread has one, which all programs share, so
its pages are already mapped and often in cache. A run that stops before the last kernel takes the
arena with it, and gives it back when it is finished.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uop_ir import Context, Plan, Program, StageError
from uop_render_c.abi import ALIGNMENT, MOST_THREADS, ArenaLayout, fixed_source, size_in_bytes
from uop_render_c.runtime import cache

# An arena over this size is let go after so many runs in a row that needed under a quarter of it.
LARGE_ARENA_BYTES = 64 << 20
WASTEFUL_RUNS = 256

_NO_MEMORY, _UNFIT_BUFFER = -2, -3  # as in abi.h and launch.c

# The fields of `struct python` in launch.c.
_PYTHON_API = """
    PyTuple_GetItem PyObject_GetBuffer PyBuffer_Release PyEval_SaveThread PyEval_RestoreThread
    PyObject_GetAttr PyObject_RichCompareBool Py_DecRef PyLong_AsLongLong PyLong_FromLongLong
    PyErr_Occurred
"""
_DTYPE = "dtype"


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`. It must outlive the functions that are made from it."""

    _fields_ = (
        *(("name", ctypes.c_char_p), ("function", ctypes.c_void_p)),
        *(("flags", ctypes.c_int), ("doc", ctypes.c_char_p)),
    )


_METH_FASTCALL = 0x80
_METHODS: list[_MethodDefinition] = []


class _Arena:
    def __init__(self, size: int) -> None:
        try:
            self.memory = np.empty(size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError):
            raise MemoryError(f"cannot allocate {size:,} bytes for temporaries") from None
        self.size, self.wasteful_runs = size, 0
        self.address = -(-self.memory.ctypes.data // ALIGNMENT) * ALIGNMENT


class _Holder(threading.local):
    arena: _Arena | None = None


_SHARED = _Holder()


def _shared_arena(size: int) -> _Arena:
    arena = _SHARED.arena
    if arena is not None and arena.size >= size:
        if arena.size <= LARGE_ARENA_BYTES:
            return arena
        arena.wasteful_runs = arena.wasteful_runs + 1 if arena.size > 4 * size else 0
        if arena.wasteful_runs < WASTEFUL_RUNS:
            return arena
    arena = _SHARED.arena = None  # free the old one first
    arena = _SHARED.arena = _Arena(size)
    return arena


def _address(thing: Any) -> int:
    return ctypes.cast(thing, ctypes.c_void_p).value or 0


def _launcher_source() -> str:
    return "\n".join(map(fixed_source, ("abi.h", "pool.c", "run.h", "launch.c")))


@functools.cache
def _launcher() -> Callable[[int], Callable[..., int]]:
    """A maker of `uop_launch` for the program at an address.

    The library holds the pool, so it is never closed.
    """
    library = cache.library(_launcher_source())
    fields: list[Any] = [_address(ctypes.pythonapi[name]) for name in _PYTHON_API.split()]
    fields.append(id(_DTYPE))
    (ctypes.c_void_p * len(fields)).in_dll(library, "uop_python")[:] = fields
    method = _MethodDefinition(b"uop_launch", _address(library.uop_launch), _METH_FASTCALL, None)
    pointer, thing = ctypes.c_void_p, ctypes.py_object
    new = ctypes.PYFUNCTYPE(thing, pointer, thing, pointer)(("PyCFunction_NewEx", ctypes.pythonapi))
    _METHODS.append(method)
    return lambda program: new(ctypes.addressof(method), program, None)


def preparing_launcher() -> contextlib.AbstractContextManager[None]:
    """On an empty cache, the pool compiles alongside the first plan rather than after it."""
    if _launcher.cache_info().currsize:
        return contextlib.nullcontext()
    return cache.building_meanwhile(_launcher_source())


class _Handle(weakref.ref[Any]):
    """A weak reference to a program, which ctypes takes for the handle of its library.

    `dlclose` can then be the reference's callback. Ctrl-C would be lost in one written in Python.
    """

    _as_parameter_: ctypes.c_void_p


_HANDLES: set[_Handle] = set()


@functools.cache
def _dlclose() -> Any:
    """Looked up when first needed, since Windows has none and must be able to import this."""
    return ctypes.CDLL(None).dlclose


def _unload_with(program: object, library: ctypes.CDLL) -> None:
    _HANDLES.difference_update([handle for handle in list(_HANDLES) if handle() is None])
    handle = _Handle(program, _dlclose())
    handle._as_parameter_ = ctypes.c_void_p(library._handle)
    _HANDLES.add(handle)


class _LoadedProgram:
    """A plan's library, which stays loaded for as long as this object lives."""

    def __init__(self, plan: Plan, library: ctypes.CDLL, threads: int) -> None:
        _unload_with(self, library)
        run, table = (getattr(library, name, None) for name in ("uop_run", "uop_table"))
        if run is None and table is None:
            raise StageError("the renderer's source defines no `uop_run`, which this runtime calls")
        self._kernels, self._paused = len(plan.kernels), _Holder()
        self._given = [storage for storage in plan.buffers if storage.slot is not None]
        self._dtypes = tuple(storage.dtype.numpy for storage in self._given)
        self._written = {kernel.args[k] for kernel in plan.kernels for k in kernel.written}

        scratch = 0
        if hasattr(library, "uop_scratch_bytes"):
            scratch = ctypes.c_int64.in_dll(library, "uop_scratch_bytes").value
        given = len(self._given)
        layout = ArenaLayout.of(plan.buffers[given:], scratch, threads)
        self._bytes, offsets = layout.size, [0] * given + layout.offsets

        rows: list[int] = []
        for k, storage in enumerate(plan.buffers):
            written = k in self._written if k < given else storage.zeroed
            dtype = id(self._dtypes[k]) if k < given else 0
            rows += size_in_bytes(storage), storage.dtype.itemsize, offsets[k], written, dtype
        self._buffers = (ctypes.c_int64 * len(rows))(*rows)
        pointers = map(_address, (run, table, self._buffers))
        counts = (given, len(plan.buffers), threads)
        fields = (*pointers, *counts, layout.scratch_offset, layout.scratch_stride)
        self._program = (ctypes.c_int64 * len(fields))(*fields)  # struct program
        self._launch = _launcher()(ctypes.addressof(self._program))

    def run(self, buffers: Sequence[NDArray[Any]], start: int = 0, stop: int | None = None) -> int:
        """Run `plan.kernels[start:stop]`. Returns the lowest failed check's code, or -1."""
        arrays = tuple(buffers)
        if start or stop is not None:
            start, stop, _ = slice(start, stop).indices(self._kernels)
        else:
            stop = self._kernels
        paused = self._paused.arena
        arena = paused or _shared_arena(self._bytes)
        result = _UNFIT_BUFFER
        try:
            if len(arrays) == len(self._dtypes):
                result = self._launch(arrays, arena.address, start, stop)
        except (AttributeError, BufferError, TypeError, ValueError):
            pass  # not an array, or not a contiguous one
        if result < -1:
            raise MemoryError("out of memory") if result == _NO_MEMORY else self._misfit(arrays)
        if stop < self._kernels:
            self._paused.arena = arena
            if _SHARED.arena is arena:
                _SHARED.arena = None
        elif paused:
            self._paused.arena = None
            if _SHARED.arena is None or _SHARED.arena.size <= arena.size:
                _SHARED.arena = arena
        return result

    def _misfit(self, arrays: Sequence[Any]) -> ValueError:
        """Why the launcher refused these arrays."""
        if len(arrays) != len(self._given):
            return ValueError(f"expected {len(self._given)} buffers, found {len(arrays)}")
        for k, (array, storage) in enumerate(zip(arrays, self._given, strict=True)):
            if not isinstance(array, np.ndarray):
                found = f"a {type(array).__name__}"
            elif (array.dtype, array.size) != (self._dtypes[k], storage.size):
                found = f"{array.size} of {array.dtype}"
            elif not (array.flags.c_contiguous and array.flags.aligned):
                found = "one that is not contiguous and aligned"
            elif k in self._written and not array.flags.writeable:
                found = "a read-only one, though the program writes to it"
            else:
                continue
            expected = f"an array of {storage.size} {storage.dtype}"
            return ValueError(f"buffer in slot {storage.slot}: expected {expected}, found {found}")
        return ValueError("the buffers do not fit the plan")


def load(plan: Plan, source: str, context: Context, /) -> Program:
    """Compile `source`, or find it in the cache, and make it ready to run on `context.threads`."""
    threads = min(max(context.threads, 1), MOST_THREADS)
    with preparing_launcher():
        library = cache.library(source)
    return _LoadedProgram(plan, library, threads)
