"""The scheduler lab. Each step has small, odd and large programs for bits, and then timed ones."""

from __future__ import annotations

from uop_ir.course.grader import randoms
from uop_ir.course.grader.cases import Level, each, floats
from uop_ir.course.grader.levels.large import large, product

BRIEF = """\
`schedule(work, context)` is called for each nest of loops, and returns a record that says how they
are to run: `Loops(...)` or `Tiles(...)`, from `uop_kernelize`. It may return None, which leaves the
nest to ours, for anything but a product. A schedule that would race, or change a bit, is refused
with the reason. `UOP_DEBUG=3` prints each schedule with its loops, whose counters are i64.

- `work.axes` names the axes of the outputs ("i0", "i1"...), and `work.fold_axes` those of the sum
  ("k0"...). No axis has size 1, and either tuple may be empty.
- `work.sizes` has each axis's size, and `work.itemsize` the bytes in an element.
- `work.reads` and `work.writes` say, for each load and store, how far it moves for a step along
  each axis that it uses.
- In a product, `work.rows` and `work.columns` are the output axes of each factor. Otherwise they
  are empty.
- `context.target` has `vector_bytes`, `registers`, `l1_bytes`, `l2_bytes` and `cores`.

Each step is timed against our schedule with the later steps taken off. The clock is processor time,
so a busy machine does not matter. `uop ladder NAME` plots what each of your steps has gained."""

_SMALL = "A step must fit in its axis, and an axis of size 1 is not there at all."
_NESTS = [*randoms.ELEMENTWISE, *randoms.MOVEMENT, *randoms.REDUCTIONS * 2]

LEVELS = [
    Level(
        "reorder",
        "Return `Loops(order)`, which names every axis once, outermost first. The textbook order "
        "walks down the columns of a product's second factor, and so uses one element of each "
        "cache line that it fetches. Put innermost the output axis along which memory is "
        "contiguous. The axes of a sum must keep their order among themselves.",
        [
            *each(
                """matmul x y
                add x x
                reduce x op=add
                reduce x op=max pop=2""",
                x=floats(3, 5),
                y=floats(5, 4, seed=1),
            ),
            product(67, 131, 93, turned="x"),
            product(
                *(256, 512, 512),
                "Which axis has a step of 1 in `work.reads` and `work.writes`? Put it last.",
                "speed=0.5 step=reorder",
            ),
        ],
        randoms.expression(_NESTS),
        2,
    ),
    Level(
        "vectorise",
        "Name that axis as `lane`, and give `lanes`: a power of two, at most what a register "
        "holds (`vector_bytes // itemsize`) and at most the axis's size. The size need not be a "
        "multiple of it. A C compiler may have vectorised step 1 by itself, but it cannot be "
        "counted on, and a tile needs lanes.",
        [
            product(5, 7, 3, _SMALL),
            large("add x (permute x order=[1 0])", _SMALL, x=(7, 7)),
            product(33, 65, 259),
            product(
                *(256, 256, 512),
                "Give `lane` and `lanes`, along the axis that is contiguous.",
                "speed=0.5 step=vectorise",
            ),
        ],
        randoms.expression(_NESTS),
        2,
    ),
    Level(
        "tile",
        "So far each multiply-add loads and stores its total. For a product, return "
        "`Tiles(lane, lanes, rows, vectors)`, which keeps `rows` by `vectors` totals in registers "
        "through the whole sum. Make the tile as large as fits in `registers`, beside one row of "
        "the second factor and two to spare.",
        [
            product(2, 9, 2, _SMALL),
            product(61, 47, 35, turned="xy"),
            product(131, 259, 67),
            product(
                *(720, 120, 400),
                "A tile needs about 8 totals to keep the processor busy, and must not spill.",
                "speed=0.6 step=tile",
            ),
        ],
    ),
    Level(
        "block",
        "Large factors fall out of the cache, and rows that lie 4 KiB apart fight for its sets. "
        "Cut the product into blocks of `height` by `width` outputs, summed `depth` terms at a "
        "time, so that a panel (`depth` by the tile's width) fits in the L1 cache and a block's "
        "rows in L2. Set `pack_panel`, which first copies each panel to dense scratch.",
        [
            product(259, 1031, 131),
            product(515, 67, 1031, turned="x"),
            product(
                *(512, 1024, 512),
                "This second factor is transposed, so unless it is packed each lane is a load.",
                "speed=0.55 step=block",
                turned="y",
            ),
            product(
                *(1024, 1024, 1024),
                "Pack the panels, and keep a block's rows (`height` by `depth`) within L2.",
                "speed=0.6 step=block",
            ),
        ],
    ),
    Level(
        "thread",
        "Set `tasks`, so that threads share the blocks, or the outer loops of `Loops`. Give each "
        "core several, but leave small nests on one thread. The outermost loop cannot then be an "
        "axis of the sum, or the threads would race on its totals. The grader's target has four "
        "cores, and it counts the time of the busiest.",
        [
            large("reduce x op=add", "Threads cannot share the axis of a sum.", x=(1031, 2053)),
            large("mul x x", x=(1021, 1031)),
            product(1031, 131, 521),
            product(
                *(1024, 1024, 1024),
                "Ask for at least as many `tasks` as there are cores, and make that many blocks.",
                "speed=0.6 step=thread",
            ),
        ],
    ),
]
