"""A program as a folder of C that needs no Python and no heap.

`interface` names things and writes the header, `source` writes the function, and `weights` lays
out the data. The kernels are the ones that the runtime would get, for the target that is asked for.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path

import uop_ir
from uop_ir import Graph, Port, Sizing, Target, UopError, Variant
from uop_render_c import cpu
from uop_render_c.abi import EXTRA_OPS, MOST_THREADS
from uop_render_c.export.demo import demo
from uop_render_c.export.interface import MARK, Interface, header
from uop_render_c.export.sizes import declarations
from uop_render_c.export.source import Part, Source
from uop_render_c.export.weights import embedded, image, raw

# Bytes in a vector register, and registers. "c11" is tiled like the narrowest, and then written
# with plain loops in place of vector types.
TARGETS = {"c11": (16, 16), "sse2": (16, 16), "neon": (16, 32), "avx2": (32, 16)}
TARGETS |= {"avx512": (64, 32)}


def export(
    program: Graph | Sizing,
    ports: Sequence[Port],
    folder: Path,
    /,
    *,
    name: str,
    target: str,
    threads: int,
    embed: bool,
) -> list[Path]:
    """Write `name.c`, `name.h`, the weights, the example inputs and a demo into `folder`."""
    if isinstance(program, Sizing):
        sizing, variants = program, program.variants
    else:
        sizing, variants = None, [Variant(program, ports, [port.shape for port in ports])]
    interface, machine = Interface(name, ports, embed, sizing), _machine(target, threads)
    made = [uop_ir.make_plan(v.graph, default_numerics="fast", target=machine) for v in variants]
    context = made[0][1]
    parts = [Part(v, plan, hazards) for v, (plan, _, hazards) in zip(variants, made, strict=True)]
    source = Source(interface, parts, context, threads, vectors=target != "c11")
    weights = image(interface)
    example = b"".join(struct.pack("<q", n) for n in sizing.example) if sizing else b""
    about = f"{context.numerics} numerics, target {target}, {threads} thread{'s' * (threads > 1)}"
    files: dict[str, str | bytes] = {
        f"{name}.h": header(interface, source.arena_bytes, about, declarations(interface)),
        f"{name}.c": source.text() + (embedded(interface, weights) if embed else ""),
        f"{name}.weights": weights,
        f"{name}.inputs": example + b"".join(map(raw, interface.inputs)),
    }
    if interface.has_expected:
        files[f"{name}.outputs"] = b"".join(map(raw, interface.outputs))
    if not _is_someone_elses(folder / "main.c"):
        files["main.c"] = demo(interface)
    return _write(folder, files)


def _machine(target: str, threads: int) -> Target:
    units = TARGETS | {"native": cpu.vector_unit()}
    if target not in units:
        raise UopError(f"export: no target is called {target!r}; there are {', '.join(units)}")
    if not 1 <= threads <= MOST_THREADS:
        raise UopError(f"export: threads is {threads}; it must be from 1 to {MOST_THREADS}")
    vector_bytes, registers = units[target]
    return Target(vector_bytes, registers, threads=threads > 1, ops=EXTRA_OPS, cores=threads)


def _is_someone_elses(path: Path) -> bool:
    if path.suffix not in (".c", ".h") or not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(len(MARK)) != MARK.encode()


def _write(folder: Path, files: dict[str, str | bytes]) -> list[Path]:
    """No file is replaced until all are written, so a full disk leaves an older export whole."""
    paths = [folder / name for name in files]
    for path in filter(_is_someone_elses, paths):
        raise UopError(f"export: {path} was not written by uop; choose another name or folder")
    folder.mkdir(parents=True, exist_ok=True)
    with uop_ir.replacing(paths) as drafts:
        for draft, content in zip(drafts, files.values(), strict=True):
            draft.write_bytes(content.encode() if isinstance(content, str) else content)
    return paths
