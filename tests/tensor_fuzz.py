"""Compare tuned C with the interpreter on random Tensor programs: `tox -e fuzz` runs this.

In `exact` numerics the bits must be the same. In `fast`, each f32 or f64 result must be within

    2^-15 * max(1, largest |float64 result|) + 32 * (largest error of `exact` numerics)

of the same program in float64. The second term measures how badly the program is conditioned.

A batch of programs is of one kind. It is called once, or at several sizes, or several times on
state that it assigns. Its BATCH programs are compiled as one plan. A batch's number decides its
setup, so `--first N --count 1` repeats program N with the compiler and target that it failed under.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numpy as np
from changing_programs import generate_sized, generate_stateful
from tensor_programs import generate

import uop_ir
from uop_render_c import render
from uop_tensor import Tensor, jit, no_grad
from uop_tensor.engine.cache import Cache, StructureCache
from uop_tensor.engine.sizes.family import STEADY_CALLS

BATCH = 20
KINDS = ["once", "over", "state", "once", "tiny", "once", "state", "once", "again", "once"]
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
# Compiling is most of the cost, and these halve it: checks are calls or traps, helpers are not
# inlined, and UBSan leaves pointers to ASan. A trap of UBSan's shows as the signal SIGILL.
BRIEF = """-pipe -Dalways_inline=unused -fno-asynchronous-unwind-tables
    -fsanitize-undefined-trap-on-error -fno-sanitize=null,pointer-overflow,object-size
    -fno-sanitize-address-use-after-scope"""
CHECKS_AS_CALLS = {
    "gcc": "--param asan-instrumentation-with-call-threshold=0",
    "clang": "-fsanitize-address-outline-instrumentation -fsanitize-address-use-after-return=never",
}


@dataclass(frozen=True)
class Setup:
    """`vector` is a (bytes, registers) to schedule for in place of this machine's.

    `kind` is "once", "state", or how a run of changing sizes ends: "over" a capacity, at "tiny"
    sizes, or with the same sizes "again" until they get a plan of their own.
    """

    numerics: str = "exact"
    cc: str = "gcc"
    jit: bool = False
    vector: tuple[int, int] | None = None
    threads: int = 2
    sanitized: bool = False
    kind: str = "once"

    @staticmethod
    def of(batch):
        pick = random.Random(batch).choice
        cc = pick([name for name in ("gcc", "clang") if shutil.which(name)] or ["cc"])
        vector = pick([None, None, None, (16, 16), (16, 32), (64, 32)])
        numerics = ["exact", "fast"][batch % 2]
        jitted, kind = pick([False, True]), KINDS[batch // 2 % len(KINDS)]
        return Setup(numerics, cc, jitted, vector, pick([1, 3]), batch % 23 == 22, kind)

    def calls(self, seed):
        """The program with this seed, once for each call of it."""
        if self.kind == "once":
            return [generate(seed, self.numerics)]
        if self.kind == "state":
            return [generate_stateful(seed, self.numerics)] * 4
        return generate_sized(seed, self.numerics).calls(ending=self.kind)

    @contextlib.contextmanager
    def applied(self):
        with (
            mock.patch.dict(os.environ, CC=self.cc),
            # A swapped stage is never asked to work in place, but these two can.
            mock.patch("uop_ir.driver.pipeline._SPARING_STAGES", ()),
            uop_ir.options(
                numerics=self.numerics,
                opt=1,
                threads=self.threads,
                renderer=Retargeted(*self.vector) if self.vector else None,
                runtime=SanitizedProgram if self.sanitized else None,
            ),
        ):
            yield


@functools.cache  # plans are kept by stage, so another instance would compile everything again
class Retargeted:
    """Our renderer, for another machine. The compiler splits vectors that this one lacks."""

    ops, dtypes = render.ops, uop_ir.dtypes.all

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

    dtypes = uop_ir.dtypes.all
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
      int fault = uop_run(memory, 0, {kernels}, 0);
      for (int k = 0; k < {given}; k++) fwrite(memory[k], 1, SIZES[k], stdout);
      fwrite(&fault, sizeof fault, 1, stdout);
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
        told = f"status {done.returncode} {done.stderr.decode()[:2000]}"
        assert (done.returncode, done.stderr) == (0, b""), told
        start = 0
        for k, array in enumerate(buffers):
            if k in self.written:
                array[:] = np.frombuffer(done.stdout, array.dtype, array.size, start)
            start += array.nbytes
        return int(np.frombuffer(done.stdout, np.intc, 1, start)[0])


NO_LEAK_CHECK = {"ASAN_OPTIONS": "detect_leaks=0"}  # it needs ptrace, which containers may forbid


def build_sanitized(cc, source, path):
    flags = f"-O0 -w -Wno-psabi -ffp-contract=off -march=native {SANITIZERS} {BRIEF}".split()
    flags += [*CHECKS_AS_CALLS.get(cc, "").split(), "-x", "c", "-", "-lm"]
    subprocess.run([cc, *flags, "-o", path], input=source.encode(), check=True)


@functools.cache
def can_sanitize(cc):
    with tempfile.TemporaryDirectory() as folder:
        try:
            build_sanitized(cc, "int main(void) { return 0; }", Path(folder, "empty"))
            return not subprocess.run([Path(folder, "empty")], env=NO_LEAK_CHECK).returncode
        except (OSError, subprocess.CalledProcessError):
            return False


class Batch:
    """Calls programs as one function, so that one plan computes the results of them all."""

    def __init__(self, setup):
        self.setup, self.programs, self.inputs = setup, [], None
        self.function = jit(self.everything) if setup.jit else self.everything

    def everything(self, inputs, sizes, probe):
        found = []
        for program, tensors, (n, m) in zip(self.programs, inputs, sizes, strict=True):
            results = replace(program, sizes={"n": n, "m": m})(tensors)
            for x in reversed(state_of(program, tensors)):
                with no_grad():
                    x.assign(results.pop())
            found.append(results)
        return found, Tensor.arange(1)[probe]

    def run(self, programs, probe=0):
        """Each program's results, with its state last. Any other `probe` makes the call fail."""
        self.programs = self.programs or programs
        if self.inputs is None or self.setup.kind != "state":
            self.inputs = tuple(program.tensors() for program in programs)
        sizes = tuple((p.sizes.get("n"), p.sizes.get("m")) for p in programs)
        results, probed = self.function(self.inputs, sizes, Tensor(probe))
        Tensor.realize_all(probed, *(t for some in results for t in some))
        states = map(state_of, programs, self.inputs)
        return [[copy_of(t) for t in (*a, *b)] for a, b in zip(results, states, strict=True)]

    def check(self, programs, turn):
        """Call the programs. Gives each as it was called, and its results."""
        if self.setup.kind == "state" and turn:
            return self.check_on_state(programs, turn)
        if self.setup.kind == "once" and self.setup.jit:
            self.run([*map(blank, programs)])  # a trace on other data must leave no mark
        results = self.run(programs)
        if self.setup.kind == "again" and turn == 3:
            for _ in range(2 * STEADY_CALLS):
                own = self.run(programs)
            assert bits_of(own) == bits_of(results), "the bits depend on the sizes seen before"
        return zip(programs, results, strict=True)

    def check_on_state(self, programs, turn):
        """An old value that is held must not change, and neither must any in a call that fails."""
        before = [[*map(copy_of, tensors)] for tensors in self.inputs]
        holders = itertools.cycle([Tensor.detach, lambda t: t.flatten().clone()])
        held = [[next(holders)(t) for t in tensors[::2] if turn == 2] for tensors in self.inputs]
        if turn == 3 and self.setup.jit:
            with contextlib.suppress(IndexError):
                self.run(programs, probe=1)
                raise AssertionError("a bad index raised nothing")
        results = self.run(programs)
        if turn == 2:
            Tensor.realize_all(*itertools.chain(*held))
            after = [[*map(copy_of, some)] for some in held]
            assert bits_of(after) == bits_of([some[::2] for some in before]), "a held value changed"
        return zip(map(with_data, programs, before), results, strict=True)


