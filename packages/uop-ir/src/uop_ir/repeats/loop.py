"""`Loop`: a REPEAT while it is built or changed. `Results`: what can be asked of a finished one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from uop_ir.dtype import DType, dtypes
from uop_ir.node import UOp
from uop_ir.ops import RESULT_OPS, Op, Repeat
from uop_ir.repeats.views import lifted, repeated, views_among, wide_among
from uop_ir.walk import operands, rebuilt, substitute, toposort

# LAST with a carry's variable, or HISTORY with any value of the body.
Question = tuple[Op, UOp]


@dataclass
class Loop:
    """A body over variables, which are PARAM nodes, and what each variable stands for.

    A carry is `starts[v]` in the first step, and then what `nexts[v]` was in the step before. A
    variable in `sequences` is one row of its value in each step, and one in `constants` all of it.
    With `reverse`, the steps go from the last row to the first.

    If there is a `count`, only that many rows are visited, and the other rows of a history hold
    anything. Each sequence still has `steps` rows.
    """

    steps: int
    reverse: bool = False
    count: UOp | None = None
    starts: dict[UOp, UOp] = field(default_factory=dict)
    nexts: dict[UOp, UOp] = field(default_factory=dict)
    sequences: dict[UOp, UOp] = field(default_factory=dict)
    constants: dict[UOp, UOp] = field(default_factory=dict)
    unused: int = 0  # no variable has this number or a higher one

    @staticmethod
    def of(repeat: UOp) -> Loop:
        (count, *given), (steps, reverse, nexts, sequences) = repeat.src, repeat.arg
        is_full = count.op is Op.CONST and count.arg == steps
        loop = Loop(steps, reverse, None if is_full else count)
        for x, following in zip(given, nexts, strict=False):
            loop.nexts[loop.carry(x)] = following
        for x in given[len(nexts) : len(nexts) + sequences]:
            loop.sequence(x)
        for x in given[len(nexts) + sequences :]:
            loop.constant(x)
        return loop

    @property
    def given(self) -> dict[UOp, UOp]:
        """Each variable and the value outside that it comes from, in the order of the operands."""
        return self.starts | self.sequences | self.constants

    def variable(self, dtype: DType, shape: tuple[int, ...]) -> UOp:
        self.unused += 1
        return UOp.param(self.unused - 1, dtype, shape)

    def carry(self, start: UOp) -> UOp:
        """A new carry's variable. It needs an entry in `nexts` before the loop is closed."""
        self.starts[variable := self.variable(start.dtype, start.shape)] = start
        return variable

    def sequence(self, rows: UOp) -> UOp:
        self.sequences[variable := self.variable(rows.dtype, rows.shape[1:])] = rows
        return variable

    def constant(self, value: UOp) -> UOp:
        self.constants[variable := self.variable(value.dtype, value.shape)] = value
        return variable

    def rewrite(self, values: Sequence[UOp], change: Callable[[list[UOp]], list[UOp]]) -> list[UOp]:
        """Apply a pass to the body: to the `nexts`, and to these other values, which it gives."""
        new = change([*self.nexts.values(), *values])
        self.nexts = dict(zip(self.nexts, new, strict=False))
        return new[len(self.nexts) :]

    def varying(self, nodes: Sequence[UOp]) -> set[UOp]:
        """Those of the body's `nodes` that can differ from one step to the next."""
        found = {*self.starts, *self.sequences}
        for node in nodes:
            if not found.isdisjoint(operands(node)):
                found.add(node)
        return found

    def hoist(self, values: Sequence[UOp]) -> list[UOp]:
        """Compute before the loop whatever is the same in every step. Gives `values` anew."""

        def change(roots: list[UOp]) -> list[UOp]:
            nodes = toposort(roots)
            stay = self.varying(nodes) | wide_among(nodes)
            # A call may be a custom gradient's rule, which only its user understands.
            stay.update(u for u in nodes if not u.src or u.op in (Op.CALL, Op.REPEAT))
            reached = toposort(roots, lambda u: operands(u) if u in stay else ())
            moved = [u for u in reached if u not in stay]
            variables = map(self.constant, substitute(moved, self.constants))
            return substitute(roots, dict(zip(moved, variables, strict=True)))

        return self.rewrite(values, change)

    def prune(self, values: Sequence[UOp]) -> None:
        """Drop each variable that `values` do not depend on, in this step or an earlier one."""
        used = set(toposort(values, lambda u: [self.nexts[u]] if u in self.nexts else operands(u)))
        for table in (self.starts, self.nexts, self.sequences, self.constants):
            for variable in table.keys() - used:
                del table[variable]

    def close(self) -> Results:
        return Results(self)


