"""Times the candidates of every kernel in place, inside real models, to fit the default heuristics.

python benchmarks/sweep.py MODEL.pte ... [--top N] [--json FILE]

Weights and inputs are random. A file may also hold just the graph of a .pte.
"""

import argparse
import json
import multiprocessing
import os
import time
from collections import defaultdict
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


def time_choice(path: Path, rank: int, gpu_lock) -> dict:
    """Run a model with each kernel's candidate of that rank."""
    graph, device = read_graph(path), open_device()
    weights = {value.data.key: value for value in graph.values if value.data}
    toolchain = find_toolchain(device.adapter.target)

    def choose(job, candidates):
        alike = [v for v in candidates if v.template == candidates[0].template and v.features == candidates[0].features]
        return alike[rank % len(alike)]

    plan = compile_graph(graph, toolchain.restrict(device.adapter.target), toolchain, choose=choose)
    inputs = [random_array(value) for value in graph.inputs]
    data = {key: random_array(value).reshape(-1).data for key, value in weights.items()}
    with Scope(device) as scope:
        create_pipelines(scope, plan.shaders, [shader.name for shader in plan.shaders], None)  # fills the cache
    with gpu_lock, Scope(device) as scope:
        executable = Executable(plan, Weights(scope, data.__getitem__))
        runs = []
        for _ in range(10):
            start = time.perf_counter()
            outputs = executable.run(inputs)
            runs.append(time.perf_counter() - start)
        seconds = executable.time_dispatches(inputs, 9)
    kernels = [(d.label, plan.shaders[d.shader].name, s * 1e6) for d, s in zip(plan.dispatches, seconds)]
    return {"model": path.stem, "rank": rank, "ms": np.median(runs) * 1e3, "kernels": kernels, "output": outputs[0]}


def report(results: list[dict]) -> None:
    default, reference = results[0], results[0]["output"].astype(np.float64)
    for result in results:
        result["error"] = float(np.linalg.norm(result.pop("output") - reference) / np.linalg.norm(reference))
    best = [min(timings, key=lambda timing: timing[2]) for timings in zip(*(r["kernels"] for r in results))]
    print(
        f"{default['model']}: {default['ms']:.3f} ms a run; {len(best)} kernels take "
        f"{sum(k[2] for k in default['kernels']):.0f} us by default and {sum(k[2] for k in best):.0f} us at best; "
        f"candidates differ by at most {np.max([result['error'] for result in results]):.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--top", type=int, default=8, help="how many candidates of each kernel to time")
    parser.add_argument("--json", type=Path, help="write every timing to this file")
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    by_file = defaultdict(list)
    with spawn.Manager() as manager, ProcessPoolExecutor(os.cpu_count(), spawn) as pool:
        lock = manager.Lock()
        jobs = [(path, pool.submit(time_choice, path, n, lock)) for path in options.files for n in range(options.top)]
        for path, job in jobs:
            by_file[path].append(job.result())
            if len(by_file[path]) == options.top:
                report(by_file[path])
                if options.json:
                    options.json.write_text(json.dumps([result for done in by_file.values() for result in done]))


if __name__ == "__main__":
    main()
