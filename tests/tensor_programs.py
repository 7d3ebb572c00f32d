"""Seeded random Tensor programs, as lines of Python that can be pasted into a test.

Small programs mix every kind of op and dtype at awkward sizes. Mid-sized ones are pieces of models,
large enough for tiles, threads, masks and long reductions. Either kind may end in gradients.
"""

import contextlib
import math

from tensor_program_parts import (
    DTYPES,
    GRID,
    LENGTHS,
    MOST_PRODUCTS,
    ROUNDED,
    SIZES,
    Builder,
    UnsuitedError,
)

import uop_ir

# Each of these is well conditioned for any finite operand.
SMOOTH = """{}.tanh() {}.sigmoid() {}.gelu() {}.silu() {}.erf() (-{}.square()).exp() {}.tanh().sin()
    ({}.square()+1).log() ({}.square()+1).rsqrt() ({}.square()+0.5).sqrt() {}.sigmoid().log1p()
    {}.tanh().cos() {}.tanh().expm1() ({}.square()+1).reciprocal() {}.softplus() {}*0.3 {}/3
    {}*0.3 1-{} {}.square()""".split()  # noqa: SIM905
WILD = "exp exp2 log log2 sqrt sin cos reciprocal isnan isinf elu logsigmoid".split()  # noqa: SIM905
KINKED = """{}.relu() {}.relu() {}.abs() -{} {}.sign() {}.floor() {}.ceil() {}.round() {}.trunc()
    {}.clip(-1,1) {}.leaky_relu(0.25) {}>0 {}.maximum(1) {}.logical_not()""".split()  # noqa: SIM905


def generate(seed, numerics):
    """The program for this seed. One in five is mid-sized."""
    return Writer(seed, numerics == "exact").write(mid_sized=seed % 5 == 0)


