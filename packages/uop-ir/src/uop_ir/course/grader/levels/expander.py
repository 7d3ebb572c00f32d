"""The expander lab: sugar, and four math functions to the bit."""

from __future__ import annotations

import math

import numpy as np

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import (
    BOOLS,
    EDGE_FLOATS,
    EDGE_INTS,
    Level,
    around,
    case,
    each,
    f32,
    floats,
    ints,
    pairs,
    sweep,
)
from uop_ir.course.grader.levels.large import large, product
from uop_ir.fuzz import Feature

BRIEF = """\
`expand(name, operands, context)` returns the op `name` built of simpler ones, or None to leave it
to uop's own expander. You are asked for the nine sugar ops while a `.uir` file is parsed, and for
the math ops once gradients have been built. Operands may have any shape. Each `+` and `·` below is
one f32 operation, grouped as written, and the result must be right to the bit. `where` evaluates
both of its arms, so neither may fault on any input."""

_POLY = (
    "If the error is in the last places, check each coefficient (is one missing?), that Horner's "
    "rule starts at the first, and the grouping."
)
_EDGES = "Give NaN, the infinities, both zeros and the negative numbers each its own `where`."
_SUBNORMALS = f32(1e-45, 3e-45, 1e-42, 7.3e-41, 1e-39, 5.877472e-39, 1.1754942e-38)
_MAGNITUDES = np.exp2(sweep(-125, 127.9))

