"""Schedules each loop by itself, and then as one kernel among those around it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vkdelegate.compiler.ir.expressions import Purpose, Tensor
from vkdelegate.compiler.ir.loops import Loop, SlotContents
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.compiler.scheduling.memory import schedule


class LoopSpan(NamedTuple):
    loop: Loop
    waves: range
    flag: Tensor | None


@dataclass
class Timeline:
    waves: list[list[FusedKernel]] = field(default_factory=list)
    spans: list[LoopSpan] = field(default_factory=list)  # each before those inside it


def timeline_of(kernels: Sequence[FusedKernel]) -> Timeline:
    timeline = Timeline()
    _add(timeline, kernels, 0)
    return timeline


def _add(timeline: Timeline, kernels: Sequence[FusedKernel], depth: int) -> None:
    bodies: dict[Loop, list[FusedKernel]] = defaultdict(list)
    for kernel in (kernel for kernel in kernels if len(kernel.scope.loops) > depth):
        bodies[kernel.scope.loops[depth]].append(kernel)
    for wave in schedule(_with_whole_loops([k for k in kernels if len(k.scope.loops) == depth], bodies)):
        timeline.waves += _apart_in_arrays([k for k in wave if not isinstance(k.primitive, SlotContents)])
        for end in (kernel.primitive for kernel in wave):
            if isinstance(end, SlotContents) and end.is_final:
                first, place = len(timeline.waves), len(timeline.spans)
                _add(timeline, bodies[end.loop], depth + 1)
                flag = next((tensor for tensor in end.inputs if tensor.purpose is Purpose.REPORT), None)
                if waves := range(first, len(timeline.waves)):
                    timeline.spans.insert(place, LoopSpan(end.loop, waves, flag))


def _with_whole_loops(kernels: Sequence[FusedKernel], bodies: dict[Loop, list[FusedKernel]]) -> list[FusedKernel]:
    """The first of a loop's results stands for all of them, and reads whatever its body does."""
    merged: dict[Loop | FusedKernel, FusedKernel] = {}
    for kernel in kernels:
        end = kernel.primitive
        if not isinstance(end, SlotContents) or not end.is_final:
            merged[kernel] = kernel
        elif whole := merged.get(end.loop):
            merged[end.loop] = replace(whole, writes=whole.writes + kernel.writes)
        else:
            read = (tensor for inner in bodies[end.loop] for tensor in inner.reads)
            merged[end.loop] = replace(kernel, awaited=(*kernel.awaited, *read))
    return list(merged.values())


def _apart_in_arrays(wave: Sequence[FusedKernel]) -> Iterator[list[FusedKernel]]:
    """The slots of an array share a binding, so to a driver a write of one races with any use of another."""
    part: list[FusedKernel] = []
    read: set[Tensor] = set()
    written: set[Tensor] = set()
    for kernel in wave:
        reads = {tensor.home for tensor in kernel.reads if tensor.slot}
        writes = {write.tensor.home for write in kernel.writes if write.tensor.slot}
        if written & (reads | writes) or read & writes:
            yield part
            part, read, written = [], set(), set()
        part.append(kernel)
        read, written = read | reads, written | writes
    if part:
        yield part
