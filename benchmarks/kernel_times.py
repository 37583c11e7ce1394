"""Times each variant of the kernels that compete, inside whole models, as the data for `fit_costs.py`.

python benchmarks/kernel_times.py [WORKLOAD ...]
"""

import argparse
import csv
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from measuring import SPAWN

from vkdelegate.compiler.cases import SizeCase, cases_of
from vkdelegate.compiler.ir.primitives import Attention, Matmul
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, MatmulProblem, attention_problem, matmul_problem
from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.selection import Chooser, signature
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime.execution.arguments import solve_sizes
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.partition import fits
from vkdelegate.runtime.execution.timing import time_dispatches
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.dtypes import FLOATS, NUMPY_DTYPES
from vkdelegate.serialization.graph import Graph, Value, WeightData
from vkdelegate.serialization.plan import Dispatch, Plan, Shader, decode_plans, encode_plans
from vkdelegate.serialization.substitution import substituted
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.discovery import find_toolchain
from vkdelegate.shaders.variants import Variant
from vkdelegate.tools.arrays import made_up_inputs
from vkdelegate.tools.tuning import teams_of
from vkdelegate.tools.workbench import open_bench

DATA = Path(__file__).with_name("kernel_times")
CONTEXT = 8192
POSITIONS = (256, 4096)
SECONDS = 0.08  # for all variants at one size
WARM_UP_SECONDS = 0.5  # an idle GPU is slow to raise its clock
HOPELESS = 4  # a variant that the present prices put this many times above the best is not timed
DECODER_LAYERS, DECODER_VOCABULARY = 4, 16384  # quicker to export, and 1B still outgrows any cache


@dataclass(frozen=True)
class Workload:
    model: str  # a case of models.py, or a shape of decoders.py
    sizes: tuple[tuple[int, ...], ...] = ((),)  # the leading sizes of its input
    precision: str = "fp16"
    recipe: str | None = None
    has_matrix_units: bool = True


