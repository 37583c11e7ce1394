"""Times the candidates of every kernel in place, inside real models, to fit the default heuristics.

python benchmarks/sweep.py MODEL.pte ... [--top N] [--json FILE]

Weights and inputs are random. A file may also hold just the graph of a .pte.
"""

import argparse
import json
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from vkdelegate.compiler.planner import compile_graph
from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.vulkan.pipelines import create_pipelines
from vkdelegate.runtime.weights import Weights
from vkdelegate.serialization.dtypes import NUMPY_DTYPES
from vkdelegate.serialization.graph import Graph, Value, decode_graph
from vkdelegate.serialization.plan import Plan, decode_plan, encode_plan
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.symbolic import product, upper
from vkdelegate.shaders.toolchain import find_toolchain

NOISE = np.random.default_rng(0).standard_normal(1_000_003, np.float32)


def read_graph(path: Path) -> Graph:
    is_program = path.suffix == ".pte"
    return decode_graph(ProgramFile(path).methods["forward"].calls[0].payload if is_program else path.read_bytes())


def random_array(value: Value) -> np.ndarray:
    shape = [upper(size) for size in value.shape]
    if value.dtype.startswith("float"):
        is_matrix = value.data and len(shape) > 1
        numbers = NOISE / np.sqrt(product(shape[1:])) if is_matrix else 0.7 + 0.1 * NOISE if value.data else NOISE
    else:
        numbers = np.zeros(1) if value.data else np.abs(NOISE) * 10
    return np.resize(
        numbers[: product(shape)].astype(NUMPY_DTYPES[value.data.dtype if value.data else value.dtype]), shape
    )


def compile_choice(path: Path, rank: int) -> bytes:
    """The plan with each kernel's candidate of that rank. Its pipelines are left in the cache."""
    device = open_device()
    toolchain = find_toolchain(device.adapter.target)

    def choose(job, candidates):
        alike = [v for v in candidates if v.template == candidates[0].template and v.features == candidates[0].features]
        return alike[rank % len(alike)]

    plan = compile_graph(read_graph(path), toolchain.restrict(device.adapter.target), toolchain, choose=choose)
    with Scope(device) as scope:
        create_pipelines(scope, plan.shaders, [shader.name for shader in plan.shaders], None)
    return encode_plan(plan)


def time_plans(path: Path, plans: list[Plan]) -> list[dict]:
    """All plans run back to back: between pauses a GPU lowers its clock severalfold."""
    graph = read_graph(path)
    data = {value.data.key: random_array(value).reshape(-1).data for value in graph.values if value.data}
    inputs = [random_array(value) for value in graph.inputs]
    with Scope(open_device()) as scope:
        weights = Weights(scope, data.__getitem__)
        executables = [Executable(plan, weights) for plan in plans]
        outputs = [executable.run(inputs)[0] for executable in executables]
        deadline = time.perf_counter() + 0.7
        while time.perf_counter() < deadline:
            executables[0].time_dispatches(inputs, 20)
        rounds = [[executable.time_dispatches(inputs, 7) for executable in executables] for _ in range(2)]
    return [
        {
            "model": path.stem,
            "rank": rank,
            "kernels": [(d.label, plan.shaders[d.shader].name, s * 1e6) for d, s in zip(plan.dispatches, seconds)],
            "output": outputs[rank],
        }
        for rank, (plan, seconds) in enumerate(zip(plans, np.min(rounds, axis=0)))
    ]


def report(results: list[dict]) -> None:
    default, reference = results[0], results[0]["output"].astype(np.float64)
    for result in results:
        result["error"] = float(np.linalg.norm(result.pop("output") - reference) / np.linalg.norm(reference))
    best = [min(timings, key=lambda timing: timing[2]) for timings in zip(*(r["kernels"] for r in results))]
    print(
        f"{default['model']}: {len(best)} kernels take "
        f"{sum(k[2] for k in default['kernels']):.0f} us by default and {sum(k[2] for k in best):.0f} us at best; "
        f"candidates differ by at most {np.max([result['error'] for result in results]):.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--top", type=int, default=8, help="how many candidates of each kernel to time")
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    options = parser.parse_args()
    with ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = {path: [pool.submit(compile_choice, path, n) for n in range(options.top)] for path in options.files}
    everything = []
    for path, compiled in jobs.items():
        results = time_plans(path, [decode_plan(job.result()) for job in compiled])
        report(results)
        everything += results
        if options.json:
            options.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
