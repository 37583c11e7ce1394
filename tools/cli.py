"""The `vkdelegate` command."""

import logging
import sys
import time
import warnings
from enum import Enum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from vkdelegate.runtime.arguments import describe
from vkdelegate.runtime.program import Program
from vkdelegate.serialization.errors import ExportError, VkDelegateError
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console
from vkdelegate.tools.arrays import made_up_inputs, read_inputs, write_outputs
from vkdelegate.tools.summary import MethodSummary

app = typer.Typer(
    help="Export PyTorch models for Vulkan, and run them without torch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Model = Annotated[Path, typer.Argument(help="A .pte file.")]
Inputs = Annotated[list[Path] | None, typer.Argument(help=".npy files in order, or a .npz with named arrays.")]
Device = Annotated[str | None, typer.Option(help="A device's number, or part of its name.")]
MethodName = Annotated[str, typer.Option("--method", help="The method to run.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


class PrecisionChoice(str, Enum):
    FP32 = "fp32"
    FP16 = "fp16"


def _load(file: ProgramFile, device: str | None) -> Program:
    with console.progress() as progress:
        return Program(file, device, progress)


@app.command()
def export(
    source: Annotated[str, typer.Argument(help="A torch.export .pt2 file, or a Hugging Face model's name or folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    precision: Annotated[PrecisionChoice, typer.Option(help="fp16 stores in half.")] = PrecisionChoice.FP32,
    batch: Annotated[int | None, typer.Option(min=1, help="The largest batch; 1 by default.")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="The most tokens, an image's side or a sound's length.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a model to a .pte file."""
    # torch and its libraries warn of things that a user of this command cannot change.
    warnings.simplefilter("ignore")
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        with console.progress() as progress:
            progress("Importing PyTorch", 0, 0)
            from vkdelegate.tools.exporting import export_source

            export_source(source, output, precision.value, batch, length, progress)
    except ModuleNotFoundError as error:
        extra = "hf" if error.name == "transformers" else "export"
        raise ExportError(
            f"exporting needs {error.name}. Install vkdelegate with its [{extra}] extra: `pip install '.[{extra}]'`"
        ) from error
    _report_file(ProgramFile(output), as_json, is_brief=True)


@app.command()
def run(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    inputs: Inputs = None,
    method: MethodName = "forward",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Run a model once. The outputs are saved as output_0, output_1 and so on."""
    file = ProgramFile(model)
    arrays = read_inputs(inputs or [], MethodSummary(file, method).inputs)
    with _load(file, device) as program:
        results = program.run(*arrays, method=method)
    write_outputs(output, results)
    described = [{"name": f"output_{n}", "dtype": str(x.dtype), "shape": x.shape} for n, x in enumerate(results)]
    if as_json:
        console.print_json({"device": program.device_name, "file": str(output), "outputs": described})
        return
    print(f"Ran on {program.device_name}, and wrote {output}")
    for item, array in zip(described, results):
        print(f"  {item['name']}: {describe(str(array.dtype), array.shape)}")


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Show a model's inputs, outputs and operators. This needs no GPU."""
    _report_file(ProgramFile(model), as_json, is_brief=False)


def _report_file(file: ProgramFile, as_json: bool, is_brief: bool) -> None:
    methods = [MethodSummary(file, name) for name in file.methods]
    weight_bytes = sum(map(len, file.named_data.values()))
    if as_json:
        sizes = {"file": file.name, "file_bytes": len(file.data), "weight_bytes": weight_bytes}
        console.print_json({**sizes, "methods": [method.as_json() for method in methods]})
        return
    print(f"{file.name}: {len(file.data) / 1e6:.1f} MB, of which {weight_bytes / 1e6:.1f} MB are weights")
    for method in methods:
        print("\n".join(method.lines(lists_operators=not is_brief)))


@app.command()
def bench(
    model: Model,
    inputs: Inputs = None,
    runs: Annotated[int | None, typer.Option(min=1, help="Timed runs; by default as many as take 2 seconds.")] = None,
    method: MethodName = "forward",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time a model from host to host. Without input files, inputs are made up at their largest sizes."""
    file = ProgramFile(model)
    expected = MethodSummary(file, method).inputs
    arrays = read_inputs(inputs, expected) if inputs else made_up_inputs(expected)
    start = time.perf_counter()
    with _load(file, device) as program:
        load_seconds = time.perf_counter() - start

        def timed_runs(least: int, seconds: float) -> list[float]:
            times: list[float] = []
            deadline = time.perf_counter() + seconds
            while len(times) < least or time.perf_counter() < deadline:
                start = time.perf_counter()
                program.run(*arrays, method=method)
                times.append((time.perf_counter() - start) * 1e3)
            return times

        timed_runs(1, 0.3)  # lets the GPU's clock rise
        times = timed_runs(runs, 0) if runs else timed_runs(3, 2)
    fastest, median, slow = map(float, np.percentile(times, [0, 50, 90]))
    if as_json:
        timings = {"runs": len(times), "median_ms": median, "min_ms": fastest, "p90_ms": slow}
        console.print_json({"device": program.device_name, "load_seconds": load_seconds, **timings})
        return
    print(f"{program.device_name}: loaded in {load_seconds:.2f} s")
    print(f"{median:.3f} ms a run (median of {len(times)}; fastest {fastest:.3f}, 90th percentile {slow:.3f})")


def main() -> None:
    console.show_warnings()
    try:
        app()
    except VkDelegateError as error:
        console.messages.print(f"error: {error}")
        sys.exit(1)
