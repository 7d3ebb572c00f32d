"""Index arithmetic as linear forms: a constant plus multiples of terms.

    (i * 12 + j * 4 + k) // 4   is   i * 3 + j        when k is in [0, 3]
    (i * 12 + j * 4 + k) % 4    is   k
    x // 4 * 4 + x % 4          is   x

Reshapes fill indices with divisions and remainders, and nearly all of them cancel. Sums and
products are the same whether or not they wrap; a division is only touched when intervals show that
its dividend is neither negative nor wrapped.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

from uop_ir.dtype import DType, dtypes
from uop_ir.node import UOp
from uop_ir.ops import Op
from uop_ir.walk import toposort


@dataclass(slots=True)
class Linear:
    """`const + sum(term * coefficient)`, over scalar nodes of one integer dtype.

    Forms are shared, so none is ever changed in place.
    """

    terms: dict[UOp, int]
    const: int = 0
    dtype: DType = dtypes.i64

    @staticmethod
    @lru_cache(maxsize=8192)
    def of(node: UOp) -> Linear:
        """The form of a scalar integer node. What is not a sum or a multiple becomes a term."""
        if not _parts(node):
            constant = node.op is Op.CONST
            return Linear({} if constant else {node: 1}, node.arg if constant else 0, node.dtype)
        order = toposort([node], _parts)
        weight = dict.fromkeys(order, 0) | {node: 1}
        for u in reversed(order):
            for part in _parts(u):
                weight[part] += weight[u] * (u.src[1].arg if u.op is Op.MUL else 1)
        leaves = [u for u in order if weight[u] and not _parts(u)]
        const = sum(u.arg * weight[u] for u in leaves if u.op is Op.CONST)
        return Linear({u: weight[u] for u in leaves if u.op is not Op.CONST}, const, node.dtype)

    @staticmethod
    def sum(forms: Iterable[Linear]) -> Linear:
        return sum(forms, Linear({}))

    def node(self) -> UOp:
        """The form as a graph, with the largest coefficients first."""
        form = self._recombined()
        total: UOp | None = None
        for term, c in sorted(form.terms.items(), key=lambda item: -abs(item[1])):
            scaled = term if c == 1 else term * c
            total = scaled if total is None else total + scaled
        if total is None:
            return UOp.const(form.const, self.dtype)
        return total + form.const if form.const else total

    @property
    def bounds(self) -> tuple[int, int]:
        low = high = self.const
        for term, c in self.terms.items():
            low, high = low + c * term.bounds[c < 0], high + c * term.bounds[c > 0]
        return low, high

    def __add__(self, other: Linear | int) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.const + other, self.dtype)
        terms = dict(self.terms)
        for term, c in other.terms.items():
            terms[term] = terms.get(term, 0) + c
            if not terms[term]:
                del terms[term]
        return Linear(terms, self.const + other.const, other.dtype)

    def __mul__(self, factor: int) -> Linear:
        terms = {term: c * factor for term, c in self.terms.items()} if factor else {}
        return Linear(terms, self.const * factor, self.dtype)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Linear:
        """The quotient by a positive constant, toward zero."""
        return self._divide(divisor)[0]

    def __mod__(self, divisor: int) -> Linear:
        """The remainder by a positive constant, with this form's sign."""
        return self._divide(divisor)[1]

    def _is_natural(self) -> bool:
        low, high = self.bounds
        return low >= 0 and high <= self.dtype.limits[1]

    def _split(self, divisor: int) -> tuple[Linear, Linear]:
        """(whole, rest) such that this is whole * divisor + rest, and rest is not negative."""
        whole = {term: c // divisor for term, c in self.terms.items() if c % divisor == 0}
        rest = Linear(
            {t: c for t, c in self.terms.items() if t not in whole}, self.const, self.dtype
        )
        carry = rest.bounds[0] // divisor
        return Linear(whole, carry, self.dtype), rest - carry * divisor

    def _divide(self, divisor: int) -> tuple[Linear, Linear]:
        if divisor == 1:
            return self, self * 0
        whole, rest = self._split(divisor)
        if not (self._is_natural() and rest._is_natural()):
            return self._opaque(divisor)
        if rest.bounds[1] < divisor:
            return whole, rest
        # (a * 4 + b) // 12 is a // 3, and the remainder a % 3 * 4 + b, when b is in [0, 3].
        factors = {math.gcd(c, divisor) for c in rest.terms.values()} - {1}
        for factor in sorted(factors, reverse=True):
            high, low = rest._split(factor)
            if low.bounds[1] < factor:
                quotient, remainder = high._divide(divisor // factor)
                return whole + quotient, remainder * factor + low
        quotient, remainder = rest._opaque(divisor)
        return whole + quotient, remainder

    def _opaque(self, divisor: int) -> tuple[Linear, Linear]:
        """A real division. One that divides another's result is merged with it."""
        x = self.node()
        if -divisor < x.bounds[0] and x.bounds[1] < divisor:
            return self * 0, Linear.of(x)
        quotient, remainder = x // divisor, x % divisor
        if (inner := _divisor(x)) and inner * divisor <= self.dtype.limits[1]:
            if x.op is Op.DIV:
                quotient = x.src[0] // (inner * divisor)
            elif inner % divisor == 0:
                quotient, remainder = x.src[0] // divisor % (inner // divisor), x.src[0] % divisor
        return Linear({quotient: 1}, 0, self.dtype), Linear({remainder: 1}, 0, self.dtype)

    def _recombined(self) -> Linear:
        """This form with each `x // n * n + x % n` put back together."""
        form = self
        while pair := next(filter(None, map(form._rejoin, form.terms)), None):
            form = pair
        return form

    def _rejoin(self, low: UOp) -> Linear | None:
        if low.op is not Op.MOD or (n := _divisor(low)) < 2:
            return None
        x, c = low.src[0], self.terms[low]
        inner = _divisor(x) if x.op is Op.DIV else 0
        for high, weight in self.terms.items():
            if weight != c * n:
                continue
            modulus = _divisor(high) if high.op is Op.MOD else 0
            above = high.src[0] if modulus else high
            if above.op is not Op.DIV or modulus * n > self.dtype.limits[1]:
                continue
            found = (above.src[0], _divisor(above))
            if found == (x, n) or (inner and found == (x.src[0], inner * n)):
                joined = Linear.of(x % (modulus * n) if modulus else x)
                return self - Linear({low: c, high: weight}, 0, self.dtype) + joined * c
        return None


def _parts(node: UOp) -> tuple[UOp, ...]:
    if node.op is Op.ADD:
        return node.src
    return node.src[:1] if node.op is Op.MUL and node.src[1].op is Op.CONST else ()


def _divisor(node: UOp) -> int:
    """n, if this is x // n or x % n for a positive constant n; otherwise 0."""
    if node.op in (Op.DIV, Op.MOD) and node.src[1].op is Op.CONST:
        return max(int(node.src[1].arg), 0)
    return 0
