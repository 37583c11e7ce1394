"""Times each variant of the kernels that compete, inside whole models, as the data for `fit_costs.py`.

python benchmarks/kernel_times.py [WORKLOAD ...]
"""

import argparse
import csv
import itertools
import os
import pickle
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import asdict, dataclass, replace
from multiprocessing import get_context
from multiprocessing.synchronize import Lock
from pathlib import Path

from vkdelegate.compiler.cases import SizeCase, cases_of
from vkdelegate.compiler.ir.primitives import Attention, Matmul
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, MatmulProblem, attention_problem, matmul_problem
from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.selection import signature
from vkdelegate.compiler.planner import Planner
from vkdelegate.runtime.execution.arguments import solve_sizes
from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.partition import fits
from vkdelegate.runtime.execution.timing import time_dispatches
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.graph import decode_graph, encode_graph
from vkdelegate.shaders.variants import Variant
from vkdelegate.tools.arrays import made_up_inputs
from vkdelegate.tools.workbench import Workbench, open_bench

DATA = Path(__file__).with_name("kernel_times")
CONTEXT = 8192
POSITIONS = (256, 4096)
SECONDS = 0.004  # for each plan at each size
WARM_UP_SECONDS = 0.01
HOPELESS = 5  # a variant that the present prices put this many times above the best is not timed
SHARES = 3  # processes that divide a workload's variants between them
DECODER_LAYERS, DECODER_VOCABULARY = 3, 16384  # quicker to export, and 1B still outgrows any cache


@dataclass(frozen=True)
class Workload:
    model: str  # a case of models.py, or a shape of decoders.py
    sizes: tuple[tuple[int, ...], ...] = ((),)  # the leading sizes of its input
    precision: str = "fp16"
    recipe: str | None = None
    has_matrix_units: bool = True