def state_of(program, tensors):
    named = dict(zip(program.inputs, tensors, strict=True))
    return [named[name] for name in program.updates]


def with_data(program, arrays):
    pairs = zip(program.inputs.items(), arrays, strict=True)
    return replace(program, inputs={name: (x, *old[1:]) for (name, old), x in pairs})


def blank(program):
    return with_data(program, [np.zeros_like(x) for x, _, _ in program.inputs.values()])


def copy_of(tensor):
    return np.array(tensor.numpy())


def bits_of(results):
    """A NaN has no sign and no payload."""
    arrays = (x for some in results for x in some)
    return [(np.where(x == x, x, x.dtype.type(0)).tobytes(), (x == x).tobytes()) for x in arrays]


def interpreted(program, numerics, wide=False):
    with (
        uop_ir.options(numerics=numerics),
        # The gradient must owe nothing to the one under test, nor to that of other sizes.
        mock.patch("uop_tensor.engine.backward._recipes", StructureCache(8)),
        mock.patch("uop_tensor.engine.sizes.gradients._known", Cache(8)),
    ):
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


def failures(calls, setup):
    """A report on each program that fails, whether by a wrong number or by an exception.

    `calls` has what `Setup.calls` gave for each.
    """
    found, batch, half = {}, Batch(setup), 0
    try:
        for turn, programs in enumerate(zip(*calls, strict=True)):
            with np.errstate(all="ignore"):
                with setup.applied():
                    checked = list(batch.check(programs, turn))
                for program, results in checked:
                    if why := difference(program, results, setup.numerics):
                        found.setdefault(program.seed, (program, f"call {turn}: {why}"))
    except Exception:
        found = {0: (programs[0], f"call {turn}: {traceback.format_exc(limit=-4)}")}
        half = len(calls) // 2
    if half and (alone := failures(calls[:half], setup) + failures(calls[half:], setup)):
        return alone
    return [f"program {p.seed}, {setup}: {why}\n{p}" for p, why in found.values()]


