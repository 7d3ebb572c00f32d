"""The runtime lab. Our kernelizer and renderer make the plans and the C."""

from __future__ import annotations

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import Level, each, floats
from uop_ir.course.grader.levels import large, programs, traps
from uop_ir.fuzz import Feature

BRIEF = """\
`load(plan, source, context)` returns an object with `run(buffers, start=0, stop=None) -> int`. The
source is C with GCC's extensions, and defines

    int uop_run(void *const *buffers, int64_t start, int64_t stop, const struct uop_host *host)

which takes a pointer for each of `plan.buffers`, runs `plan.kernels[start:stop]`, and returns the
lowest code of a failed check, or -1. With a null `host` it runs on the calling thread. `run` is
given a contiguous NumPy array for each `Storage` that has a slot, and changes those in place."""

_STAGED = each(
    """mul (stage (add x x)) x
    a = stage (mul x x); b = stage (add a x); add (permute b order=[1 0]) a
    add x (expand (reduce x op=add pop=2) shape=[3 3])""",
    "A temporary must keep its contents from the kernel that writes it to the last that reads it.",
    x=floats(3, 3),
)
_TWICE = "mul (stage (add x x)) x"

LEVELS = [
    Level(
        "call",
        "Compile the source into a shared library (`cc -O2 -shared -fPIC ... -lm`), open it with "
        "`ctypes`, and call `uop_run` with the arrays' addresses. `uop_ir.c_compiler()` finds this "
        "machine's `cc`. Several programs live at once, and the loader knows a library by its "
        "path, so each needs a file name of its own.",
        [*each("add x y \n mul x x", x=floats(3), y=floats(3, seed=1)), *programs.ARGUMENTS],
        asks=("plain",),
    ),
    Level(
        "numerics",
        "In `exact` numerics each op rounds by itself: pass `-ffp-contract=off`. Never pass "
        "`-ffast-math`. `-march=native` is welcome, as the source is written for this machine.",
        [*traps.FLOATS, *traps.CASTS],
    ),
    Level(
        "temporaries",
        "A `Storage` whose slot is None is yours to allocate. If it is `zeroed`, it starts every "
        "run as zeros.",
        [*_STAGED, *programs.MEMORY, large.large(_TWICE, x=(1024, 1031)), large.ROUND_PRODUCT],
        randoms.whole(Feature.LANGUAGE & ~Feature.MATH, 6),
        15,
    ),
    Level(
        "faults",
        "Return what `uop_run` returns.",
        [*programs.CHECKS[:4], programs.CHECKS[4], programs.CHECKS[-1]],
        asks=("checks",),
    ),
    Level(
        "segments",
        "`run(buffers, start, stop)` runs some of the kernels; `stop=None` means to the end. "
        "Temporaries keep their contents from one call to the next, unless `start` is 0.",
        [*_STAGED, *programs.MEMORY[6:9]],
        asks=("plain", "segments"),
    ),
    Level(
        "threads",
        "Two Python threads may run one program at once, so each needs temporaries of its own "
        "(`threading.local`).",
        [*_STAGED, *programs.MEMORY[6:9]],
        asks=("plain", "threads"),
    ),
]
