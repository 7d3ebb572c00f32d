"""The kernelizer lab. Plans are run by the interpreter, which catches what C would let pass."""

from __future__ import annotations

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import Level, case, each, floats
from uop_ir.course.grader.levels import large, programs, traps
from uop_ir.fuzz import Feature

BRIEF = """\
`kernelize(graph, context)` returns a `Plan`: kernels of scalar loops that leave the buffers, and
fail the checks, as the graph does. `plan.buffers` starts with a `Storage` for each of
`graph.buffers`, used or not. A kernel's param k is `UOp.buffer(k, ...)`, bound to
`plan.buffers[args[k]]`. Its body holds `memory.at(offset).store(value)`, `range.end(statements)`
and CHECKs, and a load reads what memory holds when its statement runs. No access may be out of
range, even in the arm of a `where` that is not chosen. A loop's counter, `UOp.range(n, id)`, is
i64, so cast an i32 offset (`.cast(dtypes.i64)`) before you add it to one."""

_ELEMENTWISE = [*randoms.ELEMENTWISE, *randoms.INTEGERS]
_MOVED = [*randoms.ELEMENTWISE, *randoms.MOVEMENT * 2, *randoms.STACKING]
_VALUES = Feature.SHAPES | Feature.REDUCTIONS | Feature.SPECIALS

LEVELS = [
    Level(
        "elementwise",
        "For each STORE in `run_order(graph)`, make a kernel that loops over the elements. Write a "
        "function from a node and an index to a scalar: a LOAD reads its buffer there, an "
        "elementwise op is the same op on scalars (`with_src`), an EXPAND of a scalar is that "
        "scalar, and DETACH and STAGE are their operand.",
        [
            *each(
                "add x y \n mul (add x y) x \n detach x \n stage (mul x y)",
                x=floats(3),
                y=floats(3, seed=1),
            ),
            case("expand 2.5 shape=[3]"),
            *programs.ARGUMENTS,
            *(c for c in (*traps.FLOATS, *traps.INTEGERS, *traps.CASTS) if "[]" not in c.name),
            large.large("add x (mul x x)", x=(2**20 + 7,)),
        ],
        randoms.expression(_ELEMENTWISE, (5,)),
        15,
    ),
    Level(
        "movement",
        "RESHAPE, PERMUTE, EXPAND, SHRINK and INDEX move no data: each turns the index of its "
        "result into an index of its operand. Offsets may be computed. STACK chooses among its "
        "operands by the first index.",
        [*programs.MOVEMENT, *large.MAPS],
        randoms.expression(_MOVED),
        20,
    ),
    Level(
        "pad",
        "PAD reads its operand at a clamped index, and then chooses between that and zero.",
        programs.PADDING,
        randoms.expression([*_MOVED, *randoms.PADDING * 3]),
        20,
    ),
    Level(
        "reduce",
        "REDUCE folds its first `arg.pop` axes with `arg.op`, left to right in row-major order, "
        "as if from the first element. Give it a kernel and a temporary of its own, with an inner "
        "loop that accumulates.",
        [*programs.REDUCTIONS, *large.SUMS],
        randoms.expression([*_MOVED, *randoms.PADDING, *randoms.REDUCTIONS * 2]),
        20,
    ),
    Level(
        "memory",
        "A SHRINK of memory is a view. All versions (AFTER) of a buffer share its storage, and an "
        "ALLOC is a zeroed temporary. A store's value comes wholly from the old contents, and a "
        "load sees the version that it names, so copy what a store would spoil.",
        programs.MEMORY,
        randoms.whole(_VALUES | Feature.MEMORY),
        30,
    ),
    Level(
        "effects",
        "A CHECK becomes a kernel that checks each element, by "
        "`condition.check(code)` with the same code. A KERNEL node "
        "holds a finished kernel in `arg`: bind its param k to operand k, which is memory, or a "
        "value that you must first store. Its args must differ from each other. Math arrives as "
        "hundreds of core ops that share operands: remember each (node, index) that you have "
        "built, and store a value before it is too deep for Python's recursion.",
        [*programs.CHECKS, *programs.KERNELS, *programs.DTYPES, *traps.MATH],
        randoms.whole(Feature.LANGUAGE | Feature.EXTENSIONS | Feature.FAULTS, 6),
        30,
        ("checks",),
    ),
    Level(
        "fusion",
        "Store only what you must. Elementwise and movement ops join the kernel that uses them, so "
        "a chain of them is one kernel, and a matrix product never stores its terms. The grader "
        "also says how fast a product is beside ours. The scheduler lab closes that gap.",
        [
            *each(
                """max (add (mul x ~2.0) ~1.0) ~0.0
                add x (permute (reshape (mul x x) shape=[6 4]) order=[1 0])
                pad (shrink (mul x x) 1 1 shape=[2 3]) pads=[1 0 0 1]""",
                asks="max_kernels=1",
                x=floats(4, 6),
            ),
            case(
                "reduce (max (mul x x) x) op=add",
                "",
                "max_kernels=2 max_temporary=6",
                x=floats(4, 6),
            ),
            case("matmul x y", "", "max_temporary=128", x=floats(8, 8), y=floats(8, 8, seed=1)),
            large.ROUND_PRODUCT,
            large.product(131, 515, 259, asks="speed"),
            large.product(1024, 64, 1024, turned="y"),
        ],
    ),
]
