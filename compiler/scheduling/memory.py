"""Orders kernels, gives activations their places, and derives barriers from the byte ranges that result."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from vkdelegate.compiler.ir.expressions import Field, Tensor
from vkdelegate.compiler.ir.primitives import Matmul, Pointwise, Scatter, Source
from vkdelegate.compiler.passes.few_rows import has_few_rows
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.serialization.plan import BINDING_ALIGNMENT, Range


def schedule(kernels: Sequence[FusedKernel]) -> list[list[FusedKernel]]:
    """Waves of kernels that do not depend on each other, and so share one barrier.

    Each kernel runs as late as it can, so that side branches do not hold memory early.
    """
    first_needed: dict[Tensor, int] = {}  # counted back from the last wave
    waves: list[list[FusedKernel]] = []
    scattered = {kernel.primitive.state for kernel in kernels if isinstance(kernel.primitive, Scatter)}
    for kernel in reversed(kernels):
        # Updates of state have the last wave to themselves. Before it come the scatters that nothing reads, and
        # before those whatever reads the contents that they replace.
        is_overwritten = any(isinstance(tensor, Source) and tensor.value in scattered for tensor in kernel.reads)
        needed = max(int(is_overwritten), *(first_needed.get(write.tensor, 0) for write in kernel.writes))
        wave = 0 if isinstance(kernel.primitive, Pointwise) and kernel.primitive.state else needed + 1
        while wave >= len(waves):
            waves.append([])
        waves[wave].append(kernel)
        for tensor in kernel.reads:
            first_needed[tensor] = max(first_needed.get(tensor, 0), wave)
    ordered = [wave[::-1] for wave in reversed(waves) if wave]
    for earlier, later in itertools.pairwise(ordered):
        _move_siblings(earlier, later)
    return [wave for wave in ordered if wave]


def _move_siblings(earlier: list[FusedKernel], later: list[FusedKernel]) -> None:
    """A product of the same few rows as one in the wave before joins it, since they wait for memory side by side."""

    def rows_of(kernel: FusedKernel) -> Field | None:
        matmul = kernel.primitive
        return matmul.a if isinstance(matmul, Matmul) and has_few_rows(matmul) else None

    rows = set(map(rows_of, earlier)) - {None}
    unready = {write.tensor for kernel in earlier for write in kernel.writes}
    for kernel in later[:]:
        if rows_of(kernel) in rows and unready.isdisjoint(kernel.reads):
            later.remove(kernel)
            earlier.append(kernel)


def lifetimes(
    waves: Sequence[Sequence[FusedKernel]], tensors: Container[Tensor], loops: Sequence[range] = ()
) -> dict[Tensor, range]:
    """The waves from each tensor's write to its last read, in the order of the writes.

    What enters or leaves one of the `loops` lives through all of it.
    """
    lives: dict[Tensor, range] = {}
    for number, wave in enumerate(waves):
        for kernel in wave:
            for tensor in (*(read.home for read in kernel.reads), *(write.tensor.home for write in kernel.writes)):
                if tensor in tensors:
                    lives[tensor] = range(lives[tensor].start if tensor in lives else number, number + 1)
    for loop in loops:
        for tensor, life in lives.items():
            if (life.start in loop) != (life[-1] in loop):
                lives[tensor] = range(min(life.start, loop.start), max(life.stop, loop.stop))
    return lives


def allocate(lives: Mapping[Tensor, range], sizes: Mapping[Tensor, int], arena_bytes: int) -> dict[Tensor, int]:
    """Offsets in arenas that lie end to end. Tensors share bytes only across waves, so that reuse adds no barrier."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    offsets = {}
    for tensor in sorted(lives, key=lambda tensor: -sizes[tensor]):
        size, offset = -(-sizes[tensor] // BINDING_ALIGNMENT) * BINDING_ALIGNMENT, 0
        for start, end in sorted({span for number in lives[tensor] for span in taken[number]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
            if size > (room := -offset % arena_bytes):
                offset += room
        offsets[tensor] = offset
        for number in lives[tensor]:
            taken[number].append((offset, offset + size))
    return offsets


class Hazards:
    """The ranges that dispatches have touched since the last barrier."""

    def __init__(self, range_of: Callable[[Tensor], Range]) -> None:
        self._range_of = range_of
        self._read: dict[int, list[Range]] = {}
        self._written: dict[int, list[Range]] = {}
        self._may_have_failed = False

    def enter(self, wave: Sequence[FusedKernel], always_waits: bool = False) -> bool:
        """Note what the wave touches, and say whether it must wait for those before it."""
        reads = [self._range_of(tensor) for kernel in wave for tensor in kernel.reads]
        writes = [self._range_of(write.tensor) for kernel in wave for write in kernel.writes]
        needs_barrier = always_waits or _overlap((*reads, *writes), self._written) or _overlap(writes, self._read)
        # State is written only once every earlier check has passed.
        needs_barrier |= self._may_have_failed and any(kernel.primitive.state for kernel in wave)
        if needs_barrier:
            self._read, self._written, self._may_have_failed = {}, {}, False
        self._may_have_failed |= any(kernel.faults for kernel in wave)
        for ranges, pending in ((reads, self._read), (writes, self._written)):
            for item in ranges:
                pending.setdefault(item.buffer, []).append(item)
        return needs_barrier


def _overlap(ranges: Iterable[Range], pending: Mapping[int, Sequence[Range]]) -> bool:
    return any(
        a.offset < b.offset + b.size and b.offset < a.offset + a.size for a in ranges for b in pending.get(a.buffer, ())
    )
