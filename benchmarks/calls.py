"""Times what each way of calling a model adds to `Program.run` on its exported file.

python benchmarks/calls.py [CASE ...]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import models
import torch
from measuring import relative_error
from rich.console import Console
from rich.table import Table

from vkdelegate.backend import export
from vkdelegate.runtime import load

_FEWEST_ROUNDS = 6


def median_microseconds(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    """The calls take turns, so that a drift of the GPU's clock touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own[rounds // 3 :]) * 1e6 for name, own in times.items()}


def dynamo_alone(model: torch.nn.Module) -> Callable[..., object]:
    """Its guards and wrappers, which any backend pays for, around a graph that does nothing."""

    def idle(graph: torch.fx.GraphModule, examples: list[torch.Tensor]) -> Callable[..., object]:
        results = graph(*examples)
        return lambda *_: results

    return torch.compile(model, backend=idle)


@torch.no_grad()
def measure(case: str, precision: str, seconds: float, table: Table) -> None:
    model, x = models.build(case)
    compiled = torch.compile(model, backend="vkdelegate", options={"precision": precision})
    with tempfile.TemporaryDirectory() as folder:
        export(model, (x,), Path(folder, "model.pte"), precision=precision, targets=None)
        with load(Path(folder, "model.pte")) as program:
            array = x.numpy()
            named = {program.methods["forward"].inputs[0].name: array}
            error = relative_error(compiled(x).numpy(), model(x).numpy())
            calls = {
                "run": lambda: program.run(array),
                "named": lambda: program(**named),
                "on device": lambda: program.run(array, on_device=True),
                "compiled": lambda: compiled(x),
            }
            run, *others = median_microseconds(calls, seconds).values()
            table.title = f"Microseconds, in {precision} on {program.device_name}"
    torch.compiler.reset()
    idle = dynamo_alone(model)
    (floor,) = median_microseconds({"idle": lambda: idle(x)}, seconds=1).values()
    torch.compiler.reset()
    table.add_row(case, f"{run:.0f}", *(f"{other - run:+.0f}" for other in others), f"{floor:.0f}", f"{error:.0e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["resnet50", "bert_base"])
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--seconds", type=float, default=5)
    options = parser.parse_args()
    table = Table("Model", "run", "By name", "on_device", "torch.compile", "Dynamo alone", "Error of torch.compile")
    for case in options.cases:
        measure(case, options.precision, options.seconds, table)
    Console(width=140).print(table)


if __name__ == "__main__":
    main()
