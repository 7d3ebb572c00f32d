"""Cases about shapes, memory and faults, for the three stages that make and run a plan."""

from __future__ import annotations

import itertools
import math

import numpy as np

from uop_ir.course.grader.cases import (
    BOOLS,
    EDGE_INTS,
    Case,
    case,
    each,
    f32,
    floats,
    i32,
    ints,
    pairs,
)
from uop_ir.course.grader.listing import bracket, read

_B = "b = buffer 4 dtype=f32 slot=0 data=[1.5 -2.0 3.25 4.0]"
_SQUARE = "b = buffer 4 dtype=i32 slot=0 data=[1 2 3 4]; m = reshape (load b) shape=[2 2]"

ARGUMENTS = each(
    """a = buffer 2 dtype=f32 slot=0 data=[7.0 8.0]; add x y
    a = buffer 3 dtype=i32 slot=3 data=[7 8 9]; b = buffer 3 dtype=f32 slot=5; after b (store b y)
    where ~false x y
    add (where ~true y x) z
    where (cmplt y z) (where ~true z x) y
    add (cast (mul (bitcast x dtype=i32) ~0) dtype=f32) (mul y z)
    out0 = where ~false x y; out1 = mul z z""",
    "A buffer that nothing reads still has its place. Make a kernel's params and its args from "
    "one list, and find a buffer by that list, not by counting the ones in use.",
    x=floats(3),
    y=floats(3, seed=1),
    z=floats(3, seed=2),
)

MOVEMENT = [
    case("reshape (mul x x) shape=[3 2]", x=floats(2, 3)),
    case("add x x", x=floats()),
    *(
        case(
            f"permute x order={bracket(order)}", "Axis k of the result is axis order[k] of x.", x=x
        )
        for x in (floats(2, 2, 2), floats(2, 3, 4))
        for order in itertools.permutations(range(3))
    ),
    *each(
        """reshape (permute x order=[1 0]) shape=[2 6]
        permute (reshape x shape=[2 3 2]) order=[2 0 1]
        expand (reshape x shape=[3 1 4]) shape=[3 2 4]
        add x (expand (shrink x 0 2 shape=[3 1]) shape=[3 4])
        shrink x 1 0 shape=[2 3]
        shrink (shrink x 0 1 shape=[3 3]) 1 2 shape=[2 1]
        shrink x 0 (mod (max k 0) 3) shape=[2 2]
        index x 2
        index x 1 3
        index x (mod (max k 0) 3)
        stack x (mul x x) x
        permute (stack (index x 0) (index x 2)) order=[1 0]""",
        "Turn the index of the result into the index of the operand, one op at a time.",
        x=floats(3, 4),
        k=i32(5).reshape(()),
    ),
    case(
        "add (index (stack x y) 1) (shrink (reshape (stack x z) shape=[6]) 3 shape=[3])",
        "If a read is simplified away, its buffer must leave both the params and the args, or "
        "neither.",
        x=floats(3),
        y=floats(3, seed=1),
        z=floats(3, seed=2),
    ),
]

PADDING = [
    *(
        case(
            f"pad x pads=[{pads}]",
            "x starts after the padding before it. `where` evaluates both arms, so clamp the index "
            "into x before reading, and then choose the zero.",
            x=floats(*shape),
        )
        for pads, shape in (
            ("1 0", (3,)),
            ("0 2", (3,)),
            ("2 1", (1,)),
            ("1 2 3 0", (2, 2)),
            ("0 0 1 1", (2, 3)),
            ("0 1 0 0 2 0", (2, 1, 2)),
        )
    ),
    *each(
        """pad (add x ~1.0) pads=[1 1]
        pad (recip x) pads=[0 2]
        recip (pad x pads=[1 0])
        pad (pad x pads=[1 0]) pads=[0 1]
        shrink (pad x pads=[2 2]) 1 shape=[4]
        pad (shrink x 1 shape=[2]) pads=[1 1]
        pad (cmplt x ~0.0) pads=[1 1]
        pad (expand 2.0 shape=[2]) pads=[1 1]
        add (shrink (pad (mul x x) pads=[3 0]) 0 shape=[3]) y""",
        "The padding is zero whatever was computed under it: mask the value, not the load, and "
        "choose with `where`, as 0 · inf is NaN.",
        x=f32(math.inf, -2, math.nan),
        y=floats(3),
    ),
]