class Writer(Builder):
    longest_loop = 17

    def first(self, mid_sized):
        if not mid_sized:
            return self.operand(self.shape(), self.dtype())
        starts = [self.rows, self.attention, self.images, self.product] * 2 + [self.long]
        return self.pick(starts + [self.attention] * (not self.exact))()

    def steps(self, mid_sized):
        if mid_sized:
            steps = [self.normalize] * 3 + [self.matmul, self.binary, self.unary] * 2
            return [*steps, self.move, self.reduce, self.mask, self.join]
        steps = [self.move, self.unary, self.binary, self.reduce] * 3 + [self.cast] * 2
        steps += [self.matmul, self.normalize, self.mask, self.join, self.lookup, self.order]
        return [*steps, self.window, self.recur]

    def write(self, mid_sized):
        try:
            x, count = self.first(mid_sized), self.random.randint(1, 5 - mid_sized)
        except UnsuitedError:
            return self.write(mid_sized)
        steps = self.steps(mid_sized)
        chain = [x]
        for _ in range(4 * count):
            try:
                x = chain[-1] if self.chance(0.85) else self.pick(chain)
                chain.append(self.pick(steps)(x))
            except UnsuitedError:
                continue
            if len(chain) > count:
                break
        program = self.program
        shown = [x for x in chain[1:] if self.chance(0.2)]
        program.outputs = list(dict.fromkeys([chain[-1], *shown]))
        learners = [x for x in chain if self.names[x].requires_grad]
        if learners and self.chance(0.6):
            y = learners[-1]
            weights = self.input(self.names[y].shape, "f32", learns=False)
            with contextlib.suppress(UnsuitedError):
                program.loss = self.let(f"({y} * {weights}).sum()", ROUNDED)
        return program

    # ---- Steps

    def move(self, x):
        shape, (k, n), pick = self.names[x].shape, self.axis(x), self.pick
        start, size = self.random.randint(0, n // 2), math.prod(shape)
        pads = [(pick([0, 0, 1, 2, 9]), pick([0, 0, 1, 5, -1])) for _ in shape]
        stop = pick(["", "", -1, start + 9])
        views = [
            f".permute({self.random.sample(range(len(shape)), len(shape))})",
            f".transpose({k}, -1)",
            f".reshape({pick([d for d in range(1, 66) if size % d == 0])}, -1)",
            f".reshape({shape[::-1]})",
            f".flatten({k})",
            f".flip({k})",
            f".roll({pick([1, -3, 8])}, {k})",
            f".pad({pads}, {pick([0, 0, 1])})",
            f"[{':, ' * k}{start}:{stop}:{pick([1, 1, 2, 3])}]",
            f"[{':, ' * k}::{pick([-1, -2, 2])}]",
            f"[{':, ' * k}{start}]" if n else ".clone()",
            f".unsqueeze({k}).expand({(*shape[:k], pick([2, 3, 9]), *shape[k:])})",
            f".repeat_interleave({pick([2, 3])}, {k})",
            f".repeat({[1 + (j == k) for j in range(len(shape))]})",
            ".contiguous()",
        ]
        return self.let(x + pick(views), self.rough[x])

    def unary(self, x):
        if self.chance(0.45):
            return self.let(self.pick(KINKED).format(x), self.sharp(x))
        if self.exact and self.chance(0.2):
            return self.let(f"{x}.{self.pick(WILD)}()", ROUNDED)
        return self.let(self.pick(SMOOTH).format(self.real(x)), ROUNDED)

    def binary(self, x):
        y, pick = self.partner(x), self.pick
        x, y = self.random.sample([x, y], 2)
        whole = not (self.names[x].dtype.is_float or self.names[y].dtype.is_float)
        if whole and self.chance(0.4):
            forms = ["{} & {}", "{} | {}", "{} ^ ~{}", "{} // ({} | 1)", "{} % ({} | 1)"]
            forms += ["{} // 7 + {} % 3", "{} >> ({} & 3)"] + ["{} << ({} & 7)"] * self.exact
            return self.let(pick(forms).format(x, y), GRID)
        if self.chance(0.3):
            forms = ["{}.maximum({})", "{}.minimum({})", "{} < {}", "{} == {}", "{} >= {}"]
            return self.let(
                pick([*forms, "({0} > 0).where({0}, {1})"]).format(x, y), self.sharp(x, y)
            )
        if self.chance(0.25):
            forms = ["{} / ({}.square() + 0.5)", "({}.square() + 1) ** {}.tanh()"]
            forms += ["{} / {}", "{} % {}"] * self.exact
            return self.let(pick(forms).format(self.real(x), self.real(y)), ROUNDED)
        return self.let(f"{x} {pick('+-*')} {y}", self.summed(x, y))

    def cast(self, x):
        dtype = self.pick(DTYPES)
        if dtype in ("f16", "bf16") and not self.exact:
            return self.let(f"{x}.detach().cast({dtype}).cast(f32)", self.sharp(x))
        return self.let(f"{x}.cast({dtype})", self.rough[x] if dtype[0] == "f" else self.sharp(x))

    def reduce(self, x):
        k, _ = self.axis(x)
        axes = self.pick([k, k, k, None, tuple({k, self.axis(x)[0]})])
        op = self.pick(["sum"] * 4 + ["max", "max", "min", "mean", "var", "any", "all", "prod"])
        rough = self.sharp(x) if op in ("max", "min", "any", "all") else ROUNDED
        if op in ("mean", "var"):
            x = self.real(x)
        elif op == "prod" and not self.exact:
            x = self.let(f"{self.real(x)}.tanh()", ROUNDED)
        rough = self.summed(x) if op == "sum" else rough
        if self.chance(0.35):
            return self.let(f"{x} {self.pick('-*')} {x}.{op}({axes}, True)", ROUNDED)
        return self.let(f"{x}.{op}({axes}, {self.chance(0.3)})", rough)

    def normalize(self, x):
        x, (k, n) = self.real(x), self.axis(x, least=1)
        op = self.pick(
            ["softmax"] * 3 + ["log_softmax", "logsumexp", "layer", "rms", "batch", "loss"]
        )
        shape = self.names[x].shape
        if op == "layer":
            text = f"{x}.layer_norm({self.input(shape[-1:])}, {self.input(shape[-1:])}, 0.01)"
        elif op == "rms":
            text = f"{x}.rms_norm({self.input(shape[-1:])}, 0.01)"
        elif op == "batch":
            rest = tuple(j for j in range(len(shape)) if j != k) or k
            text = f"({x} - {x}.mean({rest}, True)) * ({x}.var({rest}, True) + 0.01).rsqrt()"
        elif op == "loss":
            labels = self.input(shape[:k] + shape[k + 1 :], "i32", below=n)
            text = f"{x}.movedim({k}, -1).cross_entropy({labels}, reduction='none')"
        else:
            text = f"{x}.{op}({self.pick([k, -1])})"
        return self.let(text, ROUNDED)

    def matmul(self, x):
        shape, n = self.names[x].shape, self.pick(SIZES + LENGTHS[:7])
        if not shape or math.prod(shape) * n > MOST_PRODUCTS:
            raise UnsuitedError
        if len(shape) > 1 and math.prod(shape) * max(shape) <= MOST_PRODUCTS and self.chance(0.2):
            y = self.pick([y for y in self.values if self.names[y].shape == shape])
            return self.let(self.pick([f"{x} @ {y}.T", f"{x}.T @ {y}"]), self.summed(x, y))
        batch = shape[:-2] if self.chance(0.4) else ()
        if len(shape) > 1 and self.chance(0.3):
            y = self.operand((*batch, n, shape[-2]), self.dtype_of(x))
            return self.let(f"{y} @ {x}", self.summed(x, y))
        y = self.operand(
            (*batch, shape[-1], n) if self.chance(0.9) else shape[-1:], self.dtype_of(x)
        )
        return self.let(f"{x} @ {y}", self.summed(x, y))

    def triangle(self, rows, columns):
        """A causal, banded, shifted or skewed mask."""
        i, j = f"Tensor.arange({rows})[:, None]", f"Tensor.arange({columns})"
        d = self.pick([0, 0, 0, 1, -1, 5, -17, 40, columns - rows])
        forms = [f"{j} <= {i} + {d}"] * 3 + [f"{j} > {i} + {d}", f"{j} + {i} < {rows + d}"]
        forms += [f"({j} <= {i} + {d}) & ({i} - {j} < {self.pick([1, 16, 33])})"]
        forms += [
            f"({j} <= {i}) | ({j} < {abs(d)})",
            f"{j} < {i} * 2 + {d}",
            f"{j} < {columns + d}",
        ]
        forms += [f"Tensor.ones({rows}, {columns}).tril({d}) > 0", f"{j} // 16 <= {i} // 16"]
        return self.let(self.pick(forms), GRID)

    def mask(self, x):
        shape = self.names[x].shape
        if len(shape) < 2 or self.chance(0.3):
            return self.let(
                f"{x}.{self.pick(['tril', 'triu'])}({self.pick([0, 1, -2])})", self.rough[x]
            )
        mask = self.triangle(*shape[-2:])
        forms = ["{0}.where({1}, 0)", "{0}.where({1}, -2)", "{0}.where(1, {1})", "{1} * {0}"]
        return self.let(self.pick(forms).format(mask, x), self.rough[x])

    def join(self, x):
        shape, (k, _) = self.names[x].shape, self.axis(x)
        other = self.operand((*shape[:k], self.pick(SIZES), *shape[k + 1 :]), self.dtype_of(x))
        twin = self.pick([y for y in self.values if self.names[y].shape == shape])
        parts = self.random.sample([x, self.pick([other, twin]), other][: self.pick([2, 2, 3])], 2)
        parts += [twin] * self.chance(0.3)
        return self.let(f"Tensor.cat([{', '.join(parts)}], {k})", max(map(self.rough.get, parts)))

    def lookup(self, x):
        shape, (k, n) = self.names[x].shape, self.axis(x, least=1)
        m, dtype = self.pick(SIZES), self.pick(["i32", "i64"])
        like, length = (
            (*shape[:k], m, *shape[k + 1 :]),
            self.pick([1, 1 + n // 16, self.random.randint(1, n)]),
        )
        how = self.pick(["gather", "index_select", "scatter_add", "narrow", "update_slice"])
        if how in ("gather", "index_select"):
            index = self.input(like if how == "gather" else (m,), dtype, below=n)
            return self.let(f"{x}.{how}({k}, {index})", self.rough[x])
        if how == "scatter_add":
            index, y = self.input(like, dtype, below=n), self.operand(like, self.dtype_of(x))
            return self.let(f"{x}.scatter_add({k}, {index}, {y})", self.summed(x, y))
        start = self.input((), dtype, below=n, less=length - 1)
        if how == "narrow":
            return self.let(f"{x}.narrow({k}, {start}, {length})", self.rough[x])
        y = self.operand((*shape[:k], length, *shape[k + 1 :]), self.dtype_of(x))
        return self.let(f"{x}.update_slice({y}, {start}, {k})", max(self.rough[x], self.rough[y]))

    def order(self, x):
        k, n = self.axis(x)
        if self.chance(0.4):
            return self.let(
                f"{x}.{self.pick(['cumsum'] + ['cumprod'] * self.exact)}({k})", self.summed(x)
            )
        forms = [f"argmax({k})", f"argmin({k})", f"sort({k})[0]", f"argsort({k}, True)"]
        forms += [f"topk({min(n, self.pick([2, 5]))}, {k}, {self.chance(0.5)})[1]"]
        return self.let(f"{x}.{self.pick(forms)}", self.sharp(x))

    def recur(self, x):
        """A loop over the rows of an axis, by `scan` or written out."""
        x, (k, n) = self.let(f"{self.real(x)}.cast(f32)", self.rough[x]), self.axis(x)
        shape, pick = self.names[x].shape, self.pick
        row = shape[:k] + shape[k + 1 :]
        mixes = ["c * 0.5", f"c * {self.real(self.partner(x, row))}.cast(f32).tanh() * 0.5"]
        if row and row[-1]:
            weights = self.operand((row[-1], row[-1]))
            mixes += [f"c @ {weights} / {row[-1]}"] * 2 + ["c.softmax()", "c.flip(-1) * 0.5"]
            mixes += ["scan(lambda a, b: (a * 0.5 + b, a), c[..., 0], c.movedim(-1, 0))[0].mean()"]
        y = pick(["c", "x * c", "c.sum()", "(c - x).sigmoid()"])
        body = f"lambda c, x: (({pick(mixes)} + x).tanh(), {y})"
        if row and row[0] and self.chance(0.3):  # a carry that is patched, as a cache is
            place = self.input((), "i32", below=row[0])
            patch = pick(["x[:1]", "(x[:1] + c[-1:]).tanh()", "(x + c).mean(0, True).tanh()"])
            body = f"lambda c, x: (c.update_slice({patch}, {place}, 0), {y})"
        how = "loop" if 0 < n <= self.longest_loop and self.chance(0.4) else "scan"
        start = self.operand(row) if self.chance(0.7) else f"{x}.mean({k}).nan_to_num()"
        text = f"{how}({body}, {start}, {x}.movedim({k}, 0), reverse={self.chance(0.3)})"
        return self.let(f"{text}[{pick([0, 1, 1])}]", ROUNDED)

    def window(self, x, channels=(1, 2, 3, 8)):
        shape, pick, x = self.names[x].shape, self.pick, self.real(x)
        if len(shape) not in (3, 4):
            raise UnsuitedError
        axes, stride, pad = len(shape) - 2, pick([1, 1, 2, 3]), pick([0, 1, 1, 2])
        if self.chance(0.35):
            kind, k = pick(["max", "avg"]), pick([2, 2, 3])
            args = f"{k}, {pick([None, stride])}, {min(pad, 1)}, ceil_mode={self.chance(0.2)}"
            rough = self.sharp(x) if kind == "max" else ROUNDED
            return self.let(f"{x}.{kind}_pool{axes}d({args})", rough)
        taps, out = [pick([1, 2, 3, 3, 5])] * axes, pick(channels)
        taps[0] = pick([taps[0], taps[0], 1, 3])
        if math.prod(shape) * math.prod(taps) * out > MOST_PRODUCTS:
            raise UnsuitedError
        if axes == 2 and self.chance(0.15):
            w = self.operand((shape[1], out, *taps))
            text = f"{x}.conv_transpose2d({w}, padding={min(pad, 1)}, stride={min(stride, 2)})"
            return self.let(text, self.summed(x, w))
        groups = pick([1, 1, 1, *(g for g in (2, shape[1]) if g and shape[1] % g == 0)])
        out = max(out // groups, 1) * groups
        w = self.operand((out, shape[1] // groups, *taps))
        b = self.input((out,)) if self.chance(0.4) else w
        args = f"padding={pad}, stride={stride}, dilation={pick([1, 1, 1, 2])}, groups={groups}"
        text = f"{x}.conv{axes}d({w}, {None if b == w else b}, {args})"
        return self.let(text, self.summed(x, w, b))

    # ---- How mid-sized programs start

    def rows(self):
        shape = [self.pick([1, 2, 3, 5])] * self.chance(0.4) + [self.pick([*LENGTHS, 7, 20, 300])]
        width = self.pick([*LENGTHS, 3, 10, 17, 33, 257, 530, 1031])
        return self.operand([*shape, min(width, 60_000 // math.prod(shape))])

    def long(self):
        n = self.pick([2047, 2049, 3000, 4099, 10_007, 32_771, 40_000])
        shape = [
            n,
            *[self.pick([m for m in (1, 2, 3, 9, 17) if m * n < 90_000])] * self.chance(0.7),
        ]
        x = self.operand(shape[:: self.pick([1, -1])], self.dtype())
        return self.attempt(self.pick([self.reduce, self.matmul, self.normalize]), x)

    def product(self):
        """A matrix product that is too deep, or has too many outputs, for one block."""
        m, n = self.pick(SIZES[8:] + LENGTHS[:4]), self.pick(SIZES[8:])
        k = min(self.pick([300, 513, 777, 1100, 2500]), MOST_PRODUCTS // (m * n))
        if self.chance(0.2):
            m, k, n = self.pick([401, 512]), self.pick([1, 3, 8]), self.pick([496, 503])
        x, y = self.operand((m, k)), self.operand((k, n))
        x = self.attempt(self.unary, x) if self.chance(0.3) else x
        return self.let(f"{x} @ {y}", self.summed(x, y))

    def attention(self, batch=None, m=None, n=None):
        width = self.pick([4, 7, 8, 16, 17])
        if batch is None:
            batch, m = self.pick([(), (1,), (2,), (3,), (2, 2)]), self.pick(LENGTHS[3:])
            n = self.pick([m, m, self.pick(LENGTHS)])
        q, k, v = (self.operand((*batch, size, width)) for size in (m, n, n))
        if self.chance(0.4):
            how = "is_causal=True" if self.chance(0.6) else f"mask={self.triangle(m, n)}"
            return self.let(f"{q}.scaled_dot_product_attention({k}, {v}, {how})", ROUNDED)
        scores, mask = self.let(f"{q} @ {k}.T * 0.25", self.summed(q, k)), self.triangle(m, n)
        scores = self.operand((*batch, m, n)) if self.chance(0.2) else scores
        forms = ["{0}.where({1}, -30).softmax()", "({1} + {0}.where(0.0, -1e9 * {2})).softmax()"]
        forms += ["({0} | {3}).where({1}, -inf).softmax()", "{0}.where({1}.sigmoid(), 0)"]
        forms += ["{0}.where({1}, 0)", "{0}.where({1}, -9).log_softmax()"]
        if self.exact or self.is_never_empty(mask):
            forms += ["{0}.where({1}, -inf).softmax()", "{1}.masked_fill(~{0}, -inf).softmax()"] * 2
        first = f"(Tensor.arange({n}) == 0)"  # so that no row is wholly masked
        text = self.pick(forms).format(mask, scores, f"~{first}", first)
        weights = self.let(text, ROUNDED)
        return self.let(f"{weights} @ {v}", ROUNDED) if self.chance(0.8) else weights

    def is_never_empty(self, mask):
        return uop_ir.evaluate([self.names[mask].uop])[0].any(-1).all()

    def images(self):
        sides = [self.pick([5, 7, 8, 9, 12, 14, 17]) for _ in range(2)]
        x = self.operand([self.pick([1, 2, 3, 5]), self.pick([1, 3, 4, 8, 9, 16, 17]), *sides])
        for _ in range(self.random.randint(1, 3)):
            x = self.attempt(lambda x: self.window(x, (3, 7, 8, 9, 16, 17, 32)), x)
            x = self.attempt(self.unary, x) if self.chance(0.5) else x
        return x

    def attempt(self, step, x):
        try:
            return step(x)
        except UnsuitedError:
            return x