class Results:
    """The nodes, outside a loop, for what happened in it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # In the node, a variable is the param at its operand's position.
        self._named = {v: UOp.param(k, v.dtype, v.shape) for k, v in enumerate(loop.given)}
        nexts = tuple(rebuilt(loop.nexts[v], self._named) for v in loop.starts)
        count = loop.count or UOp.const(loop.steps, dtypes.i64)
        arg = Repeat(loop.steps, loop.reverse, nexts, len(loop.sequences))
        self.repeat = UOp(Op.REPEAT, (count, *loop.given.values()), arg)

    def last(self, carry: UOp) -> UOp:
        """A carry's value after the last step."""
        return self.answer((Op.LAST, carry))

    def history(self, value: UOp, ops: Collection[Op] = ()) -> UOp:
        """The value in every step, stacked. Of a view, only what it reads is stored.

        The same holds for the elementwise `ops`, which are then done for all the steps at once.
        """
        loop, nodes = self._loop, toposort([value])
        views = views_among(nodes).union(u for u in nodes if u.op in ops)
        varying = loop.varying(nodes)
        rows: dict[UOp, UOp] = {}
        for node in toposort([value], lambda u: u.src if u in views and u in varying else ()):
            if node not in varying:
                rows[node] = repeated(self.outside(node), loop.steps)
            elif node in views:
                rows[node] = lifted(node, [rows[x] for x in node.src])
            else:
                rows[node] = loop.sequences.get(node) or self.answer((Op.HISTORY, node))
        return rows[value]

    def outside(self, value: UOp) -> UOp:
        """A value that is the same in every step."""
        return substitute([value], self._loop.constants)[0]

    def answer(self, question: Question) -> UOp:
        """The plain LAST or HISTORY node."""
        op, value = question
        if not self._loop.steps:
            empty = UOp.const(0, value.dtype, (0, *value.shape))
            return self._loop.starts[value] if op is Op.LAST else empty
        return UOp(op, (self.repeat,), rebuilt(value, self._named))


def rewrite_loops(
    roots: Sequence[UOp], change: Callable[[Loop, list[Question]], list[UOp]]
) -> list[UOp]:
    """Replace each loop. `change` is given all that the graph asks of it, and gives the answers."""
    nodes = toposort(roots)
    asked: dict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes:
        if node.op in RESULT_OPS:
            asked[node.src[0]].append(node)
    new: dict[UOp, UOp] = {}
    for repeat in (node for node in nodes if node.op is Op.REPEAT):
        loop, results = Loop.of(rebuilt(repeat, new)), asked[repeat]
        new.update(zip(results, change(loop, [(u.op, u.arg) for u in results]), strict=True))
    return [rebuilt(root, new) for root in roots]


def unrolled(roots: Sequence[UOp]) -> list[UOp]:
    """`roots` with every step of every loop written out."""

    def unroll(loop: Loop, questions: list[Question]) -> list[UOp]:
        body = unrolled([*loop.nexts.values(), *(value for _, value in questions)])
        carries, seen = loop.starts, {}
        for t in range(loop.steps)[:: -1 if loop.reverse else 1]:
            rows = {v: xs.index(t) for v, xs in loop.sequences.items()}
            values = substitute(body, carries | rows | loop.constants)
            following, seen[t] = values[: len(carries)], values[len(carries) :]
            if loop.count is not None:
                runs = loop.count.like(t).lt(loop.count)
                pairs = zip(following, carries.values(), strict=True)
                following = [runs.expand(x.shape).where(x, old) for x, old in pairs]
            carries = dict(zip(carries, following, strict=True))
        return [
            carries[value] if op is Op.LAST else UOp.stack([seen[t][k] for t in sorted(seen)])
            for k, (op, value) in enumerate(questions)
        ]

    return rewrite_loops(roots, unroll)
