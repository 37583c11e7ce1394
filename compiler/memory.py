"""Orders kernels, gives activations their places, and derives barriers from the byte ranges that result."""

from collections.abc import Iterable, Mapping, Sequence

from vkdelegate.compiler.fusion import Kernel
from vkdelegate.compiler.ir import Tensor, Update
from vkdelegate.serialization.plan import Range


def schedule(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Waves of kernels that do not depend on each other, and so share one barrier.

    Each kernel runs as late as it can, so that side branches do not hold memory early.
    """
    first_needed: dict[Tensor, int] = {}  # counted back from the last wave
    waves: list[list[Kernel]] = []
    for kernel in reversed(kernels):
        # Updates of state have the last wave to themselves.
        wave = (
            0
            if isinstance(kernel.root.tensor, Update)
            else max(first_needed.get(w.tensor, 0) for w in kernel.writes) + 1
        )
        while wave >= len(waves):
            waves.append([])
        waves[wave].append(kernel)
        for tensor in kernel.reads:
            first_needed[tensor] = max(first_needed.get(tensor, 0), wave)
    return [wave[::-1] for wave in reversed(waves) if wave]


def allocate(waves: Sequence[Sequence[Kernel]], sizes: Mapping[Tensor, int], alignment: int) -> dict[Tensor, int]:
    """Offsets in one arena. Tensors share bytes only across waves, so that reuse adds no barrier."""
    lifetimes: dict[Tensor, range] = {}
    for number, wave in enumerate(waves):
        for kernel in wave:
            for tensor in (*kernel.reads, *(write.tensor for write in kernel.writes)):
                if tensor in sizes:
                    lifetimes[tensor] = range(lifetimes[tensor].start if tensor in lifetimes else number, number + 1)

    taken: list[list[tuple[int, int]]] = [[] for _ in waves]
    offsets = {}
    for tensor in sorted(lifetimes, key=lambda tensor: -sizes[tensor]):
        size, offset = -(-sizes[tensor] // alignment) * alignment, 0
        for start, end in sorted({span for number in lifetimes[tensor] for span in taken[number]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        offsets[tensor] = offset
        for number in lifetimes[tensor]:
            taken[number].append((offset, offset + size))
    return offsets


class Hazards:
    """The ranges that dispatches have touched since the last barrier."""

    def __init__(self) -> None:
        self._read: dict[int, list[Range]] = {}
        self._written: dict[int, list[Range]] = {}

    def needs_barrier(self, reads: Sequence[Range], writes: Sequence[Range]) -> bool:
        return _overlap((*reads, *writes), self._written) or _overlap(writes, self._read)

    def clear(self) -> None:
        self._read.clear()
        self._written.clear()

    def add(self, reads: Sequence[Range], writes: Sequence[Range]) -> None:
        for ranges, pending in ((reads, self._read), (writes, self._written)):
            for item in ranges:
                pending.setdefault(item.buffer, []).append(item)


def _overlap(ranges: Iterable[Range], pending: Mapping[int, Sequence[Range]]) -> bool:
    return any(
        a.offset < b.offset + b.size and b.offset < a.offset + a.size for a in ranges for b in pending.get(a.buffer, ())
    )
