"""Fuzz a parser with atheris: `python tests/parser_fuzz.py uir -max_total_time=180`, or `idx`.

Any bytes must be read, or refused with our own error. A `.uir` program that is read must also print
as text that can be read, and get a plan and C. An input that does otherwise is saved as crash-*.
"""

import gzip
import random
import re
import struct
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["uop_ir.text", "uop_ir.typecheck", "uop_data"]):
    import uop_data
    import uop_ir
    import uop_ir.text.parser
    from uop_data.formats import read_idx
from uop_ir.driver.pipeline import render_plan
from uop_ir.fuzz import generate

CASES = Path(__file__).resolve().parents[2] / "shared" / "uir" / "cases"
EDGES = b"0 1 -1 2 2147483647 -2147483648 4294967296 9223372036854775808 1e39 nan -0.0 [] true"
WORD = re.compile(rb"[\w%.+-]+")


def check_uir(data, folder):
    if b"://" in data:  # nothing is to be downloaded
        return
    try:
        module = uop_ir.parse(data, path=folder / "program.uir")
    except uop_ir.UopError as error:
        assert str(error)
        return
    graph = module.graph()
    uop_ir.parse(uop_ir.format_uir(graph))
    if random.Random(data).random() < 0.1:  # this is far slower than parsing
        render_plan(*uop_ir.make_plan(graph)[:2])


def check_idx(data, folder):
    """Each input is tried as it is and gzipped, since a mutation seldom keeps a checksum right."""
    results = []
    for contents in (data, gzip.compress(data, 1)):
        (folder / "file").write_bytes(contents)
        try:
            array = read_idx(folder / "file")
            results.append((array.shape, array.tobytes()))
        except uop_data.FormatError:
            results.append(None)
    assert data.startswith(b"\x1f\x8b") or results[0] == results[1]


def uir_seeds():
    samples = [generate(seed, steps=4).graph for seed in range(60)]
    texts = [uop_ir.format_uir(graph).encode() for graph in samples]
    return [x for x in texts + [p.read_bytes() for p in CASES.rglob("*.uir")] if len(x) < 2000]


def idx_seeds():
    types = {0x08: 1, 0x09: 1, 0x0B: 2, 0x0C: 4, 0x0D: 4, 0x0E: 8}
    files = [struct.pack(">HBB2I", 0, t, 2, 2, 3) + bytes(6 * size) for t, size in types.items()]
    return files + [gzip.compress(data) for data in files]


def mutate_words(data, most, seed):
    """Half the time, swap a word for another or for an edge value: most such texts stay legible."""
    rng, words = random.Random(seed), list(WORD.finditer(data))
    if not words or rng.random() < 0.5:
        return atheris.Mutate(data, most)
    old = rng.choice(words)
    like = [w[0] for w in words if w[0].startswith(b"%") == old[0].startswith(b"%")]
    new = rng.choice(rng.choice([like, like, EDGES.split()]))
    return (data[: old.start()] + new + data[old.end() :])[:most]


def main(kind, *flags):
    check, seeds = {"uir": (check_uir, uir_seeds), "idx": (check_idx, idx_seeds)}[kind]
    with tempfile.TemporaryDirectory() as name:
        (corpus := Path(name, "corpus")).mkdir()
        for k, data in enumerate(seeds()):
            (corpus / str(k)).write_bytes(data)
        arguments = [sys.argv[0], "-max_len=2000", "-timeout=60", *flags, str(corpus)]
        mutator = {"custom_mutator": mutate_words} if kind == "uir" else {}
        atheris.Setup(arguments, lambda data: check(data, Path(name)), **mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
