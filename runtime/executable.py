"""One plan on one device: recorded once, and replayed for each run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.arguments import as_array, solve_sizes
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.runtime.vulkan.pipelines import create_descriptor_sets, create_pipelines
from vkdelegate.runtime.weights import Weights
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.plan import Dispatch, Plan, Port, Role
from vkdelegate.serialization.symbolic import Expr, evaluate
from vkdelegate.shaders.toolchain import Progress

Array = NDArray[Any]

_GRID_BYTES = 12
_REMEMBERED_SHAPES = 256
# Watchdogs end a submission after half a second. Work is in arithmetic operations, for the slowest of a kind.
_WORK_PER_SUBMISSION = {"discrete": 2e11, "software": math.inf}
_WORK_PER_SUBMISSION_ELSEWHERE = 1e9
# Above this size, a copy moves an output over the bus faster than the shader's own writes.
_LARGEST_DIRECT_OUTPUT = 1 << 16


@dataclass(frozen=True)
class _Sizing:
    """Everything that follows from the shapes of a run's inputs."""

    symbols: Array
    grids: Array
    inputs: list[Array]
    outputs: list[Array]


class Executable:
    def __init__(self, plan: Plan, weights: Weights, progress: Progress | None = None) -> None:
        self.plan = plan
        self._scope = scope = weights.scope
        labels = {dispatch.shader: dispatch.label for dispatch in (*plan.setup, *plan.dispatches)}
        self._pipelines = create_pipelines(scope, plan.shaders, [labels[n] for n in range(len(labels))], progress)
        self._regions: dict[int, Region] = {}
        self._faults = [region.host.view(np.uint32) for region in self._place(Placement.HOST, Role.FAULT)]
        self._load_weights(weights)

        self._place(Placement.DEVICE, Role.ARENA)
        self._sizes = self._place(Placement.HOST_WRITES, Role.SIZES)
        self._place(Placement.HOST_WRITES, Role.INPUT)
        self._place(Placement.HOST, Role.OUTPUT)
        self._host = dict(self._regions)
        self._staged = [port.buffer for port in plan.outputs if self._is_staged(port)]
        self._regions.update(
            zip(self._staged, allocate(scope, [plan.buffers[n].size for n in self._staged], Placement.DEVICE))
        )

        dynamic = dict.fromkeys(d.groups for d in plan.dispatches if isinstance(d.groups, Expr))
        self._grid_numbers = {groups: number for number, groups in enumerate(dynamic)}
        (self._grids,) = allocate(scope, [_GRID_BYTES * max(len(dynamic), 1)], Placement.HOST_WRITES)
        self._sets = self._descriptor_sets(scope, plan.dispatches)
        self._recording = self._record_run(scope)
        self._sizings: dict[tuple[Any, ...], _Sizing] = {}
        self._current: _Sizing | None = None

    def run(self, given: Sequence[Any]) -> list[Array]:
        sizing = self._write_inputs(given)
        self._run_checked(self._recording)
        return [output.copy() for output in sizing.outputs]

    def _run_checked(self, recording: Recording) -> None:
        for fault in self._faults:
            fault[0] = 0
        recording.run()
        if any(fault[0] for fault in self._faults):
            raise InputError(
                "an index is out of range for an embedding, gather or scatter in the model. "
                "Check the integer inputs, such as token ids, against the model's sizes"
            )

    def time_dispatches(self, given: Sequence[Any], repeats: int) -> Array:
        """The median seconds on the device of each dispatch, each waiting for the one before it."""
        device, vk, count = self._scope.device, self._scope.device.vk, len(self.plan.dispatches) + 1
        if not device.has_timestamps:
            raise DeviceError(f"{device.adapter.name} has no timestamps")
        self._write_inputs(given)
        ticks = np.zeros((repeats, count), np.uint64)
        with Scope(device) as scope:
            pool = scope.create("QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
            recording = Recording(scope)
            recording.reset_timestamps(pool, count)
            for number, (dispatch, bindings) in enumerate(zip(self.plan.dispatches, self._sets)):
                recording.timestamp(pool, number)
                recording.barrier()
                self._record_dispatch(recording, dispatch, bindings)
            recording.timestamp(pool, count - 1)
            recording.finish()
            for row in ticks:
                recording.run()
                flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
                result = vk.vkGetQueryPoolResults(
                    device.handle, pool, 0, count, row.nbytes, vk.ffi.from_buffer(row), 8, flags
                )
                device.check(result, "read timestamps")
        seconds: Array = np.median(np.diff(ticks), axis=0) * device.adapter.properties.limits.timestampPeriod * 1e-9
        return seconds

    def _numbers(self, *roles: Role) -> list[int]:
        return [number for number, buffer in enumerate(self.plan.buffers) if buffer.role in roles]

    def _place(self, placement: Placement, role: Role) -> list[Region]:
        numbers = self._numbers(role)
        regions = allocate(self._scope, [self.plan.buffers[number].size for number in numbers], placement)
        self._regions.update(zip(numbers, regions))
        return regions

    def _is_staged(self, port: Port) -> bool:
        """A recorded copy has a fixed size, so a dynamic output is always written straight to the host."""
        region = self._regions[port.buffer]
        is_static = all(isinstance(size, int) for size in port.shape)
        return is_static and not region.is_on_device and region.size > _LARGEST_DIRECT_OUTPUT

    def _load_weights(self, weights: Weights) -> None:
        plan, numbers = self.plan, self._numbers(Role.WEIGHT, Role.PACKED, Role.STATE)
        lasting = {plan.buffers[binding.buffer] for dispatch in plan.dispatches for binding in dispatch.bindings}
        with Scope(self._scope.device) as temporary:
            placed = weights.place([plan.buffers[number] for number in numbers], lasting, temporary)
            self._regions.update({number: placed[plan.buffers[number]] for number in numbers})
            recording = Recording(temporary)
            self._record(recording, plan.setup, self._descriptor_sets(temporary, plan.setup))
            recording.finish()
            self._run_checked(recording)

    def _descriptor_sets(self, scope: Scope, dispatches: Sequence[Dispatch]) -> list[Any]:
        regions = self._regions
        bindings = [
            [(regions[b.buffer].buffer, regions[b.buffer].offset + b.offset, b.size) for b in dispatch.bindings]
            for dispatch in dispatches
        ]
        return create_descriptor_sets(scope, [self._pipelines[dispatch.shader] for dispatch in dispatches], bindings)

    def _record_run(self, scope: Scope) -> Recording:
        recording = Recording(scope)
        self._record(recording, self.plan.dispatches, self._sets)
        if self._staged:
            recording.transfer_barrier()
        for number in self._staged:
            recording.copy(self._regions[number], self._host[number], self._host[number].size)
        recording.finish()
        return recording

    def _record(self, recording: Recording, dispatches: Sequence[Dispatch], sets: Sequence[Any]) -> None:
        budget = _WORK_PER_SUBMISSION.get(self._scope.device.adapter.kind, _WORK_PER_SUBMISSION_ELSEWHERE)
        work = 0
        for dispatch, bindings in zip(dispatches, sets):
            if work and work + dispatch.work > budget:
                recording.split()
                work = 0
            elif dispatch.barrier:
                recording.barrier()
            work += dispatch.work
            self._record_dispatch(recording, dispatch, bindings)

    def _record_dispatch(self, recording: Recording, dispatch: Dispatch, bindings: Any) -> None:
        recording.bind(self._pipelines[dispatch.shader], bindings)
        if isinstance(dispatch.groups, int):
            recording.dispatch(self._grid(dispatch.groups))
        else:
            recording.dispatch_indirect(self._grids, self._grid_numbers[dispatch.groups] * _GRID_BYTES)

    def _grid(self, groups: int) -> tuple[int, int, int]:
        rows = max(-(-groups // self.plan.max_groups), 1)
        return -(-groups // rows), rows, 1

    def _write_inputs(self, given: Sequence[Any]) -> _Sizing:
        ports = self.plan.inputs
        arrays = [as_array(item, port) for item, port in zip(given, ports, strict=True)]
        key = tuple(array.shape if port.equals is None else int(array) for array, port in zip(arrays, ports))
        if key not in self._sizings:
            if len(self._sizings) == _REMEMBERED_SHAPES:
                self._sizings.clear()
            self._sizings[key] = self._size(arrays)
        sizing = self._sizings[key]
        if sizing is not self._current:
            self._current = None
            self._grids.host[: sizing.grids.size] = sizing.grids
            for region in self._sizes:
                region.host[:] = sizing.symbols
            self._current = sizing
        for target, array in zip(sizing.inputs, arrays):
            target[...] = array
        return sizing

    def _size(self, arrays: Sequence[Array]) -> _Sizing:
        sizes = solve_sizes(self.plan.inputs, arrays)

        def view(port: Port) -> Array:
            shape = [evaluate(size, sizes) for size in port.shape]
            return np.ndarray(shape, NUMPY_DTYPES[port.dtype], self._host[port.buffer].host)

        grids = [word for groups in self._grid_numbers for word in self._grid(evaluate(groups, sizes))]
        return _Sizing(
            np.array([sizes.get(symbol, 0) for symbol in self.plan.symbols], np.int32).view(np.uint8),
            np.array(grids, np.uint32).view(np.uint8),
            list(map(view, self.plan.inputs)),
            list(map(view, self.plan.outputs)),
        )
