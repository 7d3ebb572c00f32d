"""Make an image inside its padding, so that it need not be copied there.

    for i, j: y[i, j] = relu(total)                      for each i, j of the frame: p[i, j] = 0
    for i, j: p[i, j] = y[i - 1, j - 1] or else 0   ->   for i, j: p[i + 1, j + 1] = relu(total)

Whatever else reads `y`, such as a residual connection, finds it in `p` too.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from uop_ir import Linear, Op, UOp
from uop_kernelize.fusion.rows import Group
from uop_kernelize.fusion.siblings import dense_digits
from uop_kernelize.nests.blocks import Blocks
from uop_kernelize.nests.nest import Nest, extent, volume
from uop_kernelize.nests.reshaping import partition, refine

# A volume has six faces around its middle.
MOST_PARTS = 7


def write_into_frames(groups: list[Group], blocks: Blocks) -> list[Group]:
    """The groups, less those that only pad an image which another has just made."""
    if not blocks.staged:
        return groups
    kept = dict(enumerate(groups))
    users: dict[UOp, list[int]] = defaultdict(list)  # a free block's first user is its writer
    for k, group in kept.items():
        for block in dict.fromkeys(group.writes + group.reads):
            users[block].append(k)
    for k in range(len(groups)):
        if (parts := _middle_and_frame(kept[k], blocks)) is None:
            continue
        middle, *frame = parts
        (image,), (padded,) = kept[k].reads, kept[k].writes
        others = [j for j in users[image] if j != k]
        moved = {j: new for j in others if (new := _moved(kept[j], middle))}
        if len(moved) < len(others):
            continue
        (padding,) = kept.pop(k).steps
        kept |= moved
        maker = users[image][0]
        kept[maker] = Group((*(replace(padding, work=x) for x in frame), *kept[maker].steps))
        # Several nests now write the padded block, and they rely on the order of its elements.
        blocks.single.discard(padded)
        blocks.free.difference_update((image, padded))
    return list(kept.values())


def _middle_and_frame(group: Group, blocks: Blocks) -> list[Nest] | None:
    """A padding's parts: one that copies the whole image, and then those that store a constant."""
    if not (len(group.steps) == len(group.nests) == len(group.reads) == len(group.writes) == 1):
        return None
    (nest,), (image,), (padded,) = group.nests, group.reads, group.writes
    is_movable = image in blocks.free and image not in blocks.staged and padded in blocks.free
    if nest.term or padded not in blocks.staged or not is_movable or len(nest.effects) > 1:
        return None
    if image in blocks.updated.values():  # an update is to take over its memory
        return None
    middle, *frame = sorted(partition(nest, nest.ids(), MOST_PARTS), key=lambda x: not x.reads)
    value = middle.effects[0].src[1]
    is_copy = value.op is Op.LOAD and dense_digits(value.src[0].src[1], middle.axes) is not None
    is_whole = volume(middle.axes) == image.size and not any(part.reads for part in frame)
    return [middle, *frame] if frame and is_copy and is_whole else None


def _moved(group: Group, copy: Nest) -> Group | None:
    """The group, using each element of the image at the place to which `copy` would take it.

    It is None if the group runs in tiles of rows, or if an index would need a division.
    """
    (image, source), (padded, target) = copy.reads[0].src, copy.writes[0].src
    old, new = Linear.of(source), Linear.of(target)

    def place(block: UOp, offset: Linear) -> Linear:
        if block is not image:
            return offset
        digits = (offset // old.terms[a] % extent(a) * new.terms[a] for a in copy.axes)
        return Linear.sum(digits) + new.const

    if group.tiling or len(group.nests) < len(group.steps):
        return None
    steps = []
    for step, nest in zip(group.steps, group.nests, strict=True):
        moved = refine(nest.rewritten({}, place).renamed({image: padded}), nest.ids())
        if len(moved.divisions) > len(nest.divisions):
            return None
        steps.append(replace(step, work=moved))
    return Group(tuple(steps))
