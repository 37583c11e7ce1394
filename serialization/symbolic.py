"""Integer expressions for bounded sizes and for tensor indices.

An expression is a polynomial over atoms, and a constant is always a plain `int`. `x % d` is written
`x - d * (x // d)`, so splitting an index and joining it again cancels by ordinary algebra. Simplification
only buys speed: an expression that resists it is still correct.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from typing import TypeAlias

from vkdelegate.serialization.errors import UnsupportedError

INT32_MAX = (1 << 31) - 1


class Atom:
    """A factor that algebra cannot look into. Atoms with the same `key` are the same."""

    key: str
    low: int
    high: int
    operands: tuple[Dim, ...] = ()
    is_size = False  # the same for every element of a run

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return self.key

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})

    def rebuild(self, *operands: Dim) -> Dim:
        return self.expr

    def ceiling(self) -> Dim:
        """An upper bound in terms of sizes."""
        return self.expr if self.is_size else self.high


class Symbol(Atom):
    """A size that is chosen at each run, between inclusive bounds."""

    is_size = True

    def __init__(self, name: str, low: int, high: int) -> None:
        self.name, self.low, self.high = name, low, high
        self.key = f"{name}[{low}..{high}]"

    def __repr__(self) -> str:
        return self.name


class Binary(Atom):
    spelling: str

    def __init__(self, left: Dim, right: Dim) -> None:
        self.left, self.right = self.operands = left, right
        self.key = self.spelling.format(_key(left), _key(right))
        self.is_size = is_size(left) and is_size(right)
        self.low, self.high = self._bounds()

    def __repr__(self) -> str:
        return self.spelling.format(self.left, self.right)

    def _bounds(self) -> tuple[int, int]:
        raise NotImplementedError

    def compute(self, left: int, right: int) -> int:
        raise NotImplementedError


class Quotient(Binary):
    """Floor division by a positive divisor."""

    spelling = "(({}) // ({}))"

    def _bounds(self) -> tuple[int, int]:
        corners = [x // max(d, 1) for x in bounds(self.left) for d in bounds(self.right)]
        return min(corners), max(corners)

    def rebuild(self, *operands: Dim) -> Dim:
        return operands[0] // operands[1]

    def compute(self, left: int, right: int) -> int:
        return left // right if right else 0

    def ceiling(self) -> Dim:
        return self.expr if self.is_size or not is_size(self.right) else ceiling(self.left) // self.right


class Remainder(Binary):
    """Made only by `digits`, for analysis."""

    spelling = "(({}) % ({}))"

    def _bounds(self) -> tuple[int, int]:
        return 0, upper(self.right) - 1

    def ceiling(self) -> Dim:
        return self.expr if self.is_size else self.right - 1


class Minimum(Binary):
    spelling = "min({}, {})"

    def _bounds(self) -> tuple[int, int]:
        return min(lower(self.left), lower(self.right)), min(upper(self.left), upper(self.right))

    def rebuild(self, *operands: Dim) -> Dim:
        return minimum(*operands)

    def compute(self, left: int, right: int) -> int:
        return min(left, right)


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant. `==` compares form, not value."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def ordered_terms(self) -> list[tuple[Monomial, int]]:
        """Highest degree first, in an order that is the same in every process."""
        return sorted(self.terms.items(), key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))

    @cached_property
    def key(self) -> str:
        return "+".join("*".join([str(factor), *(a.key for a in monomial)]) for monomial, factor in self.ordered_terms)

    @cached_property
    def atoms(self) -> frozenset[Atom]:
        """Every atom, at any depth."""
        outer = {atom for monomial in self.terms for atom in monomial}
        return frozenset(outer.union(*(atoms(operand) for atom in outer for operand in atom.operands)))

    @cached_property
    def length(self) -> int:
        """The number of terms when it is written out in full, which is what each further step of algebra costs."""
        operands = (operand for monomial in self.terms for atom in monomial for operand in atom.operands)
        return len(self.terms) + sum(operand.length for operand in operands if isinstance(operand, Expr))

    def spell(self, name: Callable[[Atom], str]) -> str:
        parts = []
        for monomial, factor in self.ordered_terms:
            factors = [name(atom) for atom in monomial]
            if abs(factor) != 1 or not factors:
                factors.append(str(abs(factor)))
            parts.append(("- " if factor < 0 else "+ ") + " * ".join(factors))
        return " ".join(parts).removeprefix("+ ")

    def __repr__(self) -> str:
        return self.spell(repr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _polynomial([*self.terms.items(), *terms(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        return _polynomial(
            (tuple(sorted(mine + theirs, key=_key)) if theirs else mine, my_factor * their_factor)
            for mine, my_factor in self.terms.items()
            for theirs, their_factor in terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]


def _key(value: Dim | Atom) -> str:
    return str(value) if isinstance(value, int) else value.key


def _polynomial(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    summed: dict[Monomial, int] = {}
    for monomial, factor in parts:
        summed[monomial] = summed.get(monomial, 0) + factor
    kept = {monomial: factor for monomial, factor in summed.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def terms(value: Dim) -> Mapping[Monomial, int]:
    return value.terms if isinstance(value, Expr) else {(): value} if value else {}


def atoms(value: Dim) -> frozenset[Atom]:
    return value.atoms if isinstance(value, Expr) else frozenset()


def symbols_in(*values: Dim) -> frozenset[Symbol]:
    return frozenset(atom for value in values for atom in atoms(value) if isinstance(atom, Symbol))


def is_size(value: Dim) -> bool:
    return all(atom.is_size for monomial in terms(value) for atom in monomial)


def product(values: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for value in values:
        result = result * value
    return result


def total(values: Iterable[Dim]) -> Dim:
    return _polynomial(term for value in values for term in terms(value).items())


def ceil_div(value: Dim, divisor: Dim) -> Dim:
    return (value + divisor - 1) // divisor


def minimum(left: Dim, right: Dim) -> Dim:
    if at_least(right, left):
        return left
    return right if at_least(left, right) else Minimum(left, right).expr


def maximum(left: Dim, right: Dim) -> Dim:
    return -minimum(-left, -right)


def static(value: Dim, what: str) -> int:
    if isinstance(value, Expr):
        raise UnsupportedError(f"{what} must be fixed, but is dynamic ({value})")
    return value


def replace(value: Dim, replacement: Callable[[Atom], Dim | None]) -> Dim:
    """Swap atoms at any depth; `replacement` returns None for those it keeps."""
    if isinstance(value, int):
        return value

    def swapped(atom: Atom) -> Dim:
        found = replacement(atom)
        if found is not None:
            return found
        operands = tuple(replace(operand, replacement) for operand in atom.operands)
        return atom.expr if operands == atom.operands else atom.rebuild(*operands)

    return total(product(map(swapped, monomial)) * factor for monomial, factor in value.terms.items())


def evaluate(value: Dim, sizes: Mapping[Atom, int]) -> int:
    """A symbol that `sizes` leaves out is at its upper bound."""

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Binary):
            return atom.compute(evaluate(atom.left, sizes), evaluate(atom.right, sizes))
        return sizes.get(atom, atom.high)

    if isinstance(value, int):
        return value
    return sum(factor * math.prod(map(of_atom, monomial)) for monomial, factor in value.terms.items())


def coefficient(value: Dim, of: Monomial) -> Dim:
    """The size that multiplies the index factors `of` in `value`."""
    return _polynomial(
        (tuple(atom for atom in monomial if atom.is_size), factor)
        for monomial, factor in terms(value).items()
        if tuple(atom for atom in monomial if not atom.is_size) == of
    )


def _interval(value: Dim) -> tuple[int, int]:
    low = high = 0
    for monomial, factor in terms(value).items():
        corners = [factor]
        for atom in monomial:
            corners = [corner * bound for corner in corners for bound in (atom.low, atom.high)]
        low, high = low + min(corners), high + max(corners)
    return low, high


@lru_cache(maxsize=1 << 14)
def bounds(value: Dim) -> tuple[int, int]:
    """Inclusive bounds that hold for all values of the atoms."""
    plain, by_digit = _interval(value), _interval(digits(value))
    return max(plain[0], by_digit[0]), min(plain[1], by_digit[1])


def lower(value: Dim) -> int:
    return value if isinstance(value, int) else bounds(value)[0]


def upper(value: Dim) -> int:
    return value if isinstance(value, int) else bounds(value)[1]


def fits_32_bits(value: Dim) -> bool:
    return lower(value) >= -INT32_MAX and upper(value) <= INT32_MAX


def has_32_bit_terms(value: Dim) -> bool:
    """Whether no step of adding it up can overflow, even where its terms cancel."""
    return max(map(abs, _interval(value))) <= INT32_MAX


def ceiling(value: Dim) -> Dim:
    """An upper bound that keeps sizes symbolic."""

    def bound(monomial: Monomial, factor: int) -> Dim:
        if any(atom.low < 0 for atom in monomial if not atom.is_size or len(monomial) > 1):
            return _interval(Expr({monomial: factor}))[1]
        extremes = (a.ceiling() if factor > 0 or a.is_size else a.low for a in monomial)
        return product(extremes) * factor

    return total(bound(monomial, factor) for monomial, factor in terms(digits(value)).items())


def at_least(left: Dim, right: Dim) -> bool:
    """Whether `left >= right` can be proven."""
    gap = left - right
    return lower(gap) >= 0 or (isinstance(gap, Expr) and upper(ceiling(-gap)) <= 0)


@lru_cache(maxsize=1 << 14)
def digits(value: Dim) -> Dim:
    """The same value, with each divided index split into quotient and remainder, which have tight bounds."""
    quotients = {atom for monomial in terms(value) for atom in monomial if isinstance(atom, Quotient)}
    previous: dict[Dim, Quotient] = {}
    for quotient in sorted(quotients, key=lambda atom: (upper(atom.right), atom.key)):
        base, radix = quotient.left, quotient.right
        if base in previous and (ratio := exact_divide(radix, previous[base].right)) is not None:
            base, radix = previous[base].expr, ratio
        previous[quotient.left] = quotient
        if isinstance(base, int):
            continue
        monomial, factor = base.ordered_terms[0]
        if quotient.is_size:
            weight = exact_divide(terms(value).get(monomial, 0), factor)
        else:
            indices = tuple(atom for atom in monomial if not atom.is_size)
            weight = exact_divide(coefficient(value, indices), coefficient(base, indices)) if indices else None
        if weight is not None:
            value = value + weight * (quotient.expr * radix + Remainder(base, radix).expr - base)
    return value


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _long_divide(value: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """A quotient and a rest with `value == quotient * divisor + rest`."""
    leading, scale = divisor.ordered_terms[0] if isinstance(divisor, Expr) else ((), divisor)
    quotient: Dim = 0
    while True:
        step = _polynomial(
            (rest, factor // scale)
            for monomial, factor in terms(value).items()
            if factor % scale == 0 and (rest := _without(monomial, leading)) is not None
        )
        if step == 0:
            return quotient, value
        quotient, value = quotient + step, value - step * divisor


def exact_divide(value: Dim, divisor: Dim) -> Dim | None:
    """The quotient, if `value` is a multiple of `divisor` for all values of the atoms."""
    if divisor == 0:
        return None
    quotient, rest = _long_divide(value, divisor)
    return quotient if rest == 0 else None


def _shared_factors(value: Dim, divisor: Dim) -> Iterator[Dim]:
    content = math.gcd(*terms(divisor).values())
    yield from sorted({math.gcd(factor, content) for factor in terms(value).values()} - {1}, reverse=True)
    if isinstance(divisor, Expr) and len(divisor.terms) == 1:
        yield from (atom.expr for atom in divisor.ordered_terms[0][0])


def _floor_divide(value: Dim, divisor: Dim) -> Dim:
    if divisor == 1:
        return value
    if divisor == 0:
        return 0  # only the indices of an empty tensor, which are never used
    whole, rest = _long_divide(value, divisor)
    if isinstance(divisor, int):
        carry = terms(rest).get((), 0) // divisor
        whole, rest = whole + carry, rest - carry * divisor
        low, high = bounds(rest)
        if low // divisor == high // divisor:
            return whole + low // divisor
    elif at_least(rest, 0) and at_least(divisor - 1, rest):
        return whole
    elif len(divisor.terms) > 1:
        whole, rest = 0, value
    # A shader's sums may wrap around on their way, but what it divides must be a true value.
    if not fits_32_bits(rest):
        return Quotient(value, divisor).expr

    # (8 * j + lane) // 64 is j // 8 when lane is below 8.
    for factor in _shared_factors(rest, divisor):
        coarse, fine = _long_divide(rest, factor)
        smaller = exact_divide(divisor, factor)
        if factor != divisor and smaller is not None and at_least(fine, 0) and at_least(factor - 1, fine):
            return whole + coarse // smaller

    nested = [a for m in terms(rest) for a in m if isinstance(a, Quotient)]
    if len(nested) == 1 and terms(rest).get((nested[0],)) == 1:
        inner = nested[0]
        merged, by = inner.left + (rest - inner.expr) * inner.right, inner.right * divisor
        if fits_32_bits(merged) and fits_32_bits(by):
            return whole + merged // by
    return whole + Quotient(rest, divisor).expr