REDUCTIONS = [
    *(
        case(f"reduce x op={op} pop={pop}", "Fold left to right, in row-major order.", x=x)
        for op in ("add", "mul", "max")
        for pop, x in ((1, floats(19)), (1, floats(1, 2)), (2, floats(4, 3, 2)), (1, ints(3, 2)))
    ),
    *(
        case(
            f"reduce x op={op}",
            "Start from the first element, or from a true identity: -0.0 "
            "for a float sum, and the least value for a maximum.",
            x=x,
        )
        for op, x in (
            ("add", f32(-0.0, -0.0)),
            ("max", f32(-3, -2, -5)),
            ("max", f32(-math.inf, -math.inf)),
            ("max", f32(1, math.nan, 2)),
            ("max", f32(-0.0, 0.0, -0.0)),
            ("max", i32(-(2**31), -(2**31))),
        )
    ),
    *each(
        """reduce (permute x order=[1 0]) op=add
        reduce (reduce x op=max) op=add
        add (reduce x op=add) (reduce x op=max)
        add x (expand (reshape (reduce x op=max) shape=[1 4]) shape=[3 4])
        pad (reduce x op=add) pads=[1 2]
        reduce (pad x pads=[1 1 0 0]) op=max
        matmul x (permute x order=[1 0])
        r = reduce x op=add; out0 = mul r r; out1 = reduce r op=max""",
        "Each output element needs an accumulator that starts afresh.",
        x=floats(3, 4),
    ),
]

MEMORY = [
    *each(
        f"""{_B}; after b (store b (mul (load b) (load b)))
        {_B}; after b (store (shrink b 1 shape=[2]) x)
        {_B}; after b (store (shrink (shrink b 1 shape=[3]) 1 shape=[]) 9.0)
        {_B}; load (shrink (shrink b 1 shape=[3]) 1 shape=[2])
        {_B}; after b (store (shrink b (mod (max k 0) 3) shape=[2]) x)
        {_B}; c = after b (store (shrink b 0 shape=[2]) x);
            after c (store (shrink c 1 shape=[2]) x)""",
        "A view adds its offset to its parent's, and a store changes only what is in its view.",
        x=floats(2),
        k=i32(5).reshape(()),
    ),
    *each(
        """s = alloc 4 dtype=f32; load (after s (store (shrink s 1 shape=[2]) x))
        s = alloc 2 dtype=f32; load (after s (store s (add (load s) x)))
        s = alloc 2 dtype=f32; add (load s) x""",
        "An ALLOC of the graph starts every run as zeros: its Storage is `zeroed`.",
        x=floats(2),
    ),
    *each(
        f"""{_B}; after b (store (shrink b 1 shape=[3]) (load (shrink b 0 shape=[3])))
        {_B}; after b (store (shrink b 0 shape=[3]) (load (shrink b 1 shape=[3])))
        {_B}; v = load b; after b (store b (add v (expand (index v 0) shape=[4])))
        {_B}; v = load b; after b (store b (add v (expand (reduce v op=add) shape=[4])))
        {_B}; after b (store b (pad (shrink (load b) 0 shape=[3]) pads=[1 0]))
        {_B}; after b (store (shrink b 1 shape=[]) (reduce (load b) op=add))
        {_SQUARE}; after b (store b (reshape (permute m order=[1 0]) shape=[4]))
        {_SQUARE}; after b (store b (reshape (matmul m m) shape=[4]))""",
        "A store's whole value comes from the old contents. A kernel that reads the buffer that it "
        "writes, at another index, meets its own results: go through a temporary.",
    ),
    *each(
        f"""{_B}; c = after b (store b x); add (load b) (load c)
        {_B}; v = mul (load b) x; c = after b (store b x); mul v (load c)
        {_B}; a = buffer 4 dtype=f32 slot=1 data=[5.0 6.0 7.0 8.0];
            a1 = after a (store a (load b)); b1 = after b (store b (load a))""",
        "A load sees the version that it names. If its buffer is written before its value is used, "
        "keep a copy.",
        x=floats(4),
    ),
]

_FAULTY = """div x y
index x k
out0 = div x y; out1 = index x k
out0 = index x k; out1 = reduce (div x y) op=add"""

CHECKS = [
    c
    for y, k in ((i32(1, 2, 3), 1), (i32(1, 0, 3), 1), (i32(1, 2, 3), 3), (i32(1, 2, 0), -1))
    for c in each(
        _FAULTY,
        "A failed check notes its code and carries on. The result is the lowest such code, or -1.",
        "checks",
        x=i32(7, 8, 9),
        y=y,
        k=i32(k).reshape(()),
    )
]