def run_batch(batch, seeds, sanitize):
    setup = Setup.of(batch)
    setup = replace(setup, sanitized=(sanitize or setup.sanitized) and can_sanitize(setup.cc))
    start = sum(os.times()[:4])
    reports = failures([setup.calls(seed) for seed in seeds], setup)
    return setup, seeds, reports, sum(os.times()[:4]) - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many programs")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS, help="skip the others")
    parser.add_argument("--sanitize", action="store_true", help="every batch, and not just a few")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many processes")
    args = parser.parse_args()
    counts, stop = Counter(), args.first + args.count
    batches = range(args.first // BATCH, -(-stop // BATCH))
    batches = [batch for batch in batches if Setup.of(batch).kind in args.kinds]
    seeds = [range(max(k * BATCH, args.first), min((k + 1) * BATCH, stop)) for k in batches]
    run = functools.partial(run_batch, sanitize=args.sanitize)
    with (
        tempfile.TemporaryDirectory() as os.environ["UOP_CACHE"],
        ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool,
    ):
        for setup, done, reports, seconds in pool.map(run, batches, seeds):
            kinds = ["programs", setup.kind, setup.numerics, setup.cc, *["jit"] * setup.jit]
            counts.update(dict.fromkeys(kinds + ["sanitized"] * setup.sanitized, len(done)))
            counts.update({"failed": len(reports), "CPU s": round(seconds)})
            tally = ", ".join(f"{n} {kind}" for kind, n in counts.items())
            print(*reports, f"below seed {done.stop}: {tally}", sep="\n\n", flush=True)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
