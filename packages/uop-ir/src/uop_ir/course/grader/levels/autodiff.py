"""The autodiff lab: the language's table of gradients, in the order that it gives."""

from __future__ import annotations

import itertools
import math

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import Case, Data, Level, case, each, f32, floats, pairs
from uop_ir.course.grader.levels.large import large
from uop_ir.course.grader.listing import bracket
from uop_ir.fuzz.values import marker

BRIEF = """\
`gradients(y, xs, context)` returns, for each x, nodes for ∂y/∂x in x's shape. y is an f32 scalar,
and an x is any f32 value that it may be made of. At a node u, `g` is the sum of the shares that its
users handed it; it hands a share to each operand in turn. Float addition is not associative, so the
order is part of the result, which must be right to the bit. You meet only the ops named below: uop
carries the gradient across all others for you."""


def _through(value: str, shape: tuple[int, ...], hint: str = "", **inputs: Data) -> Case:
    """The gradient by x of a sum of `value`, whose weights all differ so that none can hide."""
    y = f"reduce (mul ({value}) w) op=add pop={len(shape)}" if shape else f"mul ({value}) w"
    return case(f"gradient ({y}) x", hint, "", **inputs, w=floats(*shape, seed=9))


def _scalars(texts: str, hint: str = "", points: tuple[float, ...] = (1.7, -0.3)) -> list[Case]:
    others = {"a": f32(0.37).reshape(()), "b": f32(-2.9).reshape(())}
    return [c for at in points for c in each(texts, hint, "", x=f32(at).reshape(()), **others)]


_ORDER = (
    "The order of a sum changes its result. List y's graph depth first, operands left to right, "
    "walk that list backwards, and add each share to those that arrived before it."
)
_GROWN = "Sum over the grown axes with one `reduce`, after moving them to the front in order."
_PLAIN = [randoms.add_or_mul]
_ELEMENTWISE = [*randoms.ELEMENTWISE, *randoms.MATH]
_SHAPED = [*_PLAIN, *_PLAIN, *randoms.MOVEMENT, *randoms.STACKING, *randoms.PADDING]
_EVERYTHING = [*_ELEMENTWISE, *_SHAPED, *randoms.REDUCTIONS, *randoms.INTEGERS]

