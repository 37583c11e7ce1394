"""Times every kernel's candidates inside its own model, where caches are as a real run leaves them."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from vkdelegate.compiler.cases import SizeCase
from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.selection import signature, tuned
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime.execution.executable import Array, Executable
from vkdelegate.runtime.execution.timing import time_dispatches, time_whole_plan
from vkdelegate.serialization.tuning import Winners
from vkdelegate.shaders.toolchain import Progress
from vkdelegate.tools.arrays import made_up_inputs
from vkdelegate.tools.workbench import Workbench, distance

_CLEAR_WIN = 0.97  # a smaller gain is within the noise
# Candidates add in different orders, and a deep model magnifies that. A wrong kernel is off by far more.
_AGREEMENT = {"fp32": 1e-3, "fp16": 5e-2, "fp16-fast": 5e-2}


@dataclass(frozen=True)
class Tuning:
    timings: dict[str, dict[str, float]]  # seconds by signature and variant, the default first
    rejected: list[tuple[str, str]]  # signatures and variants that gave a different result
    winners: Winners
    seconds_before: float
    seconds_after: float


def teams_of(planner: Planner) -> dict[range, Job]:
    """The numbers of alike dispatches that run side by side, such as those of Q, K and V, and the last one's job."""
    alike = [list(jobs) for wave in planner.waves for _, jobs in itertools.groupby(planner.jobs([wave]), signature)]
    ends = itertools.accumulate(map(len, alike))
    return {range(end - len(jobs), end): jobs[-1] for jobs, end in zip(alike, ends)}


class Tuner:
    def __init__(self, bench: Workbench, case: SizeCase) -> None:
        """It tunes at the largest sample of the case."""
        self._bench, self._planner, graph = bench, Planner(case, bench.target), case.graph
        self._inputs = made_up_inputs(case.header.inputs, case.sizes.samples[-1])
        self._teams = teams_of(self._planner)
        self._signatures = list(map(signature, self._teams.values()))
        examples = dict(zip(self._signatures, self._teams.values()))
        self._candidates = {n: list(map(str, candidates(job))) for n, job in examples.items()}
        is_quantized = any(value.dtype in ("int8", "uint8") for node in graph.nodes for value in node.results)
        self._tolerance = _AGREEMENT["fp16" if is_quantized else graph.precision]
        self._default = self._build({})
        self._expected = self._results(self._default)

    def _build(self, choices: Winners) -> Executable:
        return self._bench.executable(self._planner, tuned(choices))

    def _results(self, executable: Executable) -> list[Array]:
        self._bench.session.weights.state.reset()
        return list(map(np.array, executable.run(self._inputs)))

    def _agrees(self, executable: Executable) -> bool:
        pairs = zip(self._results(executable), self._expected)
        return all(distance(result, expected) <= self._tolerance for result, expected in pairs)

    def _culprits(self, choices: Winners) -> list[str]:
        """Among choices that together give a different result."""
        if len(choices) <= 1:
            return list(choices)
        halves = (dict(list(choices.items())[start::2]) for start in (0, 1))
        return [name for half in halves if not self._agrees(self._build(half)) for name in self._culprits(half)]

    def tune(self, most: int | None, seconds: float, progress: Progress) -> Tuning:
        """One plan tries the candidate of one rank in every kernel, so there are only as many plans as ranks."""
        ranks = min(max(map(len, self._candidates.values()), default=1), most or 1 << 30)
        trials: list[tuple[Executable, Winners]] = [(self._default, {n: own[0] for n, own in self._candidates.items()})]
        rejected = []
        for rank in range(1, ranks):
            progress("Trying candidates", rank, ranks)
            choices = {name: own[rank] for name, own in self._candidates.items() if rank < len(own)}
            executable = self._build(choices)
            if not self._agrees(executable):
                rejected += [(name, choices.pop(name)) for name in self._culprits(choices)]
            trials.append((executable, choices))

        # Back to back, because a GPU lowers its clock severalfold in a pause.
        time_whole_plan(self._default, self._inputs, 2 * seconds)
        passes = [
            [time_dispatches(plan, self._inputs, seconds / 8, [*self._teams]) for plan, _ in trials] for _ in range(2)
        ]
        timings: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for (_, tried), times in zip(trials, np.min(passes, axis=0)):
            for name, spent in zip(self._signatures, times):
                if name in tried:
                    timings[name][tried[name]] += float(spent)
        fastest = {name: min(own, key=own.__getitem__) for name, own in timings.items()}
        winners = {
            n: best for n, best in fastest.items() if timings[n][best] < _CLEAR_WIN * timings[n][self._candidates[n][0]]
        }

        final = self._build(winners)
        is_right = self._agrees(final)
        time_whole_plan(final, self._inputs, 2 * seconds)
        before, after = np.min(
            [[time_whole_plan(e, self._inputs, seconds / 2) for e in (self._default, final)] for _ in range(2)], 0
        )
        if not is_right or after >= before:
            winners, after = {}, before
        return Tuning(
            {name: dict(own) for name, own in timings.items()}, rejected, winners, float(before), float(after)
        )
