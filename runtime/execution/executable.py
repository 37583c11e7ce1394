"""One plan on one device: recorded once, and replayed for each run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.arguments import as_array, check_conditions, solve_sizes
from vkdelegate.runtime.execution.launches import Launches
from vkdelegate.runtime.execution.loans import Lender
from vkdelegate.runtime.execution.transfers import copy_on_host
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image, create_images
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.runtime.vulkan.pipelines import building_pipelines
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import DeviceError, InputError, UnsupportedError
from vkdelegate.serialization.plan import FAULT_BYTES, Dispatch, Plan, Port, Role
from vkdelegate.serialization.symbolic import evaluate
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.toolchain import Progress

Array = NDArray[Any]

_REMEMBERED_SHAPES = 256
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
    def __init__(self, plan: Plan, weights: Weights, target: Target, options: Options) -> None:
        self.plan, self.scope = plan, weights.scope
        self._timeout, self._max_groups = options.timeout, target.max_groups
        # One pipeline beyond a limit can break every later one.
        if missing := target.lacks(plan.needs):
            raise UnsupportedError(f"the model needs {' and '.join(missing)}, which this device lacks")
        self._regions: dict[int, Region] = {}
        self._state = weights.state
        # Whatever writes state reads the fault first, so then it has to be near the device.
        placement = Placement.HOST_WRITES if plan.changes_state else Placement.HOST
        faults = self._place(placement, Role.FAULT)
        self._fault = (faults[0].host if faults else np.zeros(FAULT_BYTES, np.uint8)).view(np.uint32)
        self._load(weights, options.progress)

        self._place(Placement.DEVICE, Role.ARENA)
        self._sizes = self._place(Placement.HOST_WRITES, Role.SIZES)
        self._place(Placement.HOST_WRITES, Role.INPUT)
        self._place(Placement.HOST, Role.OUTPUT)
        self._host = dict(self._regions)
        staged = [port.buffer for port in plan.outputs if self._is_staged(port)]
        with self._blaming(staged):
            self._regions.update(zip(staged, allocate(self.scope, self._bytes(staged), Placement.DEVICE)))
        memory: dict[int, Region | Image] = {**self._regions, **self._create_images()}
        self.launches = Launches(self.scope, plan.dispatches, self._pipelines, memory, self._max_groups)
        self._recording = self._record_run(self.scope, {number: self._host[number] for number in staged})
        self._lender = Lender(self.scope, dict(zip(staged, self._bytes(staged))))
        self._sizings: dict[tuple[Any, ...], _Sizing] = {}
        self._current: _Sizing | None = None

    def run(self, given: Sequence[Any]) -> list[Array]:
        """The outputs may be the device's own memory, which lasts only until the next run. `claim` keeps one."""
        outputs = self.write_inputs(given)
        landing = self._lender.free_landing(self._record_run)
        self._state.version += self.plan.changes_state
        self._submit(landing.recording if landing else self._recording, self.plan.dispatches, self._timeout)
        if fault := self._fault_message():
            if self._has_spared_state():
                self._state.version -= self.plan.changes_state
            raise InputError(fault)
        return landing.lend([port.buffer for port in self.plan.outputs], outputs) if landing else outputs

    def _submit(self, recording: Recording, dispatches: Sequence[Dispatch], timeout: float) -> None:
        self._fault.fill(0)
        try:
            recording.run(timeout)
        except DeviceError as error:
            longest = max(dispatches, key=lambda dispatch: dispatch.work, default=None)
            raise DeviceError(f"{error}. The run's longest operator is {longest and longest.label}") from error

    def _fault_message(self) -> str | None:
        return self.plan.faults[code - 1] if (code := int(self._fault[0])) else None

    def _has_spared_state(self) -> bool:
        """A plan of version 1 has no word to say so."""
        return self._fault.nbytes == FAULT_BYTES and not self._fault[1]

    @contextmanager
    def _blaming(self, buffers: Collection[int]) -> Iterator[None]:
        """Name the operator that uses the most of `buffers` if the device fails."""
        try:
            yield
        except DeviceError as error:
            dispatches = (*self.plan.setup, *self.plan.dispatches)
            uses = [(item.size, d.label) for d in dispatches for item in d.bindings if item.buffer in buffers]
            raise DeviceError(f"{error}. Its largest user is {max(uses)[1]}" if uses else str(error)) from error

    def _numbers(self, *roles: Role) -> list[int]:
        return [number for number, buffer in enumerate(self.plan.buffers) if buffer.role in roles]

    def _bytes(self, numbers: Sequence[int]) -> list[int]:
        return [self.plan.buffers[number].size for number in numbers]

    def _place(self, placement: Placement, role: Role) -> list[Region]:
        numbers = self._numbers(role)
        with self._blaming(numbers):
            regions = allocate(self.scope, self._bytes(numbers), placement)
        self._regions.update(zip(numbers, regions))
        return regions

    def _create_images(self) -> dict[int, Image]:
        numbers = self._numbers(Role.IMAGE)
        with self._blaming(numbers):
            images = create_images(self.scope, [self.plan.buffers[number].image for number in numbers])
        if images:
            with Scope(self.scope.device) as temporary:
                recording = Recording(temporary)
                recording.prepare_images(images)
                recording.finish()
                recording.run(DEFAULT_TIMEOUT)
        return dict(zip(numbers, images))

    def _is_staged(self, port: Port) -> bool:
        """A recorded copy has a fixed size, so a dynamic output is always written straight to the host."""
        region = self._regions[port.buffer]
        is_static = all(isinstance(size, int) for size in port.shape)
        return is_static and not region.is_on_device and region.size > _LARGEST_DIRECT_OUTPUT

    def _load(self, weights: Weights, progress: Progress | None) -> None:
        """Build the pipelines while the weights travel, and then pack those."""
        plan, numbers = self.plan, self._numbers(Role.WEIGHT, Role.PACKED, Role.STATE)
        lasting = {plan.buffers[binding.buffer] for dispatch in plan.dispatches for binding in dispatch.bindings}
        labels = {dispatch.shader: dispatch.label for dispatch in (*plan.setup, *plan.dispatches)}
        with Scope(self.scope.device) as temporary:
            with (
                building_pipelines(self.scope, plan.shaders, labels, progress) as self._pipelines,
                self._blaming(set(numbers)),
            ):
                placed = weights.place([plan.buffers[number] for number in numbers], lasting, temporary)
            self._regions.update({number: placed[plan.buffers[number]] for number in numbers})
            recording = Recording(temporary)
            Launches(temporary, plan.setup, self._pipelines, self._regions, self._max_groups).record_all(recording)
            recording.finish()
            self._submit(recording, plan.setup or plan.dispatches, DEFAULT_TIMEOUT)
        if fault := self._fault_message():
            raise InputError(fault)

    def _record_run(self, scope: Scope, staged: Mapping[int, Region]) -> Recording:
        recording = Recording(scope)
        self.launches.record_all(recording)
        if staged:
            recording.transfer_barrier()
        for number, destination in staged.items():
            recording.copy(self._regions[number], destination)
        recording.finish()
        return recording

    def write_inputs(self, given: Sequence[Any]) -> list[Array]:
        """Ready the device for a run on `given`, and return where that run's outputs will be."""
        ports = self.plan.inputs
        arrays = [as_array(item, port) for item, port in zip(given, ports, strict=True)]
        key = tuple(array.shape if port.equals is None else int(array) for array, port in zip(arrays, ports))
        if key not in self._sizings:
            if len(self._sizings) == _REMEMBERED_SHAPES:
                self._sizings.clear()
            self._sizings[key] = self._size(arrays)
        sizing = self._sizings[key]
        self.scope.device.settle()
        if sizing is not self._current:
            self._current = None
            self.launches.write_grids(sizing.grids)
            for region in self._sizes:
                region.host[:] = sizing.symbols
            self._current = sizing
        for target, array in zip(sizing.inputs, arrays):
            copy_on_host(target, array)
        return sizing.outputs

    def _size(self, arrays: Sequence[Array]) -> _Sizing:
        sizes = solve_sizes(self.plan.inputs, arrays)
        check_conditions(self.plan.conditions, sizes, self.plan.inputs, arrays)

        def view(port: Port) -> Array:
            shape = [evaluate(size, sizes) for size in port.shape]
            return np.ndarray(shape, NUMPY_DTYPES[port.dtype], self._host[port.buffer].host)

        return _Sizing(
            np.array([sizes.get(symbol, 0) for symbol in self.plan.symbols], np.int32).view(np.uint8),
            self.launches.grids(sizes),
            list(map(view, self.plan.inputs)),
            list(map(view, self.plan.outputs)),
        )
