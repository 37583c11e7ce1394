"""One delegate call, compiled."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from vkdelegate.runtime.execution.arguments import REMEMBERED_SHAPES, as_input, shape_key, solve_sizes
from vkdelegate.runtime.execution.executable import Array, Executable, Finish
from vkdelegate.runtime.execution.weights import Weights
from vkdelegate.runtime.execution.workspace import Workspace
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.pipelines import PipelineBuilder
from vkdelegate.serialization.errors import FormatError, InputError, ToolchainError, UnsupportedError
from vkdelegate.serialization.plan import Case, Plan, ShaderListener
from vkdelegate.serialization.symbolic import evaluate
from vkdelegate.serialization.target import Target

_log = logging.getLogger("vkdelegate")


class Plans(Protocol):
    """The last is right for every size but 0. A plan may be made only when it is asked for."""

    @property
    def cases(self) -> Sequence[Case]: ...

    def plan(self, number: int, listener: ShaderListener | None = None) -> Plan: ...


class ReadyPlans:
    def __init__(self, plans: Sequence[Plan]) -> None:
        self.plans, self.cases = plans, [plan.case for plan in plans]

    def plan(self, number: int, listener: ShaderListener | None = None) -> Plan:
        return self.plans[number]


def fits(case: Case, arrays: Sequence[Array]) -> bool:
    try:
        sizes = solve_sizes(case.inputs, arrays)
    except InputError:
        return False
    return all(evaluate(margin, sizes) >= 0 for margin in case.guard)


class Partition:
    """The last plan and those for named sizes are loaded at once, and any other by the first run that fits it."""

    def __init__(self, plans: Plans, weights: Weights, target: Target, options: Options) -> None:
        self._plans, self._scope, workspace = plans, weights.scope, Workspace(weights.scope)
        self._executable = partial(Executable, weights=weights, target=target, options=options, workspace=workspace)
        self.general = self._load(len(plans.cases) - 1)
        self._special: dict[int, Executable] = {}
        self._by_shapes: dict[tuple[Any, ...], Executable] = {}
        self.inputs, self.outputs = self.general.plan.inputs, self.general.plan.outputs
        self.input_count, self.output_count = len(self.inputs), len(self.outputs)
        self.observer: Callable[[Executable, Sequence[Any]], None] | None = None
        for number in (number for number, case in enumerate(plans.cases) if case.is_named):
            self._loaded(number)

    def run(self, given: Sequence[Any], on_device: bool = False) -> list[Any]:
        """Outputs on the host may be the device's own memory, which lasts only until the next run."""
        executable, given = self._chosen(given)
        return executable.run(given, on_device)

    def start(self, given: Sequence[Any]) -> Finish:
        executable, given = self._chosen(given)
        return executable.start(given)

    def _chosen(self, given: Sequence[Any]) -> tuple[Executable, Sequence[Any]]:
        executable = self.general
        if len(self._plans.cases) > 1:
            given = [as_input(item, port) for item, port in zip(given, self.inputs, strict=True)]
            executable = self.executable_for(given)
        if self.observer:
            self.observer(executable, given)
        return executable, given

    def executable_for(self, arrays: Sequence[Array]) -> Executable:
        key = shape_key(self.inputs, arrays)
        if key not in self._by_shapes:
            if len(self._by_shapes) == REMEMBERED_SHAPES:
                self._by_shapes.clear()
            number = next((n for n, case in enumerate(self._plans.cases[:-1]) if fits(case, arrays)), None)
            self._by_shapes[key] = self.general if number is None else self._loaded(number)
        return self._by_shapes[key]

    def _load(self, number: int) -> Executable:
        with closing(PipelineBuilder(self._scope)) as builder:
            return self._executable(self._plans.plan(number, builder.begin), builder=builder)

    def _loaded(self, number: int) -> Executable:
        if number not in self._special:
            try:
                self._special[number] = self._load(number)
            except (FormatError, ToolchainError, UnsupportedError) as error:
                _log.warning("Some sizes will run on the plan for the largest, since theirs cannot be made: %s", error)
                self._special[number] = self.general
        return self._special[number]
