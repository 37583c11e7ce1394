"""One plan on one device: recorded once for each size, and replayed for each run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.arguments import REMEMBERED_SHAPES, as_input, check_conditions, shape_key, solve_sizes
from vkdelegate.runtime.execution.courier import Courier, trimmed
from vkdelegate.runtime.execution.device_arrays import DeviceArray
from vkdelegate.runtime.execution.launches import Repetition, Turn, once, unrolled
from vkdelegate.runtime.execution.loaded_plan import LoadedPlan, naming_the_longest
from vkdelegate.runtime.execution.loans import Landing
from vkdelegate.runtime.execution.script import Script
from vkdelegate.runtime.execution.transfers import copy_on_host
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.execution.workspace import Workspace
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.runtime.vulkan.pipelines import PipelineBuilder
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.errors import DeviceError, InputError
from vkdelegate.serialization.plan import Plan, Port
from vkdelegate.serialization.symbolic import Atom, atoms, evaluate, replace, upper
from vkdelegate.serialization.target import Target

Array = NDArray[Any]

Finish = Callable[[], list[Array]]
Recorder = Callable[[Recording, range | None], None]


class _Destination(IntEnum):
    """Where a run's large outputs go, if not to a landing. A plain enum would be slow to hash."""

    HOST = auto()
    DEVICE = auto()


@dataclass(frozen=True)
class _Sizing:
    """Everything that follows from the shapes of a run's inputs."""

    sizes: Mapping[Atom, int]
    symbols: Array
    inputs: list[Array]
    outputs: list[Array]  # with room for the most that a size from data allows
    is_staged: bool
    recordings: "_Recordings"


@dataclass(frozen=True)
class _Recordings:
    """Those for one value of each pushed symbol, by where their large outputs go."""

    scope: Scope
    by_destination: dict[Landing | _Destination, Script]


