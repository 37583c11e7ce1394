"""The memory that a plan needs only during a run. The plans of one partition take turns, so they share it."""

from collections.abc import Hashable, Sequence

from vkdelegate.runtime.execution.loans import Lender
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate


class Workspace:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._regions: dict[Hashable, Region] = {}
        self._lenders: dict[Hashable, Lender] = {}

    def regions(self, placement: Placement, sizes: dict[Hashable, int]) -> Sequence[Region]:
        """One for each use that `sizes` names. An earlier plan's for the same use serves if it is large enough."""
        known = {use: self._regions.get((placement, use)) for use in sizes}
        new = [use for use, region in known.items() if region is None or region.size < sizes[use]]
        made = allocate(self._scope, [sizes[use] for use in new], placement)
        self._regions.update({(placement, use): region for use, region in zip(new, made)})
        return [self._regions[placement, use].part(0, size) for use, size in sizes.items()]

    def lender(self, sizes: dict[int, int]) -> Lender:
        return self._lenders.setdefault(tuple(sizes.items()), Lender(self._scope, sizes))