LEVELS = [
    Level(
        "walk",
        "List y's graph depth first, operands left to right (`toposort` does), and walk the list "
        "backwards with 1.0 at y. Hand shares only to f32 operands on a path to an x, left to "
        "right, and sum each node's as they arrive. `add a b` hands on `g` and `g`; `mul a b` "
        "hands on `g·b` and `g·a`. An x that nothing reaches gets zeros.",
        [
            *_scalars("gradient (add x a) x \n gradient (add a x) x \n gradient x x"),
            *_scalars(
                "gradient (mul x a) x \n gradient (mul a x) x \n gradient (mul (mul a x) b) x",
                "Each operand of a product gets g times the other operand.",
            ),
            *_scalars("gradient (mul a b) x", "With no path from x to y, the gradient is zeros."),
            *_scalars(
                """gradient (add x x) x
                gradient (mul x x) x
                gradient (add (mul x a) (mul x b)) x
                u = mul x a; gradient (mul (add u b) u) x""",
                "A node that is used twice gets two shares: add them, and only then go on from it.",
            ),
            *(
                c
                for p, q, r in itertools.permutations(("1e8", "-1e8", "1.0"))
                for c in _scalars(
                    f"""gradient (add (add (mul x {p}) (mul x {q})) (mul x {r})) x
                    gradient (add (mul x {p}) (add (mul x {q}) (mul x {r}))) x
                    u = mul x {r}; gradient (add (mul x {p}) (add (mul x {q}) u)) x""",
                    _ORDER,
                    (1.7,),
                )
            ),
            *_scalars(
                """gradient (add (mul (mul x x) a) (mul x b)) x
                gradient (mul (mul (mul x x) x) x) x""",
                _ORDER,
                (1.7, -0.3, 0.77, 3.3, 1.13, 0.091),
            ),
            *_scalars("u = mul x a; gradient (add (mul u u) x) u", "An x need not be a leaf."),
            case(
                "; ".join(["d0 = add x x", *(f"d{k + 1} = add d{k} d{k}" for k in range(60))])
                + "; gradient d60 x",
                "Visit each node once, not once for each path to it.",
                x=floats(),
            ),
        ],
        randoms.gradient(_PLAIN, ()),
    ),
    Level(
        "elementwise",
        "`max a b`: a gets `g` if `b < a`, else 0 if `a < b`, else `g·0.5`; b likewise. `recip`: "
        "`g·((u·u)·-1)`. `where c a b`: `where c g 0` and `where c 0 g`. `exp2`: "
        "`g·(u·0.6931472)`. `log2 a`: `g·recip(a·0.6931472)`. `sqrt`: `g·recip(u·2)`. `sin a`: "
        "`g·sin(a + 1.5707964)`.",
        [
            *_scalars(
                "gradient (mul (max x a) b) x \n gradient (mul (max a x) b) x",
                "The larger operand gets g, and at a tie, or with a NaN, each gets half.",
                (1.7, -0.3, 0.37, math.nan),
            ),
            *_scalars(
                "gradient (where (cmplt x a) (mul x b) x) x \n gradient (where (cmplt x a) a x) x",
                "The arm that is not chosen gets 0, and the condition gets nothing.",
            ),
            *_scalars(
                "gradient (mul (where (cmplt x a) a x) inf) x",
                "Choose with `where`: multiplying by 0 turns an infinite g into NaN.",
            ),
            *(
                c
                for op in ("recip", "exp2", "log2", "sqrt", "sin")
                for c in _scalars(
                    f"gradient (mul ({op} x) b) x",
                    "Group the products just as the task sheet does: each one rounds.",
                    (1.7, 0.3, 2.9, 0.011, 13.7, 5.3, 0.83, 0.0),
                )
            ),
        ],
        randoms.gradient([x for x in _ELEMENTWISE if x is not marker], ()),
    ),
    Level(
        "stops",
        "`detach` hands on nothing, and `stage` hands on `stage g`. `cast` and `bitcast` hand on "
        "`g` from f32 to f32. No share goes to or through an integer or a bool.",
        [
            *_scalars(
                """gradient (mul x (detach x)) x
                gradient (detach (mul x a)) x
                gradient (add x (mul (detach (mul x x)) b)) x""",
                "`detach` has its operand's value, but no gradient goes through it.",
            ),
            *_scalars(
                """gradient (mul x (cast (cast x dtype=i32) dtype=f32)) x
                gradient (cast (mul (cast x dtype=i32) 3) dtype=f32) x
                gradient (cast (cast x dtype=bool) dtype=f32) x
                gradient (mul x (cast (cmplt a x) dtype=f32)) x
                gradient (bitcast (bitcast x dtype=i32) dtype=f32) x
                gradient (add x (floor x)) x""",
                "An integer or a bool does not vary smoothly, so no share goes to or through one.",
            ),
            *_scalars(
                """gradient (mul (stage (mul x a)) x) x
                gradient (mul (cast x dtype=f32) a) x
                gradient (mul (bitcast x dtype=f32) a) x"""
            ),
            *_scalars(
                "gradient (add x (detach (recip x))) x \n gradient (add (detach (mul x inf)) x) x",
                "Nothing is not the same as a share of 0, which times infinity is NaN.",
                (0.0,),
            ),
        ],
        randoms.gradient([*_ELEMENTWISE, *randoms.INTEGERS], ()),
    ),
    Level(
        "reduce",
        "`reduce op=add` hands on `g` expanded back. For `op=max`, `hit` is 1.0 where not `a < u` "
        "and else 0.0, `count` is `hit` summed over the same axes, and the share is "
        "`expand(g·recip(count))·hit`. `expand a` moves the grown axes of `g` to the front in "
        "increasing order, and sums them by one `reduce` (from a scalar: all of `g`). `reshape` "
        "reshapes `g` back.",
        [
            case("gradient (reduce x op=add) x", x=floats(3)),
            _through("reduce x op=add", (3,), x=floats(2, 3)),
            _through("reduce x op=add pop=2", (2,), "`pop` axes are folded.", x=floats(2, 3, 2)),
            _through("reshape x shape=[3 2]", (3, 2), x=floats(2, 3)),
            _through("reduce x op=max", (3,), x=floats(4, 3)),
            *(
                _through(value, shape, "Ties split the gradient equally: divide by `count`.", x=x)
                for value, shape, x in (
                    ("reduce x op=max", (), f32(1, 3, 3)),
                    ("reduce x op=max", (), f32(0.0, -0.0, 0.0, -1)),
                    ("reduce x op=max", (3,), f32(1, 5, 2, 1, 4, 2, 1, 5, 0).reshape(3, 3)),
                    ("reduce x op=max pop=2", (2,), f32(7, 1, 7, 2, 0, 2, 7, 0).reshape(2, 2, 2)),
                    ("reduce x op=max", (), f32(1, math.nan, 3)),
                )
            ),
            *(
                _through(f"expand x shape={bracket(new)}", new, _GROWN, x=floats(*old))
                for old, new in (
                    ((), (4, 5)),
                    ((1, 3), (5, 3)),
                    ((3, 1), (3, 3)),
                    ((1, 2, 1), (4, 2, 5)),
                    ((2, 1, 1), (2, 1, 3)),
                    ((2, 3), (2, 3)),
                )
            ),
        ],
    ),
    Level(
        "movement",
        "`permute` permutes `g` by the inverse order. `pad` hands on the window of `g` that held "
        "its operand, and `shrink` pads `g` back. `stack` hands `g.index(j)` to operand j, and "
        "`index` pads `g` with zeros. Every offset is a CONST.",
        [
            *(
                _through(
                    f"permute x order={bracket(order)}",
                    tuple(shape[k] for k in order),
                    "Axis k of the result is axis order[k] of x, so the inverse has k at order[k].",
                    x=floats(*shape),
                )
                for shape in ((2, 2, 2), (2, 3, 4))
                for order in itertools.permutations(range(3))
            ),
            *(
                _through(f"pad x pads=[{pads}]", new, "x starts after the padding before it.", x=x)
                for pads, new, x in (
                    ("1 0", (3,), floats(2)),
                    ("0 2", (4,), floats(2)),
                    ("2 1", (6,), floats(3)),
                    ("1 2 3 0", (5, 5), floats(2, 2)),
                    ("0 0 0 1 2 0", (2, 2, 4), floats(2, 1, 2)),
                )
            ),
            *(
                _through(
                    f"shrink x {offsets} shape={bracket(new)}",
                    new,
                    "Pad by the offset before, and by what is left of the axis after.",
                    x=x,
                )
                for offsets, new, x in (
                    ("0", (2,), floats(3)),
                    ("1", (2,), floats(3)),
                    ("3", (2,), floats(6)),
                    ("2 0", (1, 2), floats(3, 3)),
                    ("0 1", (2, 2), floats(4, 4)),
                )
            ),
            _through("stack a x x", (3, 2), x=floats(2), a=floats(2, seed=1)),
            _through("stack x (mul x x)", (2,), x=floats()),
            _through("index x 2", (), x=floats(4)),
            _through("index x 0", (2,), x=floats(3, 2)),
            _through("index x 1 2", (2,), x=floats(2, 3, 2)),
            _through("matmul x a", (2, 4), x=floats(2, 3), a=floats(3, 4, seed=1)),
            _through("matmul x x", (3, 3), x=floats(3, 3)),
        ],
        randoms.gradient([*_SHAPED, *randoms.REDUCTIONS]),
        50,
    ),
    Level(
        "programs",
        "One call may ask for several xs, and one x may be made of another: each gets what it "
        "would get alone. A gradient is ordinary nodes, so it can be differentiated again. Graphs "
        "may be thousands of nodes deep, so do not recurse.",
        [
            *_scalars(
                """y = mul (add x a) (mul x b); out0 = gradient y x; out1 = gradient y b;
                    out2 = gradient y a
                u = mul x a; y = mul u (add u x); out0 = gradient y u; out1 = gradient y x""",
                "When u and the x that it is made of are both asked for, the walk goes on past u.",
            ),
            *_scalars(
                """gradient (gradient (mul (mul x x) x) x) x
                gradient (gradient (sin x) x) x
                gradient (gradient (exp2 x) x) x"""
            ),
            _through("max x y", (16,), **pairs(f32(0.0, -0.0, math.inf, math.nan))),
            case(
                "; ".join(["d0 = add x x", *(f"d{k + 1} = add d{k} 1.0" for k in range(1200))])
                + "; gradient d1200 x",
                x=floats(),
            ),
            large("gradient (reduce (matmul x y) op=add pop=2) y", x=(67, 259), y=(259, 131)),
            large("gradient (reduce (mul x x) op=max pop=2) x", x=(1024, 1031)),
        ],
        randoms.gradient(_EVERYTHING, wanted=3),
        60,
        ("together",),
    ),
]