class Executable:
    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        target: Target,
        options: Options,
        workspace: Workspace,
        builder: PipelineBuilder,
    ) -> None:
        """`builder` may have begun the plan's pipelines."""
        self.plan, self.scope = plan, weights.scope
        self._timeout, self._state = options.timeout, weights.state
        self._loaded = LoadedPlan(plan, weights, target, workspace, builder, options.progress)

        # A recording depends on the sizes that shape a grid or an output, and not on a mere position.
        shapes = (
            *(choice.groups for d in plan.dispatches for choice in d.choices),
            *(s for p in plan.outputs for s in p.shape),
            *(loop.steps for loop in plan.loops),
        )
        shaping = {*plan.pushed, *(atom for size in shapes for atom in atoms(size))}
        self._shaping = [symbol for symbol in plan.symbols if symbol in shaping]
        self._sizings: dict[tuple[Any, ...], _Sizing] = {}
        self._recordings: dict[tuple[int, ...], _Recordings] = {}
        self.scope.on_close(self._forget_recordings)

    def run(self, given: Sequence[Any], on_device: bool = False) -> list[Any]:
        """Outputs on the host may be the device's own memory, which lasts until the next run. `claim` keeps one."""
        try:
            return self._run_for_device(given) if on_device else self._start_for_host(given)()
        except BaseException as error:
            self.scope.device.abandon_work_after(error)
            raise

    def start(self, given: Sequence[Any]) -> Finish:
        """The first half of `run`. The caller must call the second, or else have the device abandon the work."""
        return partial(self.run, given) if self.plan.loops or self.plan.changes_state else self._start_for_host(given)

    def feed(self, given: Sequence[Any], sequel: Callable[[Region], Recording]) -> None:
        """A run whose first output goes only to the recording that `sequel` gives for it."""
        try:
            sizing, before = self._write_inputs(given)
            after = sequel(self.region_of(self.plan.outputs[0]))
            self._end(self._begin(sizing, _Destination.DEVICE, before, after))
        except BaseException as error:
            self.scope.device.abandon_work_after(error)
            raise

    def region_of(self, port: Port) -> Region:
        return self._loaded.regions[port.buffer]

    def _start_for_host(self, given: Sequence[Any]) -> Finish:
        sizing, before = self._write_inputs(given)
        landing = self._loaded.lender.free_landing() if sizing.is_staged else None
        script = self._begin(sizing, landing or _Destination.HOST, before)
        # The arrays are made while the device works, unless their sizes come from it.
        outputs = None if self.plan.measures else self._outputs_on_host(sizing, landing)

        def finish() -> list[Array]:
            self._end(script)
            return outputs or self._outputs_on_host(sizing, landing)

        return finish

    def _run_for_device(self, given: Sequence[Any]) -> list[DeviceArray]:
        sizing, before = self._write_inputs(given)
        after, arrays = self._courier.fetch(sizing.outputs)
        self._end(self._begin(sizing, _Destination.DEVICE, before, after))
        return list(map(trimmed, arrays, self._measured_outputs(sizing))) if self.plan.measures else arrays

    def _begin(
        self,
        sizing: _Sizing,
        destination: Landing | _Destination,
        before: Recording | None,
        after: Recording | None = None,
    ) -> Script:
        """A run with loops, which may take several recordings, ends here too."""
        script = sizing.recordings.by_destination.get(destination) or self._record_run(sizing, destination)
        self._state.version += self.plan.changes_state
        self._loaded.fault.clear()
        try:
            if self.plan.loops:
                if before:
                    before.run(self._timeout)
                script.run(self._timeout, self._loaded.reports, self._loaded.fault)
                if after:
                    after.run(self._timeout)
            else:
                script.ending.start(before, after)
        except DeviceError as error:
            raise naming_the_longest(error, self.plan.dispatches) from error
        return script

    def _end(self, script: Script) -> None:
        try:
            if not self.plan.loops:
                script.ending.wait(self._timeout)
        except DeviceError as error:
            raise naming_the_longest(error, self.plan.dispatches) from error
        if message := self._loaded.fault.message():
            if self._loaded.fault.has_spared_state():
                self._state.version -= self.plan.changes_state
            raise InputError(message)

    def _outputs_on_host(self, sizing: _Sizing, landing: Landing | None) -> list[Array]:
        outputs = self._measured_outputs(sizing) if self.plan.measures else sizing.outputs
        return landing.lend(outputs) if landing else outputs

    @cached_property
    def _courier(self) -> Courier:
        inputs, outputs = (list(map(self.region_of, ports)) for ports in (self.plan.inputs, self.plan.outputs))
        return Courier(self.scope, inputs, outputs)

    def _measured_outputs(self, sizing: _Sizing) -> list[Array]:
        sizes = dict(sizing.sizes)
        sizes.update((symbol, int(self._loaded.reports[buffer][0])) for symbol, buffer in self.plan.measures)
        return [self.view(port, sizes) for port in self.plan.outputs]

    def view(self, port: Port, sizes: Mapping[Atom, int]) -> Array:
        """A size that depends on what `sizes` lacks is at its upper bound."""
        shape = [upper(replace(size, sizes.get)) for size in port.shape]
        return np.ndarray(shape, NUMPY_DTYPES[port.dtype], self._loaded.host[port.buffer].host)

    def recorder(self, given: Sequence[Any]) -> Recorder:
        """Readies the device for a run on `given`. The result adds all of its dispatches to a recording, or some.

        A loop that ends by its data takes its steps just once.
        """
        sizes, first_steps = self._write_inputs(given)[0].sizes, (0,) * self.plan.loop_depth

        def record(recording: Recording, numbers: range | None) -> None:
            turns = once(self._turns(sizes)) if numbers is None else (Turn(n, first_steps) for n in numbers)
            self._loaded.bound.record(sizes, recording, list(turns), with_barriers=numbers is None)

        return record

    def _turns(self, sizes: Mapping[Atom, int]) -> Iterator[Turn | Repetition]:
        return unrolled(range(len(self.plan.dispatches)), self.plan.loops, sizes)

    def _record_run(self, sizing: _Sizing, destination: Landing | _Destination) -> Script:
        loaded, is_for_host = self._loaded, destination is not _Destination.DEVICE
        staged = loaded.staged if is_for_host and sizing.is_staged else {}
        bound = loaded.bound_to_host if is_for_host and loaded.staged and not sizing.is_staged else loaded.bound
        script = Script(sizing.recordings.scope, self._turns(sizing.sizes), partial(bound.record, sizing.sizes))
        recording = script.ending
        if staged:
            recording.transfer_barrier()
        for number, buffer in staged.items():
            if size := sizing.outputs[number].nbytes:
                target = destination.regions[number] if isinstance(destination, Landing) else loaded.host[buffer]
                recording.copy(loaded.regions[buffer].part(0, size), target)
        recording.finish()
        sizing.recordings.by_destination[destination] = script
        return script

    def _write_inputs(self, given: Sequence[Any]) -> tuple[_Sizing, Recording | None]:
        """The recording, if there is one, copies those that are device arrays."""
        ports = self.plan.inputs
        arrays = [as_input(item, port) for item, port in zip(given, ports, strict=True)]
        key = shape_key(ports, arrays)
        self.scope.device.settle()
        sizing = self._sizings.get(key) or self._size(key, arrays)
        for region in self._loaded.sizes:
            region.host[:] = sizing.symbols
        has_device_arrays = False
        for target, array in zip(sizing.inputs, arrays):
            if isinstance(array, DeviceArray):
                has_device_arrays = True
            else:
                copy_on_host(target, array)
        return sizing, self._courier.bring(arrays) if has_device_arrays else None

    def _size(self, key: tuple[Any, ...], arrays: Sequence[Array]) -> _Sizing:
        sizes = solve_sizes(self.plan.inputs, arrays)
        assert all(evaluate(margin, sizes) >= 0 for margin in self.plan.guard), "the arena is too small for this run"
        check_conditions(self.plan.conditions, sizes, self.plan.inputs, arrays)
        if len(self._sizings) == REMEMBERED_SHAPES:
            self._sizings.clear()
        shaping = tuple(evaluate(symbol.expr, sizes) for symbol in self._shaping)
        if shaping not in self._recordings:
            if len(self._recordings) == REMEMBERED_SHAPES:
                self._forget_recordings()
            self._recordings[shaping] = _Recordings(Scope(self.scope.device), {})
        symbols = np.array([sizes.get(symbol, 0) for symbol in self.plan.symbols], np.int32).view(np.uint8)
        inputs, outputs = (
            [self.view(port, sizes) for port in ports] for ports in (self.plan.inputs, self.plan.outputs)
        )
        is_staged = self._loaded.needs_staging(outputs)
        self._sizings[key] = _Sizing(sizes, symbols, inputs, outputs, is_staged, self._recordings[shaping])
        return self._sizings[key]

    def _forget_recordings(self) -> None:
        self._sizings.clear()
        while self._recordings:
            self._recordings.popitem()[1].scope.close()
