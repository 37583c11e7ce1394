"""Times large matmuls and convolutions without matrix units, in "fp16" and "fp16-fast", by the GPU's timestamps.

python benchmarks/half_arithmetic.py
"""

import argparse
import tempfile
from pathlib import Path

import torch
from measuring import relative_error
from rich.console import Console
from rich.table import Table
from runners import target_without_matrix_units
from torch import nn

from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.exporter import capture
from vkdelegate.backend.settings import Settings
from vkdelegate.runtime.execution.timing import time_whole_plan
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.adapter import pick_adapter
from vkdelegate.serialization.graph import Precision
from vkdelegate.tools.workbench import open_bench

LAYERS = 4  # in a row, so that converting the input and the output counts for little
LINEAR_SIZES = ((512, 2048), (4096, 768), (4096, 4096))  # rows and width
CONVOLUTION_SIZES = ((8, 64, 56), (8, 128, 56), (8, 256, 28), (8, 512, 14))  # batch, channels and side


def stacks() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    """Each input repeats one item, so PyTorch needs to run only that."""
    torch.manual_seed(0)
    found = {}
    for rows, width in LINEAR_SIZES:
        layers = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS)))
        found[f"{rows} x {width} x {width}"] = layers, torch.randn(1, width).repeat(rows, 1)
    for batch, channels, side in CONVOLUTION_SIZES:
        layers = nn.Sequential(*(nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(LAYERS)))
        found[f"3x3, {batch} x {channels} x {side} x {side}"] = (
            layers,
            torch.randn(1, channels, side, side).repeat(batch, 1, 1, 1),
        )
    return found


@torch.no_grad()
def time_stack(
    model: nn.Module, x: torch.Tensor, precision: Precision, options: Options, seconds: float
) -> tuple[float, float]:
    """Microseconds for one layer, and the relative error."""
    direct = direct_graph(decompose(capture(model, (x,), None, None)), Settings(precision))
    with open_bench(direct.weights.__getitem__, options) as bench:
        executable, inputs = bench.executable(bench.planner(direct.graph)), [x.numpy()]
        error = relative_error(executable.run(inputs)[0][-1], model(x[-1:]).numpy())
        return time_whole_plan(executable, inputs, seconds) / LAYERS * 1e6, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.2, help="how long to time each cell")
    seconds = parser.parse_args().seconds
    table = Table(
        "Layer", "fp16", "fp16-fast", "Gain", title=f"Microseconds (relative error) on {pick_adapter(None).name}"
    )
    with tempfile.TemporaryDirectory() as folder:
        options = Options(profile=target_without_matrix_units(Path(folder)))
        for name, (model, x) in stacks().items():
            careful, fast = (time_stack(model, x, precision, options, seconds) for precision in ("fp16", "fp16-fast"))
            table.add_row(
                name, *(f"{time:.0f} ({error:.1e})" for time, error in (careful, fast)), f"{careful[0] / fast[0]:.2f}"
            )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
