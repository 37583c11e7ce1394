"""What a plan has on a device at every size: its memory, its pipelines and its packed weights."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.faults import Fault
from vkdelegate.runtime.execution.launches import BoundDispatches, Turn
from vkdelegate.runtime.execution.script import Script
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.execution.workspace import Workspace
from vkdelegate.runtime.options import DEFAULT_TIMEOUT
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image, create_images
from vkdelegate.runtime.vulkan.memory import Placement, Region
from vkdelegate.runtime.vulkan.pipelines import PipelineBuilder
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.plan import Dispatch, Plan, Port, Role
from vkdelegate.serialization.symbolic import atoms, product
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.toolchain import Progress

# Above this size, a copy moves an output over the bus faster than the shader's own writes.
_LARGEST_DIRECT_OUTPUT = 1 << 16


def naming_the_longest(error: DeviceError, dispatches: Sequence[Dispatch]) -> DeviceError:
    longest = max(dispatches, key=lambda dispatch: dispatch.work, default=None)
    return DeviceError(f"{error}. The run's longest operator is {longest and longest.label}")


class LoadedPlan:
    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        target: Target,
        workspace: Workspace,
        builder: PipelineBuilder,
        progress: Progress | None,
    ) -> None:
        self._plan, self._scope, self._workspace, self._max_groups = plan, weights.scope, workspace, target.max_groups
        target.require(plan.needs)
        self.regions: dict[int, Region] = {}
        # Whatever writes state reads the fault first, so then it has to be near the device.
        faults = self._place(Placement.HOST_WRITES if plan.changes_state else Placement.HOST, Role.FAULT)
        self.fault = Fault(faults[0] if faults else None, plan.faults)
        reports = (region.host.view(np.int32) for region in self._place(Placement.HOST, Role.REPORT))
        self.reports = dict(zip(self._numbers(Role.REPORT), reports))
        self._load(weights, builder, progress)
        self._place(Placement.DEVICE, Role.ARENA)
        self.sizes = self._place(Placement.HOST_WRITES, Role.SIZES)
        self._place(Placement.HOST_WRITES, Role.INPUT, [port.buffer for port in plan.inputs])
        self._place(Placement.HOST, Role.OUTPUT, [port.buffer for port in plan.outputs])
        self.host = dict(self.regions)  # with each output where the host reads it
        # The buffer of each output that shaders write on the device, by its place among the outputs.
        self.staged = {n: port.buffer for n, port in enumerate(plan.outputs) if self._is_staged(port)}
        self._place(Placement.DEVICE, Role.OUTPUT, list(self.staged.values()))
        self._images = self._create_images()
        self.bound = self._bind(self.regions)
        self.lender = self._workspace.lender({n: plan.buffers[buffer].size for n, buffer in self.staged.items()})

    def needs_staging(self, outputs: Sequence[NDArray[Any]]) -> bool:
        """Whether any of one run's outputs is large enough to be copied from the device."""
        return any(outputs[number].nbytes > _LARGEST_DIRECT_OUTPUT for number in self.staged)

    def _is_staged(self, port: Port) -> bool:
        """A copy is recorded before a size from data is known, so it would have to move all that the bound allows."""
        region, symbols = self.host[port.buffer], atoms(product(port.shape))
        is_measured = any(measure.symbol in symbols for measure in self._plan.measures)
        return not region.is_on_device and region.size > _LARGEST_DIRECT_OUTPUT and not is_measured

    def _bind(self, regions: Mapping[int, Region]) -> BoundDispatches:
        plan = self._plan
        memory: dict[int, Region | Image] = {**regions, **self._images}
        return BoundDispatches(self._scope, plan.dispatches, self._pipelines, memory, plan.pushed, self._max_groups)

    @cached_property
    def bound_to_host(self) -> BoundDispatches:
        """For sizes at which every output is small."""
        return self._bind(self.host)

    @contextmanager
    def _blaming(self, buffers: Collection[int]) -> Iterator[None]:
        """Name the operator that uses the most of `buffers` if the device fails."""
        try:
            yield
        except DeviceError as error:
            dispatches = (*self._plan.setup, *self._plan.dispatches)
            uses = [(item.size, d.label) for d in dispatches for item in d.bindings if item.buffer in buffers]
            raise DeviceError(f"{error}. Its largest user is {max(uses)[1]}" if uses else str(error)) from error

    def _numbers(self, *roles: Role) -> list[int]:
        return [number for number, buffer in enumerate(self._plan.buffers) if buffer.role in roles]

    def _place(self, placement: Placement, role: Role, numbers: Sequence[int] | None = None) -> Sequence[Region]:
        buffers, numbers = self._plan.buffers, self._numbers(role) if numbers is None else numbers
        with self._blaming(numbers):
            sizes: dict[Hashable, int] = {(role, n): buffers[number].size for n, number in enumerate(numbers)}
            regions = self._workspace.regions(placement, sizes)
        self.regions.update(zip(numbers, regions))
        return regions

    def _create_images(self) -> dict[int, Image]:
        numbers = self._numbers(Role.IMAGE)
        with self._blaming(numbers):
            images = create_images(self._scope, [self._plan.buffers[number].image for number in numbers])
        if images:
            with Scope(self._scope.device) as temporary:
                recording = Recording(temporary)
                recording.prepare_images(images)
                recording.finish()
                recording.run(DEFAULT_TIMEOUT)
        return dict(zip(numbers, images))

    def _load(self, weights: Weights, builder: PipelineBuilder, progress: Progress | None) -> None:
        """Build the pipelines while the weights travel, and then pack those, unless an earlier plan has."""
        plan = self._plan
        lasting = {binding.buffer for dispatch in plan.dispatches for binding in dispatch.bindings}
        lasting.intersection_update(self._numbers(Role.WEIGHT, Role.PACKED, Role.STATE))
        is_packed = all(
            plan.buffers[number] in weights for number in lasting if plan.buffers[number].role == Role.PACKED
        )
        setup = () if is_packed else plan.setup
        numbers = sorted(lasting) if is_packed else self._numbers(Role.WEIGHT, Role.PACKED, Role.STATE)
        labels = {choice.shader: item.label for item in (*setup, *plan.dispatches) for choice in item.choices}
        with Scope(self._scope.device) as temporary:
            with (
                builder.building(plan.shaders, plan.pushed_count, labels, progress) as self._pipelines,
                self._blaming(set(numbers)),
            ):
                buffers = [plan.buffers[number] for number in numbers]
                placed = weights.place(buffers, {plan.buffers[number] for number in lasting}, temporary)
            self.regions.update({number: placed[plan.buffers[number]] for number in numbers})
            bound = BoundDispatches(temporary, setup, self._pipelines, self.regions, plan.pushed, self._max_groups)
            script = Script(temporary, map(Turn, range(len(setup))), partial(bound.record, {}))
            script.ending.finish()
            self.fault.clear()
            try:
                script.ending.run(DEFAULT_TIMEOUT)
            except DeviceError as error:
                raise naming_the_longest(error, setup or plan.dispatches) from error
        if message := self.fault.message():
            raise InputError(message)
        weights.keep({plan.buffers[number]: self.regions[number] for number in lasting})
