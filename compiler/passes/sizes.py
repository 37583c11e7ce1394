"""The sizes that one plan is made for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vkdelegate.compiler.ir.primitives import Threshold
from vkdelegate.serialization.symbolic import Atom, Dim, exact_divide, upper

Sample = Mapping[Atom, int]


@dataclass(frozen=True)
class SizeRange:
    """Kernels must be right up to the symbols' bounds. This says where within them they should be fast."""

    samples: tuple[Sample, ...] = ({},)  # a symbol that one leaves out is at its upper bound
    ceilings: Mapping[Dim, int] = field(default_factory=dict)

    def is_within(self, threshold: Threshold | None) -> bool:
        if threshold is None:
            return False
        return min(upper(threshold.size), self.ceilings.get(threshold.size, threshold.limit + 1)) <= threshold.limit

    def most(self, size: Dim) -> int:
        """An upper bound for the runs that pass the guard."""
        factors = ((exact_divide(size, bounded), limit) for bounded, limit in self.ceilings.items())
        return min([upper(size), *(upper(factor) * limit for factor, limit in factors if factor is not None)])

    @property
    def guard(self) -> tuple[Dim, ...]:
        """Sizes that are all at least 0 within the range."""
        return tuple(limit - size for size, limit in self.ceilings.items() if upper(size) > limit)
