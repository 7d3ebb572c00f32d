"""`export`: trace a function as `jit` does, and have the renderer write it out as C.

The function's tensor arguments become inputs, the tensors that it captures become weights, and
what it assigns is updated by each call. `host` turns the Python half of a step into graph too.
"""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import uop_ir
from uop_tensor.errors import ExportError
from uop_tensor.exporting.declared import Size

__all__ = ["Size", "export"]


def export(
    function: Callable[..., Any],
    /,
    *example_inputs: Any,
    path: str | os.PathLike[str],
    name: str = "model",
    numerics: Literal["exact", "fast"] | None = None,
    target: str = "c11",
    threads: int = 1,
    embed: bool = False,
    sizes: Mapping[str, Size] | None = None,
    expected: Any = None,
) -> list[Path]:
    """Write `function` into the folder `path`, as C for inputs shaped like the examples.

    It may be a model, or a whole training step. Nothing is run, and no tensor changes. `target` is
    "c11", "sse2", "neon", "avx2", "avx512" or "native". With `embed`, the weights are also compiled
    in. Returns the files: `name.h`, `name.c`, `name.weights`, `name.inputs` and the demo `main.c`.
    `expected` is the function's result for the examples. It is saved, and the demo checks itself
    against it. Each of the `sizes` becomes an argument of the C function.
    """
    from uop_tensor.exporting.program import expecting, program_of  # these need `nn`, seldom loaded
    from uop_tensor.exporting.sizes import sized

    if not callable(function):
        raise TypeError(f"export: expected a function or a model, not {type(function).__name__}")
    wanted = "export_sized" if sizes else "export"
    write = getattr(uop_ir.stage("renderer"), wanted, None)
    if write is None:
        raise ExportError(f"the renderer {uop_ir.stage_name('renderer')} has no `{wanted}`")
    settings = {"name": name, "target": target, "threads": operator.index(threads), "embed": embed}
    with uop_ir.options(numerics=numerics):
        graph, ports = program_of(function, example_inputs)
        ports = ports if expected is None else expecting(ports, expected)
        if sizes:
            ports, sizing = sized(function, example_inputs, ports, sizes)
            return list(write(sizing, ports, Path(path), **settings))
        return list(write(graph, ports, Path(path), **settings))