def _kernel(name: str, hint: str, body: str, last: str, spare: int = 0) -> Case:
    """A kernel as it is written. It works on the i32 buffer %r, which follows any `spare` ones."""
    slots = list(enumerate("ab"[1 - spare :]))
    head = [f"%{x} = buffer 3 dtype=i32 slot={k} data=[{k + 1} {k + 5} 9]" for k, x in slots]
    params = [f"%{'r' if x == 'b' else 'p'} = buffer 3 dtype=i32 slot={k}" for k, x in slots]
    opening = f"%k = kernel {' '.join(f'%{x}' for _, x in slots)} name=l_3 {{"
    lines = [f"  {line.strip()}" for line in [*params, *body.split(";")]]
    text = "\n".join([*head, opening, *lines, f"}} {last}", "%b1 = after %b %k"])
    return Case(name, read(text), hint)


KERNELS = [
    _kernel(
        "a kernel with a param that it does not use",
        "BUFFER k is param k, and is bound to args[k], whether or not the others are used.",
        "%v = shrink %r 1 shape=[]; %s = store %v 7",
        "%s",
        spare=1,
    ),
    _kernel(
        "one load, before and after a store",
        "A LOAD reads when its statement runs, so its value cannot be kept for the next statement.",
        "%v = shrink %r 0 shape=[]; %x = load %v; %y = add %x %x; %s = store %v %y",
        "%s %s",
    ),
    _kernel(
        "a loop whose count is the loop around it",
        "A count is computed where its loop starts.",
        "%i = range 3; %j = range %i; %v = shrink %r %j shape=[]; %s = store %v %i; "
        "%e = end %s %j; %f = end %e %i",
        "%f",
    ),
    _kernel(
        "one range for two loops",
        "One RANGE may serve several loops, one after another.",
        "%i = range 3; %v = shrink %r %i shape=[]; %x = load %v; %y = mul %x %i; "
        "%s = store %v %y; %e = end %s %i",
        "%e %e",
    ),
    *each(
        f"""{_B}; i = range 3; v = load (shrink b i shape=[]);
            after b (end (store (shrink b (add i 1) shape=[]) v) i)
        {_B}; i = range 4; j = range 3; v = shrink b i shape=[];
            after b (end (end (store v (add (load v) (cast j dtype=f32))) j) i)
        {_B}; i = range (mod k 4); after b (end (store (shrink b i shape=[]) 9.0) i)""",
        "A loop's count may be computed, and may be 0 or less.",
        k=i32(-5).reshape(()),
    ),
]

_WIDE = np.array([7, -7, -1, 2**32 + 5, 2**63 - 1, -(2**63)], np.int64)
_BYTES = np.array([1, 2, 127, 128, 200, 255], np.uint8)
_DOUBLES = np.array([0.1, -2.5, 0.0, -0.0, 1e300, 5e-324, math.inf, math.nan])
_HALVES = f32(
    0.1, -2.5, -0.0, 2049, 2051, 257, 259, 65519, 65520, 1e-7, 3e-8, 1e-40, math.inf, math.nan
)

DTYPES = [
    *(
        c
        for x in (_WIDE, _BYTES)
        for c in each(
            """add (mul x y) x
            xor (div x y) (mod x y)
            cmplt (add x y) (max x y)
            cast x dtype=f32
            cast x dtype=i32""",
            "Each integer type wraps at its own width.",
            **pairs(x),
        )
    ),
    case("shl x (cast y dtype=i64)", **pairs(_WIDE, i32(0, 31, 40, 63))),
    *each("cast x dtype=u8 \n cast x dtype=i64 \n cast x dtype=f64", x=EDGE_INTS),
    *each(
        "add (mul x y) x \n max x y \n recip x \n cast x dtype=f32 \n bitcast (add x y) dtype=i64",
        **pairs(_DOUBLES),
    ),
    case("cast x dtype=f64", x=BOOLS),
    *(
        c
        for half in ("f16", "bf16")
        for c in each(
            f"""cast x dtype={half}
            cast (pad (cast x dtype={half}) pads=[1 0]) dtype=f32""",
            "Round to the nearest, and a tie to the even one.",
            x=_HALVES,
        )
    ),
]
