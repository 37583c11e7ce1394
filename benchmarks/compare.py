"""Times vkdelegate beside PyTorch's CUDA graph and ncnn, where those are installed, and checks every result.

python benchmarks/compare.py [CASE ...]
"""

import argparse
import contextlib
import copy
import json
import math
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import models
import numpy as np
import runners
import torch
from measuring import measure, relative_error
from rich.console import Console
from rich.table import Table

from vkdelegate.runtime.vulkan.adapter import pick_adapter

PRECISIONS = ("fp32", "fp16")
SPAWN = multiprocessing.get_context("spawn")


def measure_ncnn(stem: Path, precision: str, options: argparse.Namespace) -> dict[str, float]:
    command = [sys.executable, Path(__file__).with_name("time_ncnn.py"), stem, precision, str(options.seconds)]
    result = Path(f"{stem}.ncnn.json")
    result.unlink(missing_ok=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, timeout=options.ncnn_timeout, check=False)
    return json.loads(result.read_text()) if result.exists() else {"ms": math.nan, "error": math.inf}


def times_ncnn(case: str, options: argparse.Namespace) -> bool:
    return case in models.BATCH_ONE and runners.has_ncnn() and not options.no_ncnn


def precisions_of(case: str, options: argparse.Namespace) -> list[str]:
    return ["fp16"] if options.others and case in models.OTHERS else options.precisions


def run_case(case: str, folder: Path, options: argparse.Namespace) -> dict[str, dict]:
    model, example = models.build(case)
    has_cuda = torch.cuda.is_available()
    with torch.no_grad():
        reference = model(example).numpy()
    row = {}
    for precision in precisions_of(case, options):
        with runners.ours(folder / f"{case}.{precision}.pte", example) as run:
            row[f"vkdelegate {precision}"] = measure(run, reference, options.seconds)
        if case in options.imported:
            with runners.ours(folder / f"{case}.imported.{precision}.pte", example) as run:
                row[f"vkdelegate imported {precision}"] = measure(run, reference, options.seconds)
        if options.no_matrix_units and precision == "fp16" and case in models.BATCH_ONE:
            with runners.ours(folder / f"{case}.fp16.pte", example, runners.target_without_matrix_units(folder)) as run:
                row["vkdelegate no matrix units fp16"] = measure(run, reference, options.seconds)
        compiles = [False, True] if options.compile and precision == "fp16" and case not in models.OTHERS else [False]
        for is_compiled in compiles if has_cuda else []:
            with runners.cuda_graph(model, example, precision, is_compiled) as run:
                name = "compiled graph" if is_compiled else "CUDA graph"
                row[f"{name} {precision}"] = measure(run, reference, options.seconds)
        if times_ncnn(case, options):
            np.savez(folder / f"{case}.npz", example=example, reference=reference)
            row[f"ncnn {precision}"] = measure_ncnn(folder / case, precision, options)

    limits = {"fp32": 1e-4}
    if "vkdelegate fp16" in row:
        limits["fp16"] = 2 * (row["CUDA graph fp16"]["error"] if has_cuda else half_error(model, example, reference))
    for name, cell in row.items():
        # A peer is held to a looser standard, so that a doubt never counts in our favour.
        limit = limits[name.split()[-1]]
        cell["is_right"] = cell["error"] <= (limit if name.startswith("vkdelegate") else max(5 * limit, 0.02))
    return row


def half_error(model: torch.nn.Module, example: torch.Tensor, reference: np.ndarray) -> float:
    with torch.no_grad():
        result = copy.deepcopy(model).half()(example.half() if example.is_floating_point() else example)
    return relative_error(result.float().numpy(), reference)


def show(rows: dict[str, dict]) -> None:
    columns = list(dict.fromkeys(name for row in rows.values() for name in row))
    table = Table("Model", *columns, title=f"Milliseconds, host to host (relative error), on {pick_adapter(None).name}")

    def cell(result: dict | None) -> str:
        if result is None:
            return ""
        if math.isnan(result["ms"]):
            return "failed"
        return f"{result['ms']:.3f} ({result['error']:.1e})" if result["is_right"] else f"wrong ({result['error']:.1e})"

    for case, row in rows.items():
        table.add_row(case, *(cell(row.get(name)) for name in columns))
    console = Console(width=max(Console().width, 22 * len(columns) + 24))
    console.print(table)
    for precision in PRECISIONS:
        pairs = [(row.get(f"vkdelegate {precision}"), row.get(f"CUDA graph {precision}")) for row in rows.values()]
        ratios = [a["ms"] / b["ms"] for (a, b), case in zip(pairs, rows) if b and case in models.BATCH_ONE]
        if ratios:
            mean = statistics.geometric_mean(ratios)
            console.print(f"{precision}, batch 1: {mean:.2f} times the CUDA graph's time (worst {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=[*models.BATCH_ONE, *models.BATCHED], help="such as resnet50@32 or hf_gpt2"
    )
    parser.add_argument("--others", action="store_true", help="add models that no heuristic was fitted to, in fp16")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--compile", action="store_true", help="add torch.compile with a CUDA graph (minutes)")
    parser.add_argument("--no-matrix-units", action="store_true", help="add fp16 without cooperative matrices")
    parser.add_argument("--imported", nargs="+", default=(), help="also run ExecuTorch's Vulkan files of these cases")
    parser.add_argument("--no-ncnn", action="store_true")
    parser.add_argument("--ncnn-timeout", type=float, default=120, help="seconds until ncnn counts as failed")
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time each cell")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and reuse those that exist")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    cases = list(dict.fromkeys([*options.cases, *(models.OTHERS if options.others else ())]))
    if missing := [case for case in cases if not models.is_available(case)]:
        print(f"Leaving out {', '.join(missing)}: install torchvision to run them", file=sys.stderr)
        cases = [case for case in cases if case not in missing]

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        jobs = [(case, precision) for case in cases for precision in precisions_of(case, options)]
        jobs += [(case, f"imported.{precision}") for case in options.imported for precision in options.precisions]
        jobs = [(case, kind) for case, kind in jobs if not (folder / f"{case}.{kind}.pte").exists()]
        unconverted = [case for case in cases if not (folder / f"{case}.ncnn.bin").exists()]
        jobs += [(case, "ncnn") for case in unconverted if times_ncnn(case, options)]
        with ProcessPoolExecutor(os.cpu_count(), SPAWN) as pool:
            for job in [pool.submit(runners.prepare, case, kind, folder) for case, kind in jobs]:
                job.result()
        rows = {}
        for case in cases:
            print(f"Timing {case}", file=sys.stderr, flush=True)
            rows[case] = run_case(case, folder, options)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    show(rows)
    if not all(cell["is_right"] for row in rows.values() for name, cell in row.items() if "vkdelegate" in name):
        raise SystemExit("vkdelegate gave a wrong result")


if __name__ == "__main__":
    main()
