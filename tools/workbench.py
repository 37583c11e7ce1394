"""Runs graphs that are in memory, for the tools that test and time them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from vkdelegate.compiler.cases import SizeCase, cases_of, whole_range
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.selection import Chooser, best_guess
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime.execution.executable import Array, Executable
from vkdelegate.runtime.execution.partition import fits
from vkdelegate.runtime.execution.workspace import Workspace
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.session import Session
from vkdelegate.runtime.vulkan.pipelines import PipelineBuilder
from vkdelegate.serialization.graph import Graph
from vkdelegate.serialization.plan import Plan
from vkdelegate.shaders.discovery import find_toolchain, warn_of_loss
from vkdelegate.shaders.variants import Variant

TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3}


class Workbench:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.toolchain = find_toolchain(session.target, session.options.compiler)
        warn_of_loss(self.toolchain, session.target)
        self.target = self.toolchain.restrict(session.target)

    def case_for(self, graph: Graph, inputs: Sequence[Array]) -> SizeCase:
        """The one whose plan a loaded program would run on these inputs."""
        *special, general = cases_of(graph, self.target)
        return next((case for case in special if fits(case.header, inputs)), general)

    def planner(self, graph: Graph) -> Planner:
        return Planner(whole_range(graph, self.target), self.target)

    def executable(self, planner: Planner, choose: Chooser = best_guess) -> Executable:
        return self.load(planner.plan(self.toolchain, self.session.options.progress, choose))

    def load(self, plan: Plan) -> Executable:
        weights = self.session.weights
        with closing(PipelineBuilder(weights.scope)) as builder:
            return Executable(plan, weights, self.target, self.session.options, Workspace(weights.scope), builder)


@contextmanager
def open_bench(read_weight: Callable[[str], memoryview], options: Options) -> Iterator[Workbench]:
    session = Session(read_weight, options)
    try:
        yield Workbench(session)
    finally:
        session.close()


def forcing(variant: Variant) -> Chooser:
    def choose(job: Job, candidates: Sequence[Variant]) -> Variant:
        return variant if variant in candidates and not job.kernel.root.is_constant else candidates[0]

    return choose


def distance(result: Array, expected: Any) -> float:
    """The relative L2 error, or more if a single element is far off. Infinite if NaNs or infinities differ."""
    wanted = np.asarray(expected)
    if result.shape != wanted.shape:
        return np.inf
    if wanted.dtype.kind in "biu":
        return 0.0 if np.array_equal(result, wanted) else np.inf
    got, wanted = (x.astype(np.promote_types(x.dtype, np.float64)).ravel() for x in (result, wanted))
    is_finite = np.isfinite(wanted)
    if not np.array_equal(got[~is_finite], wanted[~is_finite], equal_nan=True) or not np.isfinite(got[is_finite]).all():
        return np.inf
    errors, sizes = np.abs(got[is_finite] - wanted[is_finite]), np.abs(wanted[is_finite])
    if not errors.any():
        return 0.0
    overall = float(np.linalg.norm(errors)) / max(float(np.linalg.norm(sizes)), 1e-30)
    worst = float(errors.max()) / max(float(sizes.max()), 1e-30)
    return max(overall, worst / 4)
