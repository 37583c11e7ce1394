"""Times one dynamic export of each model beside static exports, at small, odd and large sizes, and checks each result.

python benchmarks/sizes.py [MODEL ...]
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import models
import numpy as np
import torch
from contest import TIMES_HALFS_ERROR, half_error
from measuring import SPAWN, measure
from rich.console import Console
from rich.table import Table

from vkdelegate.backend import export
from vkdelegate.runtime import load
from vkdelegate.runtime.vulkan import memory
from vkdelegate.runtime.vulkan.adapter import pick_adapter

Size = tuple[int, ...]  # the leading sizes of the input

TEXTS = ((1, 2), (1, 37), (1, 128), (5, 77), (32, 512))
SIZES = {"minilm": TEXTS, "bert_base": TEXTS, "resnet50": ((1,), (7,), (32,))}  # the last is the dynamic export's bound
ROUNDS = 6  # of taking turns. The best counts, since a host or a GPU is at times slow for a while


def name_of(size: Size) -> str:
    return "x".join(map(str, size))


def example_of(like: torch.Tensor, size: Size) -> torch.Tensor:
    """Every item of a batch is the same, so PyTorch needs to run only one."""
    shape = (1, *size[1:], *like.shape[len(size) :])
    item = torch.randn(shape) if like.is_floating_point() else torch.randint(0, 30000, shape)
    return item.expand(size[0], *shape[1:]).contiguous()


def prepare(name: str, size: Size | None, folder: Path) -> None:
    """Write the static export for a size and PyTorch's result, or else the dynamic export. Loading fills the cache."""
    torch.set_num_threads(1)
    model, example = models.build(f"{name}@2")
    path = folder / f"{name}.{name_of(size) if size else 'dynamic'}.pte"
    if size:
        example = example_of(example, size)
        with torch.no_grad():
            reference = model(example[:1]).numpy()
        most_error = TIMES_HALFS_ERROR["fp16"] * half_error(model, example[:1], reference)
        np.savez(path.with_suffix(".npz"), example=example, reference=reference, most_error=most_error)
    dynamic_shapes = None if size else models.dynamic_up_to(SIZES[name][-1])
    export(model, (example,), path, precision="fp16", targets=None, dynamic_shapes=dynamic_shapes)
    load(path).close()


@contextmanager
def counting_memory() -> Iterator[list[int]]:
    """The list holds the bytes of each Vulkan allocation that was made in the block and still lives."""
    live: list[int] = []
    allocate = memory.allocate_memory

    def counted(scope: Any, needs: Any, *rest: Any, **fields: Any) -> tuple[Any, int]:
        live.append(size := needs.size)
        scope.on_close(lambda: live.remove(size))
        return allocate(scope, needs, *rest, **fields)

    with mock.patch.object(memory, "allocate_memory", counted):
        yield live


def time_model(name: str, folder: Path, seconds: float) -> dict[str, dict]:
    """The dynamic export's megabytes are those after it has run at every size so far."""

    def result(program: Any, example: np.ndarray) -> np.ndarray:
        return program.run(example)[0]

    rows = {}
    with counting_memory() as live, load(folder / f"{name}.dynamic.pte") as dynamic:
        for size in map(name_of, SIZES[name]):
            saved = dict(np.load(folder / f"{name}.{size}.npz"))
            reference = np.repeat(saved["reference"], len(saved["example"]), axis=0)
            with load(folder / f"{name}.{size}.pte") as static:
                runs = [partial(result, program, saved["example"]) for program in (static, dynamic)]
                rounds = [[measure(run, reference, seconds / ROUNDS) for run in runs] for _ in range(ROUNDS)]
                both = sum(live)
            best = [min(cells, key=lambda cell: cell["ms"]) for cells in zip(*rounds)]
            megabytes = (both - sum(live)) / 1e6, sum(live) / 1e6
            cells = (
                cell | {"MB": used, "is_right": cell["error"] <= float(saved["most_error"])}
                for cell, used in zip(best, megabytes)
            )
            rows[f"{name} {size}"] = dict(zip(("static", "dynamic"), cells))
    return rows


def show(rows: dict[str, dict]) -> None:
    columns = ("Model", "Static, ms", "Dynamic, ms", "Ratio", "Static, MB", "Dynamic, MB")
    table = Table(*columns, title=f"fp16, host to host (relative error), on {pick_adapter(None).name}")
    for name, row in rows.items():
        times = (f"{c['ms']:.3f} ({c['error']:.1e})" if c["is_right"] else "wrong" for c in row.values())
        ratio = row["dynamic"]["ms"] / row["static"]["ms"]
        table.add_row(name, *times, f"{ratio:.2f}", *(f"{cell['MB']:.0f}" for cell in row.values()))
    Console(width=120).print(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(filter(models.is_available, SIZES)))
    parser.add_argument("--seconds", type=float, default=0.3, help="how long to time each cell")
    parser.add_argument("--folder", type=Path, help="keep the exported files here, and reuse those that exist")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(exist_ok=True)
        missing = [name for name in options.models if not (folder / f"{name}.dynamic.pte").exists()]
        with ProcessPoolExecutor(os.cpu_count(), SPAWN) as pool:
            for job in [pool.submit(prepare, name, size, folder) for name in missing for size in (None, *SIZES[name])]:
                job.result()
        rows = {key: row for name in options.models for key, row in time_model(name, folder, options.seconds).items()}
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    show(rows)


if __name__ == "__main__":
    main()
