"""`export` and `inspect`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.graph import Recipe
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.task_model import task_of
from vkdelegate.tools import console
from vkdelegate.tools.commands import common
from vkdelegate.tools.summary import MethodSummary

_ONE_TOKEN = {"": [1, 1]}

Task = Literal[
    "text-generation",
    "text2text-generation",
    "automatic-speech-recognition",
    "sentence-embedding",
    "text-classification",
    "image-classification",
    "object-detection",
]


def export(
    source: Annotated[str, typer.Argument(help="A .pt2 or .gguf file, or a Hugging Face model's name or folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte file to write.")],
    precision: common.Precision = "fp32",
    task: Annotated[Task | None, typer.Option(help="Put all that this task needs in the file.")] = None,
    quantize: Annotated[Recipe | None, typer.Option(help="For linear layers, experts and embeddings.")] = None,
    calibrate: Annotated[Path | None, typer.Option(help="A text file, which makes 4 bits more accurate.")] = None,
    keep_fp32: common.KeepFp32 = None,
    batch: Annotated[int | None, typer.Option(min=1, help="The largest batch; 1 unless a task picks one.")] = None,
    length: Annotated[
        int | None, typer.Option(min=1, help="The most tokens, an image's side or a sound's length.")
    ] = None,
    typical_shape: Annotated[
        list[str] | None, typer.Option(help="Give this shape a plan of its own: 1x128, or NAME=1x128,NAME=1x64.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(help=f"Also store a plan for {common.TARGET_NAMES}.")] = None,
    storage: common.Storage = None,
    compiler: common.Compiler = None,
    plugins: common.Plugins = None,
    as_json: common.Json = False,
) -> None:
    """Export a model to a .pte file."""
    with common.needing_torch("exporting"), console.progress() as progress:
        progress("Importing PyTorch", 0, 0)
        from vkdelegate.backend.settings import make_settings
        from vkdelegate.tools.exporting import Request, export_source, import_files

        import_files(plugins or ())
        shapes = [*map(_parse_shapes, typical_shape or ()), *[_ONE_TOKEN] * (task == "text-generation")]
        settings = make_settings(precision, storage or "buffer", target or (), compiler, keep_fp32 or (), shapes)
        request = Request(source, task, batch, length, quantize, calibrate)
        export_source(request, output, settings, progress)
    _report_file(ProgramFile(output), as_json, is_brief=True)


def _parse_shapes(text: str) -> dict[str, list[int]]:
    items = (item.rpartition("=") for item in text.split(","))
    try:
        return {name.strip(): [int(size) for size in shape.lower().split("x")] for name, _, shape in items}
    except ValueError as error:
        raise InputError(f"--typical-shape takes sizes such as 1x128 or input_ids=1x128, but is '{text}'") from error


def inspect(model: common.Model, as_json: common.Json = False) -> None:
    """Show a model's inputs, outputs, operators and stored plans. This needs no GPU."""
    _report_file(ProgramFile(model), as_json, is_brief=False)


def _report_file(file: ProgramFile, as_json: bool, is_brief: bool) -> None:
    methods = [MethodSummary(file, name) for name in file.methods]
    weight_bytes = sum(map(len, file.named_data.values()))
    task = task_of(file)
    if as_json:
        sizes = {"file": file.name, "file_bytes": len(file.data), "weight_bytes": weight_bytes}
        console.print_json({**sizes, "task": task, "methods": [method.as_json() for method in methods]})
        return
    console.say(f"{file.name}: {len(file.data) / 1e6:.1f} MB, of which {weight_bytes / 1e6:.1f} MB are weights")
    if task:
        console.say(f"Its task is {task}, which `vkdelegate predict` runs")
    for method in methods:
        console.say(*method.lines(lists_operators=not is_brief))
