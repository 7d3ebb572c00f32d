"""The renderer lab. Our kernelizer makes the plans, and our runtime builds and runs the C."""

from __future__ import annotations

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import Level, case, each, floats, ints
from uop_ir.course.grader.levels import large, programs, traps
from uop_ir.fuzz import Feature

BRIEF = """\
`render(plan, context)` returns one file of C that defines

    int uop_run(void *const *buffers, int64_t start, int64_t stop, const void *host)

It runs `plan.kernels[start:stop]`, given a pointer for each of `plan.buffers`, and returns the
lowest code of a failed check, or -1. Ignore `host`, and run every kind of loop as a plain one. In a
kernel, the BUFFER with `arg` k is `buffers[kernel.args[k]]`. Every value is a scalar, and must be
right to the bit. A loop's counter is i64, or i32 in a hand-written loop: its `dtype` says which.
`UOP_DEBUG=3` prints the plan that you are given, and `UOP_DEBUG=4` your C."""

_ELEMENTWISE = [*randoms.ELEMENTWISE, *randoms.INTEGERS]
_LARGE = [large.MAPS[0], large.ROUND_PRODUCT, large.product(131, 515, 259)]
_ALL = Feature.LANGUAGE | Feature.EXTENSIONS

LEVELS = [
    Level(
        "loops",
        "A statement is `STORE(SHRINK(memory, offset), value)`, or a loop: "
        "`END(statement..., RANGE(count))`. Render those, LOAD, CONST, ADD and MUL, for f32, i32 "
        "and i64. Give each node a variable: as one expression, a graph that shares nodes is "
        "exponentially long.",
        [
            *each("add x y \n mul (add x y) x \n mul x ~2.5", x=floats(3), y=floats(3, seed=1)),
            case("add x (mul x ~3)", x=ints(5)),
            case("permute x order=[1 0]", x=floats(2, 3)),
            programs.ARGUMENTS[0],
            *each(
                "add x (mul x y) \n mul x ~2.5",
                "BUFFER k is param k, bound to args[k], whether or not the other params are used.",
                "spare",
                x=floats(3),
                y=floats(3, seed=1),
            ),
        ],
        asks=("plain",),
    ),
    Level(
        "floats",
        "MAX, RECIP, CMPLT and WHERE, and bool. MAX is NaN if either operand is, and prefers 0.0 "
        "to -0.0. Write constants exactly (`float.hex` does), infinities and NaN too.",
        traps.FLOATS,
        asks=("plain",),
    ),
    Level(
        "integers",
        "XOR, SHL, DIV and MOD. Integers wrap, so ADD, MUL and SHL go through an unsigned type. "
        "The least integer divided by -1 is itself, with remainder 0.",
        traps.INTEGERS,
        asks=("plain",),
    ),
    Level(
        "casts",
        "CAST is C's; to bool it is `x != 0`. BITCAST goes through `memcpy` or a union, and reads "
        "every NaN as the quiet one, 0x7fc00000.",
        [*traps.CASTS, *traps.MATH, *programs.ARGUMENTS],
        randoms.expression(_ELEMENTWISE, (5,)),
        15,
        ("plain",),
    ),
    Level(
        "nests",
        "An ALLOC is scratch for one kernel. A LOAD reads when its statement runs, so a variable "
        "that depends on one serves that statement alone. One RANGE may serve several loops, and a "
        "count may be computed.",
        [*programs.KERNELS, *programs.PADDING, *programs.REDUCTIONS, *programs.MEMORY, *_LARGE],
        randoms.whole(Feature.LANGUAGE & ~Feature.MATH, 6),
        15,
    ),
    Level(
        "checks",
        "`CHECK(condition)` notes its `arg` if the condition is false, and carries on. Run only "
        "the kernels from `start` to `stop - 1`.",
        [*programs.CHECKS[:4], *programs.CHECKS[-2:], programs.CHECKS[6], *programs.MEMORY[-3:]],
        asks=("plain", "checks", "segments"),
    ),
    Level(
        "dtypes",
        "u8 and f64, which has its own quiet NaN, 0x7ff8000000000000. f16 and bf16 are two bytes "
        "that are only loaded, stored, chosen and cast; a cast goes through f32, and rounds to "
        "even.",
        programs.DTYPES,
        randoms.whole(_ALL, 6),
        15,
    ),
    Level(
        "portable",
        "With `context.portable`, as for `uop render`, define `void kernel(T0 *b0, T1 *b1, ...)` "
        "instead. It takes the buffers that have a slot, and runs every kernel. Temporaries are "
        "static arrays of your own, and a `zeroed` one is cleared on each call.",
        [*programs.ARGUMENTS, *programs.MEMORY, *programs.REDUCTIONS[-4:]],
        asks=("portable",),
    ),
]
