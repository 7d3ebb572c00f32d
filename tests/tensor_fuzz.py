"""Compare tuned C with the interpreter on random Tensor programs: `tox -e fuzz` runs this.

In `exact` numerics the bits must be the same. In `fast`, each f32 or f64 result must be within

    2^-15 * max(1, largest |float64 result|) + 32 * (largest error of `exact` numerics)

of the same program in float64. The second term measures how badly the program is conditioned.

Programs are compiled BATCH at a time, as one plan. A batch's number decides its setup, so
`--first N --count 1` repeats program N with the compiler and target that it failed under.
"""

import argparse
import contextlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
from tensor_programs import generate

import uop_ir
from uop_render_c import render
from uop_tensor import Tensor, jit

BATCH = 20
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"


@dataclass(frozen=True)
class Setup:
    """`vector` is a (bytes, registers) to schedule for in place of this machine's."""

    numerics: str = "exact"
    cc: str = "gcc"
    jit: bool = False
    vector: tuple[int, int] | None = None
    threads: int = 2
    sanitized: bool = False

    @staticmethod
    def of(batch):
        pick = random.Random(batch).choice
        cc = pick([name for name in ("gcc", "clang") if shutil.which(name)] or ["cc"])
        vector = pick([None, None, None, (16, 16), (16, 32), (64, 32)])
        numerics = ["exact", "fast"][batch % 2]
        return Setup(
            numerics, cc, pick([False, False, True]), vector, pick([1, 3]), batch % 23 == 22
        )

    @contextlib.contextmanager
    def applied(self):
        with (
            mock.patch.dict(os.environ, CC=self.cc),
            uop_ir.options(
                numerics=self.numerics,
                opt=1,
                threads=self.threads,
                renderer=Retargeted(*self.vector) if self.vector else None,
                runtime=SanitizedProgram if self.sanitized else None,
            ),
        ):
            yield


class Retargeted:
    """Our renderer, for another machine. The compiler splits vectors that this one lacks."""

    ops = render.ops

    def __init__(self, vector_bytes, registers):
        self.changes = {"vector_bytes": vector_bytes, "registers": registers, "cores": 8}

    def target(self, context):
        return replace(render.target(context), **self.changes)

    def __call__(self, plan, context):
        return render(plan, context)


class SanitizedProgram:
    """A runtime stage that runs a plan as an executable, under ASan and UBSan.

    Each buffer is an allocation of its exact size, and temporaries start as NaNs.
    """

    MAIN = """
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    static const size_t SIZES[] = {{{sizes}}};
    static const int FILLS[] = {{{fills}}};
    void *memory[{count}];
    int main(void) {{
      for (int k = 0; k < {count}; k++) memset(memory[k] = malloc(SIZES[k]), FILLS[k], SIZES[k]);
      for (int k = 0; k < {given}; k++)
        if (fread(memory[k], 1, SIZES[k], stdin) != SIZES[k]) return 1;
      if (uop_run(memory, 0, {kernels}, 0) != -1) return 1;
      for (int k = 0; k < {given}; k++) fwrite(memory[k], 1, SIZES[k], stdout);
    }}"""

    def __init__(self, plan, source, context):
        main = self.MAIN.format(
            sizes=", ".join(str(b.size * b.dtype.itemsize) for b in plan.buffers),
            fills=", ".join("0" if b.zeroed else "255" for b in plan.buffers),
            count=len(plan.buffers),
            given=sum(b.slot is not None for b in plan.buffers),
            kernels=len(plan.kernels),
        )
        self.written = {kernel.args[k] for kernel in plan.kernels for k in kernel.written}
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "plan")
        build_sanitized(os.environ["CC"], source + main, self.path)

    def run(self, buffers):
        data = b"".join(array.tobytes() for array in buffers)
        done = subprocess.run([self.path], input=data, capture_output=True, env=NO_LEAK_CHECK)
        assert (done.returncode, done.stderr) == (0, b""), done.stderr.decode()[:2000]
        start = 0
        for k, array in enumerate(buffers):
            if k in self.written:
                array[:] = np.frombuffer(done.stdout, array.dtype, array.size, start)
            start += array.nbytes
        return -1


NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}  # it needs ptrace, which containers may forbid


def build_sanitized(cc, source, path):
    flags = f"-O0 -w -Wno-psabi -ffp-contract=off -march=native {SANITIZERS} -x c - -lm".split()
    subprocess.run([cc, *flags, "-o", path], input=source.encode(), check=True)


