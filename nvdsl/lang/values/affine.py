"""What is known of a run-time integer at trace time.

It gives `a[16 * i : 16 * (i + 1)]` a static size, and proves that offsets are aligned.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from nvdsl.lang.trace import current

_MOST_TERMS = 12


@dataclass(frozen=True)
class Affine:
    """`constant` plus a multiple of each of some unknown integers."""

    constant: int = 0
    terms: frozenset[tuple[int, int]] = frozenset()  # (unknown, coefficient)

    @staticmethod
    def unknown(origin: Hashable = None, multiple: int = 1) -> Affine:
        """Some multiple of `multiple`. Two with the same `origin` are equal."""
        symbols = current().symbols
        symbol = symbols.setdefault(object() if origin is None else origin, len(symbols))
        return Affine(0, frozenset({(symbol, multiple)})) if multiple else Affine()

    @staticmethod
    def size(origin: Hashable) -> Affine:
        """An extent or an id."""
        form = Affine.unknown(origin)
        current().sizes.update(symbol for symbol, _ in form.terms)
        return form

    @property
    def is_of_sizes(self) -> bool:
        """Whether all its unknowns are extents and ids."""
        return bool(self.terms) and all(symbol in current().sizes for symbol, _ in self.terms)

    @property
    def multiple(self) -> int:
        """The largest number known to divide this one; 0 for zero."""
        return math.gcd(self.constant, *(coefficient for _, coefficient in self.terms))

    def __add__(self, other: Affine) -> Affine:
        terms = dict(self.terms)
        for symbol, coefficient in other.terms:
            terms[symbol] = terms.get(symbol, 0) + coefficient
        total = Affine(self.constant + other.constant, frozenset(t for t in terms.items() if t[1]))
        return total if len(terms) <= _MOST_TERMS else Affine.unknown(total, total.multiple)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * Affine(-1)

    def __mul__(self, other: Affine) -> Affine:
        if self.terms and other.terms:
            origin, multiple = frozenset((self, other)), self.multiple * other.multiple
            if self.is_of_sizes and other.is_of_sizes:
                return Affine.size(origin) * Affine(multiple)
            return Affine.unknown(origin, multiple)
        form, factor = (self, other.constant) if self.terms else (other, self.constant)
        terms = frozenset((symbol, c * factor) for symbol, c in form.terms if factor)
        return Affine(form.constant * factor, terms)

    def fits(self, bits: int) -> bool:
        """Whether nothing here has visibly wrapped around in a signed integer of `bits`."""
        numbers = (self.constant, *(coefficient for _, coefficient in self.terms))
        return all(abs(number) < 1 << (bits - 1) for number in numbers)
