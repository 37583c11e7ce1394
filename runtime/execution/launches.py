"""Records a plan's dispatches at one size, in slices that respect the device's grid limit and its watchdog."""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.descriptors import Bound, create_descriptor_sets
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.runtime.vulkan.pipelines import Pipeline
from vkdelegate.serialization.plan import Dispatch, Loop, Range
from vkdelegate.serialization.symbolic import Atom, Dim, Symbol, evaluate, upper


class SizedDispatch(NamedTuple):
    shader: int
    groups: int
    share: float  # of the work that it has at the upper bounds


def launches_at(dispatches: Iterable[Dispatch], sizes: Mapping[Atom, int]) -> list[SizedDispatch]:
    @cache  # the layers of a model repeat them
    def size_of(size: Dim) -> int:
        return evaluate(size, sizes)

    def launch(dispatch: Dispatch) -> SizedDispatch:
        choice = dispatch.choice_at(size_of)
        groups = max(size_of(choice.groups), 0)
        return SizedDispatch(choice.shader, groups, groups / max(upper(choice.groups), 1))

    return list(map(launch, dispatches))


class Turn(NamedTuple):
    """A dispatch at one step of each loop that it is in."""

    number: int
    steps: tuple[int, ...] = ()


class Repetition(NamedTuple):
    """Turns that are taken again while they leave the report buffer `flag` other than 0."""

    flag: int
    turns: "tuple[Turn | Repetition, ...]"


def unrolled(
    numbers: range, loops: Sequence[Loop], sizes: Mapping[Atom, int], steps: tuple[int, ...] = ()
) -> Iterator[Turn | Repetition]:
    """The turns of the dispatches with these `numbers`, among which are the `loops`."""
    position = numbers.start
    for place, loop in enumerate(loops):
        if loop.first >= position:
            yield from (Turn(number, steps) for number in range(position, loop.first))
            body, inner = range(loop.first, loop.end), [x for x in loops[place + 1 :] if x.first < loop.end]
            own_steps = range(evaluate(loop.steps, sizes))
            turns = (turn for step in own_steps for turn in unrolled(body, inner, sizes, (*steps, step)))
            yield from turns if loop.flag is None else [Repetition(loop.flag, tuple(turns))]
            position = loop.end
    yield from (Turn(number, steps) for number in range(position, numbers.stop))


def once(turns: Iterable[Turn | Repetition]) -> Iterator[Turn]:
    for turn in turns:
        yield from once(turn.turns) if isinstance(turn, Repetition) else [turn]


class BoundDispatches:
    """Dispatches with their pipelines and descriptor sets, which are the same at every size."""

    def __init__(
        self,
        scope: Scope,
        dispatches: Sequence[Dispatch],
        pipelines: Sequence[Pipeline],
        memory: Mapping[int, Region | Image],
        pushed: Sequence[Symbol],
        max_groups: int,
    ) -> None:
        def bound(item: Range) -> Bound:
            place = memory[item.buffer]
            return place if isinstance(place, Image) else place.part(item.offset, item.size)

        self._dispatches, self._pipelines, self._pushed, self._max_groups = dispatches, pipelines, pushed, max_groups
        contents = [list(map(bound, dispatch.bindings)) for dispatch in dispatches]
        self._sets = create_descriptor_sets(scope, [pipelines[dispatch.shader] for dispatch in dispatches], contents)
        self._budget = scope.device.adapter.work_per_submission

    def record(
        self, sizes: Mapping[Atom, int], recording: Recording, turns: Sequence[Turn], with_barriers: bool = True
    ) -> None:
        pushed = [evaluate(symbol.expr, sizes) for symbol in self._pushed]
        numbers = {turn.number for turn in turns}
        launches = dict(zip(numbers, launches_at(map(self._dispatches.__getitem__, numbers), sizes)))
        for number, steps in turns:
            dispatch, launch = self._dispatches[number], launches[number]
            if dispatch.barrier and with_barriers:
                recording.barrier()
            work = dispatch.work * launch.share
            slices = max(math.ceil(work / self._budget), math.ceil(launch.groups / self._max_groups), 1)
            step = max(math.ceil(launch.groups / slices), 1)
            for first in range(0, launch.groups, step):
                recording.make_room(work / slices)
                constants = struct.pack(f"{1 + len(pushed) + len(steps)}i", first, *pushed, *steps)
                recording.bind(self._pipelines[launch.shader], self._sets[number], constants)
                recording.dispatch((min(step, launch.groups - first), 1, 1))
