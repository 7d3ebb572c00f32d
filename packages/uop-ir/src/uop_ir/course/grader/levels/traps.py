"""Cases that tempt any stage that computes: each breaks a law that holds for real numbers."""

from __future__ import annotations

import math

import numpy as np

from uop_ir.course.grader.cases import (
    BOOLS,
    EDGE_FLOATS,
    EDGE_INTS,
    INT_MIN,
    around,
    case,
    each,
    f32,
    floats,
    i32,
    pairs,
    sweep,
)

FLOATS = [
    *each("add x y \n mul x y \n cmplt x y \n where (cmplt x y) x y", **pairs(EDGE_FLOATS)),
    *each(
        "max x y \n max (max x y) x \n where (cmplt x y) y x",
        "`max` is NaN if either operand is, and prefers 0.0 to -0.0, unlike `fmax` or `a > b ? a "
        ": b`.",
        **pairs(EDGE_FLOATS),
    ),
    *each(
        "add x ~0.0 \n add ~0.0 x \n add (mul x ~-1.0) ~0.0 \n add x ~-0.0",
        "-0.0 + 0.0 is 0.0, so x + 0.0 is not x; only x + -0.0 is. (In Python, 0.0 == -0.0.)",
        x=EDGE_FLOATS,
    ),
    *(
        case(text, "-0.0 + 0.0 is 0.0.", x=f32(-0.0).reshape(()))
        for text in ("add x 0.0", "add 0.0 x")
    ),
    *each(
        """mul x ~0.0
        mul ~-0.0 x
        add x (mul x ~-1.0)
        mul x (recip x)
        recip (recip x)
        max x ~-inf
        max x ~inf
        max ~0.0 x
        cmplt x ~inf
        cmplt ~-inf x
        mul (mul x ~4.0) ~0.25""",
        "Try NaN, the infinities, -0.0 and the subnormals on the law that you used.",
        x=EDGE_FLOATS,
    ),
    *each(
        "mul x ~0.1 \n mul x ~1e-45 \n add x ~16777216.0 \n mul x ~-inf \n add x ~nan",
        "A constant must keep its exact f32 value.",
        x=np.concatenate([floats(8), EDGE_FLOATS]),
    ),
    *each(
        """add (mul x y) z
        add x (add y z)
        add (add x y) z
        mul x (mul y z)
        mul x (recip y)
        mul (add x y) z
        add (mul x z) (mul y z)
        add (add x ~0.1) ~0.7
        mul (mul x ~0.1) ~0.7""",
        "Each op rounds to f32 by itself: no regrouping, no fused multiply-add, no doubles.",
        x=floats(24),
        y=floats(24, seed=1),
        z=floats(24, seed=2),
    ),
]

INTEGERS = [
    *each(
        """add x y
        mul x y
        max x y
        xor x y
        cmplt x y
        cmplt x (add x ~1)
        cmplt (add x ~5) (add y ~5)
        cmplt (mul x ~-1) ~0
        div (mul x ~2) ~2
        mod (mul x ~3) ~3
        add x ~-2147483648""",
        "Integers wrap. In C, signed overflow is undefined: compute in the unsigned type.",
        **pairs(EDGE_INTS),
    ),
    *each(
        """div x y
        mod x y
        div x ~4
        mod x ~4
        div x ~-1
        mod x ~-1
        div (add x ~4) ~4
        mod (add x ~4) ~4""",
        "`div` rounds toward zero and `mod` has the dividend's sign. The least integer by -1 gives "
        "itself and 0, where C traps.",
        **pairs(EDGE_INTS, EDGE_INTS[EDGE_INTS != 0]),
    ),
    case("shl x y", "`shl` wraps.", **pairs(EDGE_INTS, i32(0, 1, 5, 30, 31))),
    *each("xor x y \n where x y x \n xor x ~true", **pairs(BOOLS)),
]

_NANS = i32(0x7FC00001, 0x7F800001, -1, -0x400000, 0x7F800000, 0x3F800000, INT_MIN)

CASTS = [
    case("cast x dtype=i32", "It truncates.", x=f32(2.7, -2.7, -0.5, 2147483520, -(2**31), 1e-45)),
    *each(
        """cast x dtype=bool
        cast (cast x dtype=bool) dtype=f32
        cast (cast x dtype=bool) dtype=i32""",
        "A cast to bool is `x != 0`, which is true of NaN and of 0.1.",
        x=EDGE_FLOATS,
    ),
    *each(
        """cast x dtype=f32
        cast (cast x dtype=bool) dtype=i32
        bitcast x dtype=f32
        bitcast x dtype=i32""",
        x=np.concatenate([EDGE_INTS, i32(256)]),
    ),
    case(
        "cast (cast x dtype=f32) dtype=i32",
        "An f32 has 24 bits.",
        x=i32(5, 2**24 + 1, -(2**30) - 3),
    ),
    case(
        "cast (cast x dtype=i32) dtype=f32",
        "The fraction is lost, and so is a zero's sign.",
        x=f32(2.5, -0.5, -0.0),
    ),
    *(
        case(text, "`bitcast` reads every NaN as 0x7fc00000, whatever its sign and payload.", x=x)
        for text, x in (
            ("bitcast x dtype=i32", EDGE_FLOATS),
            ("bitcast (bitcast x dtype=f32) dtype=i32", _NANS),
            ("bitcast (mul (bitcast x dtype=f32) ~2.0) dtype=i32", _NANS),
            ("bitcast (add x ~-inf) dtype=i32", f32(math.inf, 1)),
            ("bitcast (mul x ~0.0) dtype=i32", f32(-math.inf, math.inf)),
        )
    ),
]

MATH = [
    case(
        f"{op} x",
        "In exact numerics a math op has one definition, to the bit.",
        x=np.concatenate(xs),
    )
    for op, xs in {
        "exp2": (sweep(-3, 3, 100), sweep(-151, 129, 60), around(127.6, -140), EDGE_FLOATS),
        "log2": (sweep(0.6, 2.1, 200), EDGE_FLOATS),
        "sqrt": (sweep(0, 1000, 60), EDGE_FLOATS),
        "sin": (sweep(-7, 7, 300), EDGE_FLOATS),
        "floor": (sweep(-3, 3, 20), EDGE_FLOATS),
    }.items()
]
