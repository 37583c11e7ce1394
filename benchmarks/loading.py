"""Times export and load, and measures memory. A case such as "layers120" is a narrow BERT of that depth.

python benchmarks/loading.py [CASE ...]
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from measuring import SPAWN
from rich.console import Console
from rich.table import Table

from vkdelegate.compiler.scheduling.memory import lifetimes
from vkdelegate.compiler.scheduling.placement import activations
from vkdelegate.runtime import load
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.session import graph_sources
from vkdelegate.runtime.vulkan.adapter import pick_adapter
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools.workbench import open_bench


def timed_export(case: str, path: Path) -> float:
    import models

    from vkdelegate.backend import export

    model, example = models.build(case)
    start = time.perf_counter()
    export(model, (example,), path, precision="fp16")
    return time.perf_counter() - start


def timed_load(path: Path) -> tuple[float, float, float]:
    """Seconds to start Vulkan, seconds to load, and the megabytes by which loading raised the host's peak."""
    start = time.perf_counter()
    open_device()
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with load(path):
        seconds = time.perf_counter() - started
    return started - start, seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e6


def arena_over_live(path: Path) -> float:
    """The memory for activations, over the most that is live at once."""
    file = ProgramFile(path)
    (source,) = graph_sources(file.methods["forward"])
    with open_bench(file.weight, Options()) as bench:
        planner = bench.planner(source.graph())
        arena = sum(buffer.size for buffer in planner.plan(bench.toolchain).buffers if buffer.role.value == "arena")
    spans = lifetimes(planner.waves, activations(planner.waves))
    live = (sum(planner.storages[x].size for x in spans if wave in spans[x]) for wave in range(len(planner.waves)))
    return arena / max(live)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["resnet50", "bert_base", "layers12", "layers120"])
    cases = parser.parse_args().cases
    seconds = ("Export", "Vulkan's start", "Cold load", "Warm load")
    table = Table("Model", *(f"{name}, s" for name in seconds), "File, MB", "Host, MB", "Arena / live")
    # The drivers' own caches would make a cold load warm.
    os.environ |= {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{case}.pte") for case in cases]
        os.environ["VKDELEGATE_CACHE"] = folder
        with ProcessPoolExecutor(max((os.cpu_count() or 1) // 4, 1), SPAWN) as pool:
            exports = list(pool.map(timed_export, cases, paths))
        for case, path, exporting in zip(cases, paths, exports):
            os.environ["VKDELEGATE_CACHE"] = str(Path(folder, case))
            with SPAWN.Pool(1, maxtasksperchild=1) as fresh:
                (_, cold, cold_peak), (start, warm, warm_peak) = (fresh.apply(timed_load, (path,)) for _ in range(2))
                arena = fresh.apply(arena_over_live, (path,))
            figures = (exporting, start, cold, warm, path.stat().st_size / 1e6, max(cold_peak, warm_peak), arena)
            table.add_row(case, *(f"{figure:.2f}" for figure in figures))
    table.title = f"fp16, on {pick_adapter(None).name}"
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
