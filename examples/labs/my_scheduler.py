"""A scheduler: each nest's loops are reordered, vectorised, tiled, blocked and threaded."""

import math

from uop_kernelize import Loops, Tiles

# Waking a thread takes about as long as this many operations.
TASK_WORK = 100_000
# Packing an element is a load and a store. That is paid back once this many tiles read it.
TILES_TO_PACK_FOR = 4


def schedule(work, context):
    """How the loops of one nest are to run."""
    lane = innermost(work)
    if work.columns:
        return tiles(work, lane, context.target)
    return loops(work, lane, context.target)


# ---- Step 1: reorder


def innermost(work):
    """The output axis along which the most loads and stores move to the very next element."""

    def merit(axis):
        steps = [moves.get(axis, 0) for moves in work.reads + work.writes]
        return sum(1 if step == 1 else -1 for step in steps if step), work.sizes[axis]

    # A tile's lanes must lie along an axis that only one of the two factors uses.
    return max(work.rows + work.columns or work.axes, key=merit, default=None)


def loops(work, lane, target):
    """Plain loops, for a nest that is no product."""
    others = tuple(axis for axis in work.axes if axis != lane)
    if lane is None:
        return Loops(work.fold_axes)
    # Where a read goes along the fold, as in the sums of rows, the fold stays innermost.
    along_fold = any(moves.get(k) == 1 for moves in work.reads for k in work.fold_axes)
    order = (*others, lane, *work.fold_axes) if along_fold else (*others, *work.fold_axes, lane)
    threads = 1 if order[0] in work.fold_axes else tasks(work, target)  # or they would race
    return Loops(order, lane, lanes(work, lane, target), tasks=threads)


# ---- Step 2: vectorise


def lanes(work, lane, target):
    """As many as a register holds and the axis fills, and a power of two."""
    most = min(target.vector_bytes // work.itemsize, work.sizes[lane])
    return 1 << max(most.bit_length() - 1, 0)


# ---- Step 3: tile registers


def register_tile(height, width, registers):
    """Rows and vectors. Each step of the fold loads rows + vectors values for their product of
    multiply-adds, so the tile is as large as fits beside one row of the panel and two spares."""
    vectors = min(registers // 8, width)
    return min((registers - 2) // vectors - 1, height), vectors


# ---- Step 4: block and pack


def tiles(work, lane, target):
    """A product, as blocks of register tiles."""
    columns, rows = (work.columns, work.rows) if lane in work.columns else (work.rows, work.columns)
    height, width, depth = (volume(work, axes) for axes in (rows, columns, work.fold_axes))
    count = lanes(work, lane, target)
    tile_rows, vectors = register_tile(height, work.sizes[lane] // count, target.registers)
    span = vectors * count

    # A panel is read by every tile in its column, so it should fill no more than the L1 cache. A
    # block's rows are read for every panel, so they should stay in a part of the L2 cache.
    depth = even_part(depth, target.l1_bytes // (span * work.itemsize))
    block_height = even_part(height, target.l2_bytes // (2 * depth * work.itemsize), tile_rows)
    block_width = even_part(width, target.l2_bytes // (4 * block_height * work.itemsize), span)
    is_dense = all(moves.get(lane, 1) == 1 for moves in work.reads)
    return Tiles(
        lane,
        count,
        tile_rows,
        vectors,
        height=block_height,
        width=block_width,
        depth=depth,
        pack_panel=block_height >= TILES_TO_PACK_FOR * tile_rows or not is_dense,
        tasks=tasks(work, target),
    )


def even_part(size, most, multiple=1):
    """The size of equal parts of at most about `most`, so that the last overlaps little."""
    parts = math.ceil(size / max(most, 1))
    return min(math.ceil(size / parts / multiple) * multiple, size)


def volume(work, axes):
    return math.prod(work.sizes[axis] for axis in axes)


# ---- Step 5: thread


def tasks(work, target):
    """Several for each core, so that a slow core delays little, but none too small to pay."""
    return max(min(volume(work, work.sizes) // TASK_WORK, 8 * target.cores), 1)
