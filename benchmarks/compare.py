"""Times vkdelegate beside PyTorch's CUDA graph and ncnn, where those are installed, and checks every result.

python benchmarks/compare.py [CASE ...]
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import models
from contest import ROUNDS, Contest, Row
from measuring import SPAWN
from rich.console import Console
from rich.table import Table

from vkdelegate.runtime.vulkan.adapter import pick_adapter

PRECISIONS = ("fp32", "fp16")
# Each with whether it needs the machine alone.
STEPS = ((Contest.prepare, False), (Contest.start, True), (Contest.compile, False), *[(Contest.time, True)] * ROUNDS)

_contest: Contest  # that of this process


def _start(case: str, folder: Path, options: argparse.Namespace) -> None:
    global _contest
    _contest = Contest(case, folder, options)


def _take(step: Callable[[Contest], Any]) -> Any:
    return step(_contest)


def run_cases(cases: Sequence[str], folder: Path, options: argparse.Namespace) -> dict[str, Row]:
    """Each in a process of its own. One that fails is reported, and left out."""
    with ExitStack() as stack:
        processes = {c: stack.enter_context(ProcessPoolExecutor(1, SPAWN, _start, (c, folder, options))) for c in cases}
        for step, is_alone in STEPS:
            print(f"{step.__name__}: {', '.join(processes)}", file=sys.stderr, flush=True)
            taken = {}
            for case, process in processes.items():
                taken[case] = process.submit(_take, step)
                if is_alone:
                    wait([taken[case]])
            for case, outcome in taken.items():
                if error := outcome.exception():
                    traceback.print_exception(error)
                    del processes[case]
        return {case: process.submit(_take, Contest.judged).result() for case, process in processes.items()}


def show(rows: dict[str, Row]) -> None:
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
    for title, cases in {"The standard models": models.BATCH_ONE, "The unseen models": models.UNSEEN}.items():
        for peer in (name for name in columns if "graph" in name):
            ours = f"vkdelegate {peer.split()[-1]}"
            ratios = [row[ours]["ms"] / row[peer]["ms"] for case, row in rows.items() if case in cases and peer in row]
            if ratios:
                mean = statistics.geometric_mean(ratios)
                console.print(f"{title}: {mean:.2f} times the time of the {peer} (worst {max(ratios):.2f})")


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
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="how many cases to prepare side by side")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and reuse those that exist")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    cases = list(dict.fromkeys([*options.cases, *((*models.UNSEEN, *models.PROFILED) if options.others else ())]))
    if missing := [case for case in cases if not models.is_available(case)]:
        print(f"Leaving out {', '.join(missing)}: install torchvision to run them", file=sys.stderr)
        cases = [case for case in cases if case not in missing]

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        rows: dict[str, Row] = {}
        for first in range(0, len(cases), options.jobs):
            rows |= run_cases(cases[first : first + options.jobs], folder, options)
            if options.json:
                options.json.write_text(json.dumps(rows, indent=1))
    show(rows)
    if failed := [case for case in cases if case not in rows]:
        raise SystemExit(f"{', '.join(failed)} failed")
    if not all(cell["is_right"] for row in rows.values() for name, cell in row.items() if "vkdelegate" in name):
        raise SystemExit("vkdelegate gave a wrong result")


if __name__ == "__main__":
    main()
