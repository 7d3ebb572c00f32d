"""The simplifier lab. Each step has rules that must fire, and near misses where they must not."""

from __future__ import annotations

import itertools

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import (
    BOOLS,
    EDGE_FLOATS,
    EDGE_INTS,
    Level,
    case,
    each,
    floats,
    pairs,
)
from uop_ir.course.grader.levels import large, traps
from uop_ir.course.grader.listing import bracket
from uop_ir.fuzz import Feature

BRIEF = """\
`simplify(roots, context)` returns, for each root, a node with the same type and the same bits (any
NaN for any NaN) on every input where that root does not fault. Inputs are PARAMs. A constant with a
shape is an EXPAND of a CONST. Leave alone what you have no rule for. The steps grade two things:
that no value changes, and that the nodes which they name are gone."""

_FLOATS = "1.5 0.1 -0.0 0.0 inf -inf nan 3e38 1e-45".split()  # noqa: SIM905
_INTS = "7 -7 2 -1 2147483647 -2147483648".split()  # noqa: SIM905
_FOLD = "Fold as the op computes: round to f32 after each op, wrap integers, divide toward zero."
_ELEMENTWISE = [*randoms.ELEMENTWISE, *randoms.INTEGERS, *randoms.MATH]
_MOVES = [*randoms.MOVEMENT * 2, *randoms.STACKING, *randoms.PADDING]

