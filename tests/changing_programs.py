"""Random Tensor programs that are called many times: at other sizes, or on state that they assign.

A program with sizes is written at n = 37 and m = 43, by the steps of `tensor_programs`. A twin is
evaluated beside it at other sizes, which shows the axes that change. Each number that equals the
size of such an axis is then written as that axis: `x.expand(37, 3)` as `x.expand(x0.shape[1], 3)`.
"""

import random
import re
from dataclasses import dataclass, field, replace

import numpy as np
from tensor_program_parts import (
    EXACT,
    GRID,
    MOST_ELEMENTS,
    Program,
    UnsuitedError,
    namespace,
    tensor,
)
from tensor_programs import Writer

from uop_tensor.engine.sizes.form import split_record
from uop_tensor.engine.value import Walk

WRITTEN_AT, TWIN_AT = {"n": 37, "m": 43}, {"n": 53, "m": 47}
CAPACITIES = [8, 16, 16, 32, 32, 64, 128, 256]
REFUSALS = (ValueError, TypeError, IndexError, ZeroDivisionError)
_NUMBER = re.compile(r"(?<![\w.])\d\d+(?![\w.])")


@dataclass
class Sized:
    """A program for any `n` and `m`. `shapes` has each input's line, shape and bound, as text."""

    written: Program
    shapes: dict = field(default_factory=dict)

    def input_at(self, name, names):
        (x, dtype, learns), (_, shape, below) = self.written.inputs[name], self.shapes[name]
        x = np.resize(x, eval(shape, names))
        return (x if below is None else x % max(eval(below, names), 1), dtype, learns)

    def at(self, **sizes):
        """The program at these sizes, and its form; or None if they do not suit it."""
        names, inputs, lines = namespace() | sizes, {}, self.written.lines
        try:
            for k in range(len(lines) + 1):
                for name in (name for name, found in self.shapes.items() if found[0] == k):
                    inputs[name] = self.input_at(name, names)
                    names[name] = tensor(*inputs[name])
                    if (below := self.shapes[name][2]) and eval(below, names) < 1:
                        return None  # no index would be in range
                for name, text in lines[k : k + 1]:
                    names[name] = eval(text, names)
                    if names[name].numel() > MOST_ELEMENTS:
                        return None
        except REFUSALS:
            return None
        shown = [*self.written.outputs, *filter(None, [self.written.loss])]
        walk = Walk([names[name]._value for name in shown])
        program = replace(self.written, inputs=inputs, sizes=sizes)
        return program, split_record(walk, walk.inputs)[0]

    def calls(self, ending):
        """The program at four pairs of sizes.

        The first three have one form and lie within one capacity, edges included. A batch of such
        programs is one form too, so it gets a padded plan. The last pair has the given `ending`.
        """
        rng = random.Random(self.written.seed)
        most = {name: rng.choice(CAPACITIES) for name in WRITTEN_AT}
        if rng.random() < 0.1:
            most = {"n": rng.choice([1024, 2048, 4096]), "m": 8}

        def draw(choices):
            return self.at(**{name: rng.choice(choices(c)) for name, c in most.items()})

        for _ in range(3):
            if middle := draw(lambda c: range(c // 2 + 1, c * 4 // 5 + 1)):
                break
        else:
            most, middle = dict.fromkeys(most, 64), self.at(**WRITTEN_AT)

        def alike(choices):
            found = (draw(choices) for _ in range(3))
            return next((x for x in found if x and x[1] == middle[1]), middle)

        full = alike(lambda c: [c])
        other = alike(lambda c: [2, 3, c // 8 + 1, c // 2, c // 2 + 1, c - 1, c - 1])
        last = middle
        if ending != "again":
            last = draw({"over": lambda c: [c + 1], "tiny": lambda c: [0, 1, 1, c]}[ending]) or last
        return [program for program, _ in (middle, full, other, last)]


def generate_sized(seed, numerics):
    writer = SizedWriter(seed, numerics == "exact")
    writer.write(mid_sized=seed % 4 == 0)
    return writer.sized


class SizedWriter(Writer):
    longest_loop = 0  # a loop that is written out has another form at each size

    def __init__(self, seed, exact):
        super().__init__(seed, exact)
        self.sized, self.twins = Sized(self.program), namespace() | TWIN_AT
        self.names |= WRITTEN_AT
        self.changing = {size: name for name, size in WRITTEN_AT.items()}

    def in_sizes(self, text):
        return _NUMBER.sub(lambda found: self.changing.get(int(found[0]), found[0]), text)

    def let(self, text, rough):
        text = self.in_sizes(text)
        try:
            twin = eval(text, self.twins)
        except REFUSALS as refusal:
            raise UnsuitedError from refusal
        self.twins[name := super().let(text, rough)] = twin
        for k, (size, other) in enumerate(zip(self.names[name].shape, twin.shape, strict=True)):
            if size != other:
                self.changing.setdefault(size, f"{name}.shape[{k}]")
        return name

    def add_input(self, array, dtype, learns, rough, below, less):
        name = super().add_input(array, dtype, learns, rough, below, less)
        bound = below and f"{self.in_sizes(str(below))} - {less}"
        self.sized.shapes[name] = len(self.program.lines), self.in_sizes(str(array.shape)), bound
        self.twins[name] = tensor(*self.sized.input_at(name, self.twins))
        return name

    def operand(self, shape, dtype="f32"):
        return super().operand(shape, dtype, ["plain"] * 4 + ["permuted"] * 2 + ["broadcast"])

    def shape(self):
        shape = [self.pick([1, 2, 3, 5, 8, 9, 17]) for _ in range(self.pick([0, 1, 1, 2]))]
        shape += self.pick([[37], [37], [37], [37, 43], [37, 37]])
        return self.random.sample(shape, len(shape))

    def first(self, mid_sized):
        if not mid_sized:
            return self.operand(self.shape(), self.dtype())
        if self.chance(0.5):
            sides = self.pick([(2, 37, 43), (37, 5, 6), (1, 37, 37), (43, 4, 37)])
            x = self.operand((sides[0], self.pick([1, 3, 8]), *sides[1:]))
            return self.window(x, (3, 8))
        return self.attention(self.pick([(), (2,), (43,)]), 37, self.pick([37, 43]))

    def steps(self, mid_sized):
        return [*super().steps(mid_sized), self.select, self.resize, self.resize, self.join]

    def select(self, x):
        """The data decides a size."""
        shape, (k, n) = self.names[x].shape, self.axis(x)
        if self.chance(0.1):
            return self.let(f"{x}[{x} > 0]", self.sharp(x))
        if self.chance(0.3):
            return self.let(f"{x}[{self.input(shape[: k + 1], 'bool')}]", self.rough[x])
        chosen = self.input((n,), "bool")
        forms = [f"{x}[{':, ' * k}{chosen}]", f"{x}.index_select({k}, {chosen}.nonzero()[:, 0])"]
        return self.let(self.pick(forms), self.rough[x])

    def resize(self, x):
        """Python works out one size from another."""
        k, _ = self.axis(x)
        n, before = f"{x}.shape[{k}]", f"{x}[{':, ' * k}"
        forms = [f"{before}{n} // 2 :]", f"{before}: ({n} + 1) // 2]", f"{before}-1]"]
        forms += [f"{before}1:]", f"{before}-2:]", f"{x}.flatten()", f"{x}.roll({n} // 3, {k})"]
        forms += [f"{x}.pad([(0, -{n} % 4 * (j == {k})) for j in range({x}.ndim)])"]
        forms += [f"{x}.pad([({n} * (j == {k}), 0) for j in range({x}.ndim)])"]
        forms += [f"Tensor.stack([{x}, {x}], {k}).flatten({k}, {k + 1})"]
        if self.chance(0.2):
            return self.let(f"{x}.movedim({k}, -1) * (Tensor.arange({n}) % 3)", self.summed(x))
        return self.let(self.pick(forms), self.rough[x])


def generate_stateful(seed, numerics):
    """A program that also gives the next value of some of its inputs."""
    writer = StatefulWriter(seed, numerics == "exact")
    program = writer.write(mid_sized=seed % 4 == 0)
    for name in list(program.inputs):
        if name not in writer.indices and writer.chance(0.7):
            writer.attempt(writer.update, name)
    return program


class StatefulWriter(Writer):
    def update(self, x):
        t, (k, n), pick = self.names[x], self.axis(x, least=1), self.pick
        alike = [y for y in self.values if self.names[y].shape == t.shape]
        alike = [y for y in alike if self.names[y].dtype is t.dtype]
        length, y = pick([1, 1, (n + 1) // 2, n]), pick(alike)
        here, there = (self.input((), "i32", below=n, less=length - 1) for _ in range(2))
        patch = f"{y}.narrow({k}, {there}, {length})"
        moves = [f"{x}.update_slice({patch}, {here}, {k})"] * 4
        moves += [f"{x}.update_slice({patch}, {here}, {k}).update_slice({patch}, 0, {k})"]
        moves += [f"{y}.flip({k})", f"{x}.roll(1, {k})", f"{y}.clone()"]
        moves += [f"{x}.transpose({k}, -1).reshape({t.shape})"]
        places = self.input(pick([(), (1,), (3,)]), "i64", below=n)
        moves += [f"put({x}, ({'slice(None), ' * k}{places},), {y}[{':, ' * k}{places} // 2])"] * 2
        # State must stay as exact as it began, or a kink might meet a rounding error.
        is_free = self.exact or self.rough[x] == EXACT
        if is_free and t.dtype.is_float and self.chance(0.6):
            terms = [y, f"{x}.sum({k}, True)", f"{self.program.outputs[0]}.float().sum()"]
            terms += [f"{x}.grad"] * 3 * bool(self.program.loss and t.requires_grad)
            term = f"{pick(terms)}.tanh()"
            if t.ndim == 2 and self.chance(0.4):
                depth = pick([3, 17, 40])
                a, b = (self.input((depth, size), learns=False) for size in t.shape)
                term = f"{a}.T @ {b}"
            self.program.updates[x] = f"({x} * 0.5 - {term}).cast({t.dtype})"
        elif is_free or self.rough[y] == GRID:
            self.program.updates[x] = pick(moves)
