"""Records a plan's dispatches in slices that respect the device's grid limit and its watchdog."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.descriptors import Bound, create_descriptor_sets
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.runtime.vulkan.pipelines import Pipeline
from vkdelegate.serialization.plan import Dispatch, Range
from vkdelegate.serialization.symbolic import Atom, Dim, Expr, evaluate, upper

_GRID_BYTES = 12
# Watchdogs end a submission after half a second. Work is in arithmetic operations, for the slowest of a kind.
_WORK_PER_SUBMISSION = {"discrete": 2e11, "software": math.inf}
_WORK_PER_SUBMISSION_ELSEWHERE = 1e9


class _Slice(NamedTuple):
    groups: Dim  # of the whole dispatch
    first: int
    longest: int


class Launches:
    def __init__(
        self,
        scope: Scope,
        dispatches: Sequence[Dispatch],
        pipelines: Sequence[Pipeline],
        memory: Mapping[int, Region | Image],
        max_groups: int,
    ) -> None:
        def bound(item: Range) -> Bound:
            place = memory[item.buffer]
            return place if isinstance(place, Image) else place.part(item.offset, item.size)

        self._dispatches = dispatches
        self._pipelines = [pipelines[dispatch.shader] for dispatch in dispatches]
        self._sets = create_descriptor_sets(scope, self._pipelines, [list(map(bound, d.bindings)) for d in dispatches])
        self._budget = _WORK_PER_SUBMISSION.get(scope.device.adapter.kind, _WORK_PER_SUBMISSION_ELSEWHERE)
        self._slices = [self._cut(dispatch, max_groups) for dispatch in dispatches]
        dynamic = dict.fromkeys(piece for pieces in self._slices for piece in pieces if isinstance(piece.groups, Expr))
        self._indirect = {piece: number for number, piece in enumerate(dynamic)}
        self._grids = allocate(scope, [_GRID_BYTES * len(dynamic)] if dynamic else [], Placement.HOST_WRITES)

    def _cut(self, dispatch: Dispatch, max_groups: int) -> list[_Slice]:
        most = upper(dispatch.groups)
        count = max(math.ceil(dispatch.work / self._budget), -(-most // max_groups), 1)
        step = max(-(-most // count), 1)
        return [_Slice(dispatch.groups, first, min(step, most - first)) for first in range(0, most, step)]

    def record_all(self, recording: Recording) -> None:
        spent = 0.0
        for number, (dispatch, pieces) in enumerate(zip(self._dispatches, self._slices)):
            if dispatch.barrier:
                recording.barrier()
            for piece in pieces:
                work = dispatch.work / len(pieces)
                if spent and spent + work > self._budget:
                    recording.split()
                    spent = 0
                spent += work
                self._record(recording, number, piece)

    def record_one(self, recording: Recording, number: int) -> None:
        for piece in self._slices[number]:
            if piece.first and self._dispatches[number].work > self._budget:
                recording.split()
            self._record(recording, number, piece)

    def _record(self, recording: Recording, number: int, piece: _Slice) -> None:
        recording.bind(self._pipelines[number], self._sets[number], piece.first.to_bytes(4, "little"))
        if piece in self._indirect:
            recording.dispatch_indirect(self._grids[0], self._indirect[piece] * _GRID_BYTES)
        else:
            recording.dispatch((piece.longest, 1, 1))

    def grids(self, sizes: Mapping[Atom, int]) -> NDArray[np.uint8]:
        counts = [min(max(evaluate(p.groups, sizes) - p.first, 0), p.longest) for p in self._indirect]
        return np.array([(count, 1, 1) for count in counts], np.uint32).reshape(-1).view(np.uint8)

    def write_grids(self, grids: NDArray[np.uint8]) -> None:
        for region in self._grids:
            region.host[:] = grids