LEVELS = [
    Level(
        "sugar",
        "`neg x` is `x · -1`, `sub a b` is `a + neg b`, `fdiv a b` is `a · recip b`, and `relu x` "
        "is `max x 0`. `cmpeq a b` compares integers (with `cmplt` and `where`) or bools (with "
        "`xor`). `matmul A B` expands both to `[K M N]`, multiplies with A first, and adds along "
        "K.",
        [
            *each("neg x \n sub x y \n relu x \n cmpeq x y", **pairs(EDGE_INTS)),
            case("neg x", "`0 - x` gets the sign of zero wrong; multiply by -1.", x=EDGE_FLOATS),
            case("relu x", "`max` keeps a NaN, and prefers 0.0 to -0.0.", x=EDGE_FLOATS),
            *each("sub x y \n fdiv x y", **pairs(EDGE_FLOATS)),
            case("fdiv x y", "It rounds twice: `x · recip y`.", x=floats(40), y=floats(40, seed=1)),
            case("cmpeq x y", "`cmplt` does not take bools; use `xor`.", **pairs(BOOLS)),
            *each("neg x \n sub x x \n relu x", x=floats()),
            *each("neg x \n fdiv x x \n relu x", x=floats(2, 3)),
            *(
                case(
                    "matmul x y",
                    "A is [M K]: transpose it first.",
                    x=make(m, k),
                    y=make(k, n, seed=1),
                )
                for make in (floats, ints)
                for m, k, n in ((2, 3, 4), (3, 3, 3), (1, 9, 1), (4, 1, 2))
            ),
            case(
                "gradient (reduce (relu x) op=add) x",
                "The nodes that you build decide the gradient: `max` splits it at a tie.",
                x=f32(-1, 0, 2),
            ),
            product(131, 259, 67),
            large("relu (sub x y)", x=(1024, 1031), y=(1024, 1031)),
        ],
        randoms.composition("neg sub fdiv relu"),
        10,
    ),
    Level(
        "floor",
        '`floor x` is `where big x t`. `big` is "not `max(x, -x) < 2^23`". `t` is x (0.0 where '
        "big) cast to i32 and back, less 1 if that exceeds x. So `floor -0.0` is 0.0.",
        [
            case("floor x", x=f32(0, 0.5, 1, 2.75, 1000.5)),
            case(
                "floor x",
                "A cast truncates toward zero: subtract 1 where the result exceeds x.",
                x=f32(-0.5, -1, -2.75, -1000.5, -1e-30, -8388607.5),
            ),
            case(
                "floor x",
                "From 2^23 up every f32 is whole. Put 0.0 in their place, and NaN's, before the "
                "cast.",
                x=np.concatenate([EDGE_FLOATS, around(2**23, -(2**23), 2**31, -(2**31), -1e20)]),
            ),
            case("floor x", x=sweep(-40, 40, 200).reshape(10, 20)),
        ],
        randoms.composition("floor floor sub fdiv"),
        10,
    ),
    Level(
        "exp2",
        "`poly(t; c0, c1, ..)` starts at `c0` and repeats `p = p·t + c`. `pow2(j)` is the f32 with "
        "bits `(j + 127)·2^23`. Clamp x to [-150, 128]; NaN gives NaN. `n = floor(x + 0.5)`, "
        "`f = x - n`, `h = n div 2`, `k = n - h`. `p = poly(f; 1.5252734e-05, 0.0001540353, "
        "0.0013333558, 0.009618129, 0.05550411, 0.2402265, 0.6931472, 1.0)`. The result is "
        "`(p·pow2(h))·pow2(k)`. Then the sugar `exp x` is `exp2(x·1.442695)`.",
        [
            case("exp2 x", "Here f is 0, so look at pow2.", x=f32(*range(-20, 21))),
            case("exp2 x", f"Here n is 0, so look at the polynomial. {_POLY}", x=sweep(0, 0.499)),
            case(
                "exp2 x",
                "n is the nearest whole number, `floor(x + 0.5)`, so that f is in [-0.5, 0.5). "
                "A cast alone rounds negative numbers the wrong way.",
                x=np.concatenate([sweep(-9, 9), around(-2.5, -0.5, 0.5, 1.5)]),
            ),
            case(
                "exp2 x",
                "2^n may be subnormal or infinite, which one bit pattern `(n + 127)·2^23` cannot "
                "say. Multiply by pow2(h) and then by pow2(k).",
                x=np.concatenate([sweep(-150, -125, 200), sweep(126, 128, 100)]),
            ),
            case(
                "exp2 x",
                "Clamp first, and keep NaN away from the cast to i32.",
                x=np.concatenate([EDGE_FLOATS, around(-150, -149, 128, -151, 129, -1e30, 3e9)]),
            ),
            case("exp x", x=sweep(-110, 95, 200).reshape(2, 100)),
            case("exp2 x", x=floats()),
        ],
        randoms.composition("exp2 exp neg", 2),
        10,
    ),
    Level(
        "log2",
        "Negative gives NaN, either zero -inf, and inf itself. If `x < 1.1754944e-38`, multiply it "
        "by 2^23 and let `a = -23.0`; otherwise `a = 0.0`. Read the exponent e and the mantissa m "
        "in [1, 2) from the bits. If `m > 1.4142135`, halve m and add 1 to e. "
        "`s = (m - 1)·recip(m + 1)`. The result is `(f32(e) + a) + s·poly(s·s; 0.3205989, "
        "0.41219857, 0.57707804, 0.9617967, 2.88539)`. Then `log x` is `log2(x)·0.6931472`.",
        [
            case("log2 x", "Here m is 1, so look at e.", x=np.exp2(f32(*range(-126, 128, 11)))),
            case("log2 x", f"Here e is 0, so look at the polynomial. {_POLY}", x=sweep(1, 1.414)),
            case(
                "log2 x",
                "The series is only good near m = 1. Fold: if m > 1.4142135, halve it and add 1 "
                "to e.",
                x=np.concatenate([sweep(1.415, 1.999), sweep(0.7, 1), around(1.4142135)]),
            ),
            case(
                "log2 x",
                "A subnormal has no leading 1 in its bits. Scale it by 2^23 first, and add -23.0.",
                x=np.concatenate([_SUBNORMALS, around(1.1754944e-38)]),
            ),
            case("log2 x", _EDGES, x=EDGE_FLOATS),
            *each("log2 x \n log x", x=_MAGNITUDES.reshape(6, 100)),
        ],
        randoms.composition("log2 log relu", 2),
        10,
    ),
    Level(
        "sqrt",
        "Negative gives NaN; either zero, and inf, give themselves. `y = exp2(log2(x)·0.5)`. The "
        "result is `(y + x·recip(y))·0.5`.",
        [
            case(
                "sqrt x",
                "exp2(log2(x)·0.5) is only a first guess. One step of Newton's method follows.",
                x=np.concatenate([f32(4, 2, 9, 100), sweep(0.01, 1000), _MAGNITUDES, _SUBNORMALS]),
            ),
            case("sqrt x", _EDGES, x=EDGE_FLOATS),
        ],
        randoms.composition("sqrt sqrt mul", 2),
        10,
    ),
    Level(
        "sin",
        "Either infinity gives NaN. `k = floor(x·0.15915494 + 0.5)`, "
        "`r = (x + k·-6.28125) + k·-0.0019353072`. If `r > 1.5707964`, r becomes `3.1415927 - r`; "
        "otherwise if `r < -1.5707964`, `-3.1415927 - r`. Clamp r to ±1.5707964. The result is "
        "`r·poly(r·r; 1.6059044e-10, -2.5052108e-08, 2.7557319e-06, -0.0001984127, 0.008333334, "
        "-0.16666667, 1.0)`.",
        [
            case(
                "sin x",
                f"Here r is x, so look at the polynomial. {_POLY}",
                x=sweep(-1.57, 1.57, 2000),
            ),
            case("sin x", "Reflect r into [-π/2, π/2].", x=sweep(-3.14, 3.14)),
            case("sin x", "Take away k turns, with 2π in its two parts.", x=sweep(-900, 900)),
            case(
                "sin x",
                "Far out, r is not small until it is clamped; and `floor` must not fault.",
                x=np.concatenate([EDGE_FLOATS, _MAGNITUDES, around(math.pi, -math.pi / 2)]),
            ),
        ],
        randoms.composition("sin sin mul", 2),
        10,
    ),
    Level(
        "others",
        "Return None for a name that you do not know, such as `tanh`, and for a math op on f64.",
        [
            *each("tanh x \n ir_exp x \n ir_log x \n cos x \n pow x x \n sigmoid x", x=floats(5)),
            *each(
                "exp2 x \n log2 x \n sqrt x \n sin x",
                "Your definitions are for f32; return None for f64.",
                x=floats(5).astype(np.float64),
            ),
        ],
        randoms.whole(Feature.MATH | Feature.SHAPES | Feature.SPECIALS | Feature.GRADIENTS),
        10,
        ("optional",),
    ),
]