TEXTS = (
    (1, 2),
    (1, 4),
    (1, 16),
    (1, 37),
    (1, 64),
    (1, 128),
    (1, 200),
    (1, 512),
    (4, 128),
    (8, 100),
    (8, 256),
    (32, 128),
)
BATCHES = ((1,), (2,), (5,), (16,))
TOKENS = ((1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (1, 48), (1, 128), (1, 512))
WORKLOADS = {
    "resnet50": Workload("resnet50", BATCHES),
    "mobilenet_v2": Workload("mobilenet_v2", ((1,), (4,))),
    "resnet50_fp32": Workload("resnet50", ((1,), (8,)), "fp32"),
    "bert_base": Workload("bert_base", TEXTS),
    "minilm": Workload("minilm", TEXTS),
    "bert_base_fp32": Workload("bert_base", TEXTS[:-2], "fp32"),
    "vit_b16": Workload("vit_b16"),
    "whisper_tiny_enc": Workload("whisper_tiny_enc"),
    "smollm2": Workload("smollm2_135m", TOKENS),
    "llama": Workload("llama_1b", TOKENS),
    "llama_int8": Workload("llama_1b", TOKENS, recipe="int8"),
    "llama_int4": Workload("llama_1b", TOKENS, recipe="int4"),
    "llama_plain": Workload("llama_1b", TOKENS[3:], has_matrix_units=False),
    "llama_int4_plain": Workload("llama_1b", TOKENS[3:], recipe="int4", has_matrix_units=False),
}

Timing = tuple[MatmulProblem | AttentionProblem, str, float]
_gpu: Lock


def _share_gpu(lock: Lock) -> None:
    global _gpu  # a lock can reach a process only as it starts
    _gpu = lock


def export(name: str, folder: Path) -> None:
    """The only step that needs torch, which the others would wait to import."""
    import decoders
    import models

    from vkdelegate.backend.decoder import capture_decoder
    from vkdelegate.backend.direct import decompose, direct_graph
    from vkdelegate.backend.exporter import capture
    from vkdelegate.backend.quantizer import quantize_program
    from vkdelegate.backend.settings import Settings

    workload = WORKLOADS[name]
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
    weights = {key: bytes(data) for key, data in direct.weights.items()}
    (folder / name).write_bytes(pickle.dumps((encode_graph(direct.graph), weights)))


def _runs(workload: Workload, inputs: list[Array]) -> Iterator[list[Array]]:
    """Parts of the largest inputs. A decoder's second input is its position."""
    for sizes in workload.sizes:
        first = inputs[0][tuple(map(slice, sizes))]
        yield from ([[first, inputs[1] + position] for position in POSITIONS] if inputs[1:] else [[first]])


def _problem(job: Job, inputs: list[Array]) -> MatmulProblem | AttentionProblem:
    if isinstance(job.kernel.primitive, Matmul):
        return matmul_problem(job)
    problem = attention_problem(job)
    return replace(problem, keys=int(inputs[1][0]) + (problem.queries + 1) // 2) if inputs[1:] else problem


def _time_case(bench: Workbench, case: SizeCase, runs: list[list[Array]], share: int) -> Iterator[Timing]:
    """One plan tries a variant in every kernel that can use it. Alike kernels of one wave run side by side."""
    planner = Planner(replace(case, sizes=replace(case.sizes, samples=case.sizes.samples[-1:])), bench.target)
    teams = [list(jobs) for wave in planner.waves for _, jobs in itertools.groupby(planner.jobs([wave]), signature)]
    competing = {n: jobs[0] for n, jobs in enumerate(teams) if isinstance(jobs[0].kernel.primitive, Matmul | Attention)}
    hopeful: dict[Variant, dict[int, dict[int, Job]]] = defaultdict(lambda: defaultdict(dict))
    for (run, inputs), (team, job) in itertools.product(enumerate(runs), competing.items()):
        sized = replace(job, sample=solve_sizes(case.header.inputs, inputs), share=1 / len(teams[team]))
        costs = candidates(sized)
        for variant in (v for v, cost in costs.items() if cost < HOPELESS * min(costs.values())):
            if dict(variant.choices).get("shuffle", True):
                hopeful[variant][run][team] = sized

    for variant in sorted(hopeful, key=str)[share::SHARES]:
        wanted = {signature(competing[team]) for jobs in hopeful[variant].values() for team in jobs}

        def choose(job: Job, ranked: list[Variant], variant: Variant = variant, wanted: set[str] = wanted) -> Variant:
            return variant if variant in ranked and signature(job) in wanted else ranked[0]

        executable, counts = bench.executable(planner, choose), list(map(len, teams))
        with _gpu:
            time_dispatches(executable, runs[next(iter(hopeful[variant]))], WARM_UP_SECONDS, counts)
            times = {run: time_dispatches(executable, runs[run], SECONDS, counts) for run in hopeful[variant]}
        for run, jobs in hopeful[variant].items():
            yield from ((_problem(job, runs[run]), str(variant), times[run][team]) for team, job in jobs.items())


def time_workload(name: str, folder: Path, share: int) -> list[Timing]:
    workload, (encoded, weights) = WORKLOADS[name], pickle.loads((folder / name).read_bytes())
    graph = decode_graph(encoded)
    with open_bench(lambda key: memoryview(weights[key]), Options()) as bench:
        bench.target = bench.target if workload.has_matrix_units else bench.target.without("cooperative_matrix")
        by_case: dict[str, tuple[SizeCase, list[list[Array]]]] = {}
        cases = cases_of(graph, bench.target)
        for inputs in _runs(workload, made_up_inputs(cases[-1].header.inputs)):
            case = next(case for case in cases if fits(case.header, inputs))
            by_case.setdefault(repr(case.header), (case, []))[1].append(inputs)
        return [timing for case, runs in by_case.values() for timing in _time_case(bench, case, runs, share)]


def write(name: str, timings: list[Timing], folder: Path) -> None:
    """A row for each problem, with the nanoseconds of each variant in a column."""
    for kind, suffix in ((MatmulProblem, "matmul"), (AttentionProblem, "attention")):
        rows: dict[MatmulProblem | AttentionProblem, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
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
    options, context = parser.parse_args(), get_context("spawn")
    options.output.mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(os.cpu_count(), context, _share_gpu, (context.Lock(),)) as pool,
    ):
        exports = {pool.submit(export, name, Path(scratch)): name for name in options.workloads}
        parts = {}
        for done in as_completed(exports):
            done.result()
            parts[exports[done]] = [pool.submit(time_workload, exports[done], Path(scratch), n) for n in range(SHARES)]
        for name, shares in parts.items():
            write(name, [timing for share in shares for timing in share.result()], options.output)
            print(f"Timed {name}", flush=True)


if __name__ == "__main__":
    main()