def can_sanitize(cc):
    with tempfile.TemporaryDirectory() as folder:
        try:
            build_sanitized(cc, "int main(void) { return 0; }", Path(folder, "empty"))
            return not subprocess.run([Path(folder, "empty")], env=NO_LEAK_CHECK).returncode
        except (OSError, subprocess.CalledProcessError):
            return False


def compiled(programs, setup):
    """Each program's results, all from one plan."""

    def everything(inputs):
        return [program(tensors) for program, tensors in zip(programs, inputs, strict=True)]

    if setup.jit:
        everything = jit(everything)
        # Trace on other data, which must leave no mark on the replay.
        blanks = [
            replace(p, inputs={k: (np.zeros_like(x), *rest) for k, (x, *rest) in p.inputs.items()})
            for p in programs
        ]
        everything(tuple(program.tensors() for program in blanks))
    results = everything(tuple(program.tensors() for program in programs))
    Tensor.realize_all(*(t for some in results for t in some))
    return [[t.numpy() for t in some] for some in results]


def interpreted(program, numerics, wide=False):
    with uop_ir.options(numerics=numerics):
        values = [t.uop for t in program(program.tensors(wide), wide)]
    return uop_ir.evaluate(values, uop_ir.Context(numerics))


def difference(program, results, numerics):
    """How `results` fall short for `program`, or None."""
    truths = interpreted(program, numerics, wide=numerics == "fast")
    for k, (got, truth) in enumerate(zip(results, truths, strict=True)):
        if got.shape != truth.shape:
            return f"result {k}: expected the shape {truth.shape}, found {got.shape}"
        got, truth = got.ravel(), truth.ravel()
        if numerics == "fast" and got.dtype.kind == "f":
            wrong = too_far(got, truth, truth)
            if wrong.any():  # the bound's second term is seldom needed
                wrong = too_far(got, truth, interpreted(program, "exact")[k].ravel())
        else:
            bits = f"u{got.itemsize}"
            wrong = got.view(bits) != truth.astype(got.dtype).view(bits)
            wrong &= (got == got) | (truth == truth)
        if wrong.any():
            j, count = wrong.argmax(), f"{wrong.sum()} of {got.size} differ"
            return f"result {k}, element {j}: expected {truth[j]}, found {got[j]} ({count})"
    return None


def too_far(got, truth, plain):
    finite = np.isfinite(truth) & np.isfinite(plain)
    bound = 2.0**-15 * abs(truth[finite]).max(initial=1)
    bound += 32 * abs(plain - truth)[finite].max(initial=0)
    same = (got == plain) | (np.isnan(got) & np.isnan(plain))
    return ~((finite & (abs(got - truth) <= bound)) | same)


def failures(programs, setup):
    """A report on each program that fails, whether by a wrong number or by an exception."""
    try:
        with setup.applied(), np.errstate(all="ignore"):
            pairs = zip(programs, compiled(programs, setup), strict=True)
            found = [(p, difference(p, results, setup.numerics)) for p, results in pairs]
    except Exception:
        found = [(programs[0], traceback.format_exc(limit=-4))]
        half = len(programs) // 2
        if alone := half and failures(programs[:half], setup) + failures(programs[half:], setup):
            return alone
    return [f"program {p.seed}, {setup}: {why}\n{p}" for p, why in found if why]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many programs")
    args = parser.parse_args()
    counts, start, stop = Counter(), time.monotonic(), args.first + args.count
    with tempfile.TemporaryDirectory() as os.environ["UOP_CACHE"]:
        for batch in range(args.first // BATCH, -(-stop // BATCH)):
            setup = Setup.of(batch)
            setup = replace(setup, sanitized=setup.sanitized and can_sanitize(setup.cc))
            seeds = range(max(batch * BATCH, args.first), min((batch + 1) * BATCH, stop))
            reports = failures([generate(seed, setup.numerics) for seed in seeds], setup)
            kinds = ["programs", setup.numerics, setup.cc, *["jit"] * setup.jit]
            counts.update(dict.fromkeys(kinds + ["sanitized"] * setup.sanitized, len(seeds)))
            counts["failed"] += len(reports)
            tally = ", ".join(f"{n} {kind}" for kind, n in counts.items())
            print(*reports, f"{time.monotonic() - start:.0f} s: {tally}", sep="\n\n", flush=True)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
