"""The rules that tie each store to the `after` that follows it."""

from __future__ import annotations

from uop_ir.graph import version_of
from uop_ir.loops.nest import Nest, RuleError, versions_written
from uop_ir.node import UOp
from uop_ir.ops import Op


def check_versions(nest: Nest) -> dict[UOp, UOp]:
    """Check every store and `after`. Returns each storage's last version outside all loops."""
    storage = nest.storage
    last: dict[UOp, UOp] = {}
    followed: set[tuple[UOp, UOp]] = set()  # a storage, and an effect that an `after` of it names
    for version in storage:
        if version.op is Op.AFTER:
            followed.add((storage[version], version.src[1]))
            if version not in nest.same:
                _check_after(nest, version)
        is_newest = version not in nest.same or nest.same[version] is last[storage[version]]
        if is_newest and version not in nest.open:
            last[storage[version]] = version
    for version, writer in nest.writers.items():
        effects = [writer, *(nest.ends[loop] for loop in nest.loops(writer))]
        # A kernel may keep an alloc to itself, as scratch.
        private = writer.op is Op.KERNEL and storage[version].op is Op.ALLOC
        if not private and followed.isdisjoint((storage[version], e) for e in effects):
            which = "this store, or the end of a loop around it" if effects[1:] else "this line"
            raise RuleError(writer, f"expected an `after` of {{}} and {which}, found none", version)
    if nest.writers:
        nest.order()
    return last


def _check_after(nest: Nest, after: UOp) -> None:
    version, effect = after.src
    if effect.op is Op.END:
        loop, writer = effect.src[-1], nest.writers.get(nest.version(version))
        if loop in nest.open.get(version, ()):
            message = "expected a version from outside the loop {}, found {} from inside it"
            raise RuleError(after, message, effect, version)
        if writer is None or loop not in nest.loops(writer):
            message = "expected a loop that stores into the version {}, found {}, which does not"
            raise RuleError(after, message, version, effect)
    elif version not in versions_written(effect):
        if effect.op is Op.KERNEL:
            raise RuleError(after, "expected a version that {} writes, found {}", effect, version)
        message = "expected {}, the version that {} writes, found {}"
        raise RuleError(after, message, version_of(effect.src[0]), effect, version)
