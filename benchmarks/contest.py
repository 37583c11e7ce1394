"""One case of compare.py. The slow steps may run beside those of other cases; the timed ones need the machine alone."""

import argparse
import contextlib
import copy
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import runners
import torch
from measuring import Run, measure, move_to_next_core, relative_error

from vkdelegate.runtime import load

MOST_FP32_ERROR = 1e-4
TIMES_HALFS_ERROR = {"fp16": 2, "fp16-fast": 5}
# A peer is held to a looser standard, so that a doubt never counts in our favour.
PEER_ERROR_FACTOR, LEAST_PEER_LIMIT = 5, 0.02
ROUNDS = 3  # the median counts, since a host or a GPU is at times slow for seconds on end

Row = dict[str, dict[str, float]]  # by runtime and precision


@torch.no_grad()
def half_error(model: torch.nn.Module, example: torch.Tensor, reference: np.ndarray) -> float:
    """Of PyTorch's own run in half."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    given = (example.half() if example.is_floating_point() else example).to(device)
    return relative_error(copy.deepcopy(model).half().to(device)(given).float().cpu().numpy(), reference)


class Contest:
    def __init__(self, case: str, folder: Path, options: argparse.Namespace) -> None:
        torch.set_num_threads(1)
        self.case, self.folder, self.options = case, folder, options
        self.model, self.example = models.build(case)
        with torch.no_grad():
            self.reference = self.model(self.example).numpy()
        is_standard = case in (*models.BATCH_ONE, *models.BATCHED)
        self.precisions = ["fp16"] if options.others and not is_standard else options.precisions
        self.has_cuda = torch.cuda.is_available()
        self.has_ncnn = case in models.BATCH_ONE and runners.has_ncnn() and not options.no_ncnn
        self.is_compiled = (
            options.compile and self.has_cuda and "fp16" in self.precisions and case not in models.PROFILED
        )
        self.files: dict[str, tuple[Path, Path | None]] = {}  # each with the profile to load it under
        self.programs = contextlib.ExitStack()
        self.runs: dict[str, Run] = {}
        self.rounds: dict[str, list[dict[str, float]]] = defaultdict(list)

    def prepare(self) -> None:
        """Writes the files that are missing, and fills the shader cache."""
        for precision in self.precisions:
            self.files[f"vkdelegate {precision}"] = self._written(runners.export_ours, precision), None
            if self.case in self.options.imported:
                path = self._written(runners.export_with_executorch_vulkan, precision)
                self.files[f"vkdelegate imported {precision}"] = path, None
        if self.options.no_matrix_units and "fp16" in self.precisions and self.case in models.BATCH_ONE:
            profile = runners.target_without_matrix_units(self.folder)
            for precision in ("fp16", "fp16-fast"):
                self.files[f"vkdelegate no matrix units {precision}"] = (
                    self._written(runners.export_ours, precision),
                    profile,
                )
        for path, profile in self.files.values():
            load(path, profile=profile).close()
        if self.has_ncnn and not (self.folder / f"{self.case}.ncnn.bin").exists():
            runners.convert_for_ncnn(self.model, self.example, self.folder / self.case)

    def start(self) -> None:
        """cuDNN chooses its kernels here, undisturbed, and the compiled graph uses those too."""
        for name, (path, profile) in self.files.items():
            self.runs[name] = self.programs.enter_context(runners.ours(path, self.example, profile))
        for precision in self.precisions:
            if self.has_cuda:
                run = runners.cuda_graph(self.model, self.example, precision, compiles=False)
                self.runs[f"CUDA graph {precision}"] = run
            if self.has_ncnn:
                self.rounds[f"ncnn {precision}"].append(self._time_ncnn(precision))

    def compile(self) -> None:
        if self.is_compiled:
            self.runs["compiled graph fp16"] = runners.cuda_graph(self.model, self.example, "fp16", compiles=True)

    def time(self) -> None:
        move_to_next_core()
        for name, run in self.runs.items():
            self.rounds[name].append(measure(run, self.reference, self.options.seconds / ROUNDS))

    def judged(self) -> Row:
        self.programs.close()
        limits = {"fp32": MOST_FP32_ERROR}
        if "fp16" in self.precisions:
            error_of_half = self._half_error()
            limits |= {precision: factor * error_of_half for precision, factor in TIMES_HALFS_ERROR.items()}

        def is_right(name: str, error: float) -> bool:
            limit = limits[name.split()[-1]]
            return error <= (
                limit if name.startswith("vkdelegate") else max(PEER_ERROR_FACTOR * limit, LEAST_PEER_LIMIT)
            )

        return {
            name: {
                "ms": statistics.median(cell["ms"] for cell in cells),
                "error": max(cell["error"] for cell in cells),
                "is_right": all(is_right(name, cell["error"]) for cell in cells),
            }
            for name, cells in self.rounds.items()
        }

    def _written(self, write: Callable[..., None], precision: str) -> Path:
        path = self.folder / f"{self.case}.{write.__name__}.{precision}.pte"
        if not path.exists():
            write(self.model, self.example, precision, path)
        return path

    def _half_error(self) -> float:
        if self.has_cuda:
            return self.rounds["CUDA graph fp16"][0]["error"]
        return half_error(self.model, self.example, self.reference)

    def _time_ncnn(self, precision: str) -> dict[str, float]:
        stem = self.folder / self.case
        np.savez(f"{stem}.npz", example=self.example, reference=self.reference)
        command = [sys.executable, Path(__file__).with_name("time_ncnn.py"), stem, precision, str(self.options.seconds)]
        result = Path(f"{stem}.ncnn.json")
        result.unlink(missing_ok=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(command, timeout=self.options.ncnn_timeout, check=False)
        return json.loads(result.read_text()) if result.exists() else {"ms": math.nan, "error": math.inf}
