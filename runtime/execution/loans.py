"""Hands large outputs to the caller without a copy on the host.

The device copies them into memory that Python owns. That is used again once the caller has dropped every array in it.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import import_host_memory
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.plan import BINDING_ALIGNMENT

# In a loop, the caller holds one result while the next is made. One who keeps more gets copies.
_MOST_LANDINGS = 2
_forks: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lambda: _forks.append(None))


class _Loan(np.ndarray):
    """The base of one run's arrays, which lives as long as any view of them."""

    unclaimed: set[int]


def claim(result: NDArray[Any]) -> NDArray[Any]:
    """`result` as an array that is the caller's alone."""
    if isinstance(result.base, _Loan) and id(result) in result.base.unclaimed:
        result.base.unclaimed.remove(id(result))
        return result
    return np.array(result)


class Landing:
    """Memory that a run ends by copying its outputs to."""

    def __init__(self, scope: Scope, sizes: Mapping[int, int]) -> None:
        self.scope, self.forks = scope, len(_forks)
        *starts, end = accumulate((size + -size % BINDING_ALIGNMENT for size in sizes.values()), initial=0)
        self._starts = dict(zip(sizes, starts))
        # A shared mapping, because a private one could move to other pages after a fork.
        self._memory = mmap.mmap(-1, end + -end % mmap.PAGESIZE)
        whole = import_host_memory(scope, np.frombuffer(self._memory, np.uint8))
        self.regions = {key: whole.part(self._starts[key], size) for key, size in sizes.items()}
        self.loan: Callable[[], _Loan | None] = lambda: None

    def lend(self, outputs: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
        """`outputs`, with each one that lands here replaced by an array of this memory."""
        loan = _Loan(len(self._memory), np.uint8, self._memory)
        arrays: list[NDArray[Any]] = [
            np.ndarray(output.shape, output.dtype, loan, self._starts[number]) if number in self._starts else output
            for number, output in enumerate(outputs)
        ]
        loan.unclaimed, self.loan = set(map(id, arrays)), weakref.ref(loan)
        return arrays


class Lender:
    def __init__(self, scope: Scope, sizes: Mapping[int, int]) -> None:
        """`sizes` are the bytes of each output that is copied from the device, by its place among the outputs."""
        self._scope, self._sizes = scope, sizes
        self._landings: list[Landing] = []
        self._limit = _MOST_LANDINGS if sizes and scope.device.adapter.can_import_host_memory else 0

    def free_landing(self) -> Landing | None:
        # A forked process may still be reading what was lent before it began.
        while self._landings and self._landings[0].forks != len(_forks):
            self._landings.pop(0).scope.close()
        for landing in self._landings:
            if landing.loan() is None:
                return landing
        if len(self._landings) >= self._limit:
            return None
        scope = Scope(self._scope.device)
        self._scope.on_close(scope.close)
        try:
            self._landings.append(Landing(scope, self._sizes))
        except DeviceError:
            scope.close()
            self._limit = 0  # drivers may refuse any particular memory
            return None
        return self._landings[-1]