LEVELS = [
    Level(
        "constants",
        "An elementwise op on scalar constants becomes a constant (`evaluate` computes it). One "
        "that would fault, such as `div 1 0`, stays as it is. Work from the leaves up, so that "
        "one rule opens the way for the next.",
        [
            *each(
                """add 2 3
                mul (add 1 2) (add 3 4)
                add (add 16777216.0 1.0) 1.0
                add (mul 0.1 0.3) -0.03
                where (cmplt 1 2) 3.0 4.0
                xor true (cmplt 2.0 1.0)
                shl 3 31
                cast -2.7 dtype=i32
                cast 16777217 dtype=f32
                cast nan dtype=bool
                bitcast (add inf -inf) dtype=i32
                bitcast (bitcast -1 dtype=f32) dtype=i32""",
                _FOLD,
                "max_ops=0",
            ),
            *(
                case(f"{op} {a} {b}", _FOLD, "max_ops=0")
                for ops, numbers in (("add mul max cmplt", _FLOATS), ("add mul div mod", _INTS))
                for op in ops.split()
                for a, b in itertools.product(numbers, repeat=2)
            ),
            *(case(f"recip {a}", _FOLD, "max_ops=0") for a in _FLOATS),
            *(
                case(f"{op} {a}", _FOLD)
                for op in ("exp2", "log2", "sqrt", "sin")
                for a in (0.3, 5.7)
            ),
            *each("div 1 0 \n mod 1 0 \n shl 1 32 \n cast nan dtype=i32 \n cast 3e9 dtype=i32"),
            case("add x (mul 2.0 3.0)", _FOLD, "max_ops=1", x=floats()),
        ],
    ),
    Level(
        "integers",
        "On integers of any shape, with the constant on either side of `add`, `mul` and `xor`: "
        "`x + 0`, `x · 1`, `x div 1`, `x shl 0` and `x xor 0` are x; `x · 0`, `x mod 1` and "
        "`x xor x` are 0; `(x + c) + d` is `x + (c + d)`, and likewise for `·`. Integers wrap, so "
        "`(x · 2) div 2` stays.",
        [
            *each(
                """add x ~0
                add ~0 x
                mul x ~1
                mul ~1 x
                div x ~1
                shl x ~0
                xor ~0 x
                add (mul (add x ~0) ~1) (mul y ~0)""",
                "A constant with a shape is an EXPAND of a CONST, and may be on either side.",
                "max_ops=0",
                **pairs(EDGE_INTS),
            ),
            *each("mul x 0 \n mul 0 x \n mod x 1 \n xor x x", "", "max_ops=0", x=EDGE_INTS[1]),
            *each("mul x ~0 \n mod x ~1 \n xor x x", "", "max_ops=1", x=EDGE_INTS),
            *each(
                "add (add x 3) 4 \n add 3 (add 2147483647 x) \n mul (mul x 65536) 65537",
                "Bring the two constants together.",
                "max_ops=1",
                x=EDGE_INTS[0],
            ),
            *each("div ~1 x \n mod ~1 x \n div (div x ~65536) ~65536", x=EDGE_INTS[EDGE_INTS != 0]),
            *traps.INTEGERS,
        ],
        randoms.with_tempting_constants(
            randoms.expression(randoms.INTEGERS + _ELEMENTWISE[:3], (4,))
        ),
    ),
    Level(
        "floats",
        "`x · 1.0`, `x + -0.0` and `max x x` are x. Few other laws survive NaN, infinities, -0.0 "
        "and rounding: `x + 0.0` and `x · 0.0` stay, and nothing is regrouped.",
        [
            *each(
                "mul x ~1.0 \n mul ~1.0 x \n add x ~-0.0 \n add ~-0.0 x \n max x x",
                asks="max_ops=0",
                x=EDGE_FLOATS,
            ),
            *traps.FLOATS,
            *traps.MATH,
            *each("exp2 (log2 x) \n log2 (exp2 x) \n mul (sqrt x) (sqrt x)", x=floats(20)),
        ],
        randoms.with_tempting_constants(randoms.expression(_ELEMENTWISE, (4,))),
    ),
    Level(
        "choices",
        "`where` with a constant condition, or with equal arms, is one of its arms. A `cast` to "
        "the operand's own dtype is the operand. `cmplt x x` is false. Two casts, or two bitcasts, "
        "seldom undo each other.",
        [
            *each(
                "where ~true x y \n where ~false x y \n where (cmplt x y) x x \n cast x dtype=f32",
                asks="max_ops=0",
                **pairs(EDGE_FLOATS),
            ),
            case("where (cmplt x x) 1.0 x", asks="max_ops=0", x=floats()),
            *each("where x ~true ~false \n where x ~false ~true \n where x x y", **pairs(BOOLS)),
            *each(
                "where (cmplt x y) ~0.0 ~-0.0 \n where (xor (cmplt x y) ~true) x y",
                '0.0 and -0.0 differ; and with a NaN, "not x < y" is not "y <= x".',
                **pairs(EDGE_FLOATS),
            ),
            *traps.CASTS,
        ],
        randoms.with_tempting_constants(randoms.expression(_ELEMENTWISE, ())),
    ),
    Level(
        "shapes",
        "A `reshape`, `permute`, `expand`, `pad` or `shrink` that changes nothing goes. Two "
        "reshapes in a row are one, and so are two permutes. `index (stack a b ..) k` with a "
        "constant k is that operand.",
        [
            *each(
                """reshape x shape=[2 3]
                permute x order=[0 1]
                expand x shape=[2 3]
                pad x pads=[0 0 0 0]
                shrink x 0 0 shape=[2 3]
                reshape (reshape x shape=[6]) shape=[2 3]
                permute (permute x order=[1 0]) order=[1 0]
                index (stack (mul x x) x) 1""",
                asks="max_ops=0",
                x=floats(2, 3),
            ),
            case("reshape (reshape x shape=[6]) shape=[3 2]", "", "max_ops=1", x=floats(2, 3)),
            *(
                case(
                    f"permute (permute x order={bracket(inner)}) order={bracket(outer)}",
                    "Axis k of the result is axis inner[outer[k]] of x.",
                    "max_ops=1",
                    x=floats(2, 2, 2),
                )
                for inner, outer in itertools.product(itertools.permutations(range(3)), repeat=2)
            ),
            *each(
                """permute x order=[1 0]
                pad (shrink x 1 0 shape=[2 3]) pads=[1 0 0 0]
                shrink (pad x pads=[1 0 0 1]) 0 0 shape=[3 3]
                shrink (shrink x 1 1 shape=[2 2]) 1 0 shape=[1 2]
                pad ~1.5 pads=[1 0 0 0]
                pad ~-0.0 pads=[1 0 0 0]
                reduce (reduce x op=add) op=add
                reduce ~0.1 op=add pop=2""",
                "The same shape does not mean the same elements.",
                x=floats(3, 3),
            ),
        ],
        randoms.with_tempting_constants(randoms.expression([*_MOVES, *randoms.REDUCTIONS[:2]])),
    ),
    Level(
        "programs",
        "Whole programs, with many roots that share nodes. Visit each node once, and do not "
        "recurse: a graph may be thousands of nodes deep.",
        [
            case(
                "; ".join(["d0 = add x x", *(f"d{k + 1} = max d{k} d{k}" for k in range(1200))])
                + "; mul d1200 1.0",
                asks="max_ops=1",
                x=floats(),
            ),
            large.MAPS[0],
            large.product(131, 259, 67),
        ],
        randoms.whole(Feature.LANGUAGE | Feature.EXTENSIONS, 12),
        60,
    ),
]