TEXTS = (*((1, length) for length in (2, 4, 16, 37, 64, 128, 200, 512)), (4, 128), (8, 100), (8, 256), (32, 128))
BATCHES = ((1,), (2,), (5,), (16,))
TOKENS = ((1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (1, 48), (1, 128), (1, 512))
WORKLOADS = {
    "resnet50": Workload("resnet50", BATCHES),
    "mobilenet_v2": Workload("mobilenet_v2", ((1,), (4,))),
    "resnet50_fp32": Workload("resnet50", ((1,), (8,)), "fp32"),
    "resnet50_fast": Workload("resnet50", ((1,), (16,)), "fp16-fast", has_matrix_units=False),
    "bert_base_fast": Workload(
        "bert_base", ((1, 37), (1, 128), (8, 100), (32, 128)), "fp16-fast", has_matrix_units=False
    ),
    "bert_base": Workload("bert_base", TEXTS),
    "minilm": Workload("minilm", TEXTS),
    "bert_base_fp32": Workload("bert_base", TEXTS[:-2], "fp32"),
    "vit_b16": Workload("vit_b16"),
    "whisper_tiny_enc": Workload("whisper_tiny_enc"),
    "smollm2": Workload("smollm2_135m", TOKENS),
    "llama": Workload("llama_1b", TOKENS),
    "llama_int8": Workload("llama_1b", TOKENS, recipe="int8"),
    "llama_int4": Workload("llama_1b", TOKENS, recipe="int4"),
    "llama_3b_int4": Workload("llama_3b", TOKENS[:1], recipe="int4"),
    "smollm2_int8": Workload("smollm2_135m", TOKENS[:1], recipe="int8"),
    "smollm2_int4": Workload("smollm2_135m", TOKENS[:1], recipe="int4"),
    "llama_plain": Workload("llama_1b", TOKENS[3:], has_matrix_units=False),
    "llama_int4_plain": Workload("llama_1b", TOKENS[3:], recipe="int4", has_matrix_units=False),
}

Problem = MatmulProblem | AttentionProblem
Timing = tuple[Problem, str, float]


@dataclass(frozen=True)
class Run:
    inputs: list[Array]
    teams: list[range]  # the dispatches to time, which include whatever runs between the competing ones
    contestants: dict[range, tuple[Problem, str]]


@dataclass(frozen=True)
class Contest:
    plan: bytes  # a whole model, again and again, each time with another variant
    runs: list[Run]


def export(workload: Workload) -> Graph:
    """Without its weights: each key says how to make one up."""
    import decoders  # these need torch, which the other steps would wait for
    import models

    from vkdelegate.backend.decoder import capture_decoder
    from vkdelegate.backend.direct import decompose, direct_graph
    from vkdelegate.backend.exporter import capture
    from vkdelegate.backend.quantizer import quantize_program
    from vkdelegate.backend.settings import Settings

    if workload.model in decoders.SHAPES:
        model = decoders.build(workload.model, num_hidden_layers=DECODER_LAYERS, vocab_size=DECODER_VOCABULARY)
        program = capture_decoder(model, CONTEXT, TOKENS[-1][1], workload.precision)
    else:
        bounds = list(map(max, zip(*workload.sizes)))
        model, example = models.build(f"{workload.model}@{2 if max(bounds[:1], default=1) > 1 else 1}")
        program = capture(model, (example,), None, models.dynamic_up_to(bounds))
    if workload.recipe:
        quantize_program(program, workload.recipe)
    direct = direct_graph(decompose(program), Settings(workload.precision))
    numbers = {key: number for number, key in enumerate(direct.weights)}

    def described(value: Value) -> WeightData | None:
        data = value.data
        return data and replace(data, key=f"{numbers[data.key]}:{len(direct.weights[data.key])}:{data.dtype}")

    return substituted(direct.graph, new_data=described)


def made_up_weight(key: str) -> memoryview:
    """Small random floats, random codes, and 0 for any other integer, which may be an index."""
    _, size, dtype = key.split(":")
    generator, count = np.random.default_rng(0), 1 << 16
    if dtype in FLOATS:
        pattern = generator.normal(0, 0.02, count).astype(NUMPY_DTYPES[dtype]).view(np.uint8)
    else:
        pattern = generator.integers(256 if dtype in ("int4", "int8") else 1, size=count, dtype=np.uint8)
    return np.resize(pattern, int(size)).data


def _inputs(workload: Workload, largest: list[Array]) -> Iterator[list[Array]]:
    """A decoder's second input is its position."""
    for sizes in workload.sizes:
        first = largest[0][tuple(map(slice, sizes))].copy()
        yield from ([[first, largest[1] + position] for position in POSITIONS] if largest[1:] else [[first]])


def _problem(job: Job, inputs: list[Array]) -> Problem:
    if isinstance(job.kernel.primitive, Matmul):
        return matmul_problem(job)
    problem = attention_problem(job)
    return replace(problem, keys=int(inputs[1][0]) + (problem.queries + 1) // 2) if inputs[1:] else problem


def _hopeful(job: Job) -> list[Variant]:
    """With the register tiles where no matrix units compete. They lose here, but other GPUs need their prices."""
    costs = candidates(job)
    wanted = () if any(variant.template == "matmul_cooperative" for variant in costs) else ("matmul_register",)
    limit = HOPELESS * min(costs.values())
    cheap = (variant for variant, cost in costs.items() if cost < limit or variant.template in wanted)
    return [variant for variant in cheap if dict(variant.choices).get("shuffle", True)]


def _trying(variant: Variant, signatures: set[str]) -> Chooser:
    """It may not be ranked at the plan's largest size, but it is right at any."""
    return lambda job, ranked: variant if signature(job) in signatures else ranked[0]


def _one_after_another(plans: list[Plan]) -> Plan:
    """They differ only in their shaders."""
    numbers: dict[Shader, int] = {}

    def renumbered(dispatch: Dispatch, plan: Plan) -> Dispatch:
        return replace(dispatch, shader=numbers.setdefault(plan.shaders[dispatch.shader], len(numbers)))

    setup = tuple(renumbered(dispatch, plans[0]) for dispatch in plans[0].setup)
    dispatches = tuple(renumbered(dispatch, plan) for plan in plans for dispatch in plan.dispatches)
    return replace(plans[0], setup=setup, dispatches=dispatches, shaders=tuple(numbers))


def _contest(case: SizeCase, all_inputs: list[list[Array]], target: Target) -> Contest:
    planner = Planner(replace(case, sizes=replace(case.sizes, samples=case.sizes.samples[-1:])), target)
    teams = teams_of(planner)
    competing = {team: job for team, job in teams.items() if isinstance(job.kernel.primitive, Matmul | Attention)}
    entries: dict[Variant, dict[int, dict[range, Problem]]] = defaultdict(lambda: defaultdict(dict))
    for (run, inputs), (team, job) in itertools.product(enumerate(all_inputs), competing.items()):
        sized = replace(job, sample=solve_sizes(case.header.inputs, inputs), share=1 / len(team))
        for variant in _hopeful(sized):
            entries[variant][run][team] = _problem(sized, inputs)

    toolchain, plans, runs = find_toolchain(target, None), [], [Run(inputs, [], {}) for inputs in all_inputs]
    for variant, by_run in entries.items():
        signatures = {signature(competing[team]) for problems in by_run.values() for team in problems}
        first = sum(len(plan.dispatches) for plan in plans)
        plans.append(planner.plan(toolchain, choose=_trying(variant, signatures)))
        moved = {team: range(first + team.start, first + team.stop) for team in teams}
        for run, problems in by_run.items():
            runs[run].teams.extend(moved.values())
            runs[run].contestants.update({moved[team]: (problem, str(variant)) for team, problem in problems.items()})
    return Contest(encode_plans([_one_after_another(plans)]), runs)


def contests(workload: Workload, target: Target) -> list[Contest]:
    """One for each plan that the workload's sizes use."""
    target = target if workload.has_matrix_units else target.without("cooperative_matrix")
    cases = cases_of(export(workload), target)
    by_case = defaultdict(list)
    for inputs in _inputs(workload, made_up_inputs(cases[-1].header.inputs)):
        by_case[next(number for number, case in enumerate(cases) if fits(case.header, inputs))].append(inputs)
    return [_contest(cases[number], all_inputs, target) for number, all_inputs in by_case.items()]


def timings_of(contests: list[Contest]) -> Iterator[Timing]:
    with open_bench(made_up_weight, Options()) as bench:
        for contest in contests:
            executable = bench.load(decode_plans(contest.plan)[0])
            time_dispatches(executable, contest.runs[0].inputs, WARM_UP_SECONDS, contest.runs[0].teams)
            for run in contest.runs:
                times = dict(zip(run.teams, time_dispatches(executable, run.inputs, SECONDS, run.teams)))
                yield from ((problem, variant, times[team]) for team, (problem, variant) in run.contestants.items())


def write(name: str, timings: list[Timing], folder: Path) -> None:
    """A row for each problem, with the nanoseconds of each variant in a column."""
    for kind, suffix in ((MatmulProblem, "matmul"), (AttentionProblem, "attention")):
        rows: dict[Problem, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for problem, variant, seconds in timings:
            if isinstance(problem, kind):
                rows[problem][variant].append(seconds * 1e9)
        if rows:
            with (folder / f"{name}.{suffix}.csv").open("w", newline="") as file:
                variants = sorted({variant for times in rows.values() for variant in times})
                table = csv.DictWriter(file, [*asdict(next(iter(rows))), *variants], lineterminator="\n")
                table.writeheader()
                for problem, times in rows.items():
                    table.writerow(
                        asdict(problem) | {name: round(statistics.median(own)) for name, own in times.items()}
                    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--output", type=Path, default=DATA, help="the folder for the tables")
    options, target = parser.parse_args(), open_device().adapter.target
    options.output.mkdir(exist_ok=True)
    with ProcessPoolExecutor(mp_context=SPAWN) as pool:
        names = {pool.submit(contests, WORKLOADS[name], target): name for name in options.workloads}
        for done in as_completed(names):
            write(names[done], list(timings_of(done.result())), options.output)
            print(f"Timed {names[done]}", flush=True)


if __name__ == "__main__":
    main()
