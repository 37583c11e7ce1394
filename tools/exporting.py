"""The work of `vkdelegate export`. Importing it imports torch."""

import importlib.util
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch
from torch.export import ExportedProgram

from vkdelegate.backend.exporter import check_destination, write_program
from vkdelegate.backend.modules import as_names
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.quantizer import Recipe, quantize_program
from vkdelegate.backend.settings import Settings
from vkdelegate.serialization.errors import ExportError, InputError, VkDelegateError
from vkdelegate.shaders.toolchain import Progress


@dataclass(frozen=True)
class Request:
    source: str
    task: str | None
    batch: int | None
    length: int | None
    recipe: Recipe | None


def load_pt2(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise ExportError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise ExportError(
            f"{path} is not a program written by torch.export.save. "
            "For a GGUF, safetensors or ONNX file, give the name or folder of the Hugging Face model that it came from"
        )
    try:
        return torch.export.load(path)
    except Exception as error:
        raise ExportError(
            f"{path} is not a program written by torch.export.save, or has an operator that needs --plugin: {error}"
        ) from error


def import_files(paths: Sequence[Path]) -> list[ModuleType]:
    """Run the Python files that a user names, such as one that registers an operator."""
    modules = []
    for path in paths:
        spec = importlib.util.spec_from_file_location(f"vkdelegate_plugin_{path.stem}", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise InputError(f"{path} is not a Python file")
        modules.append(importlib.util.module_from_spec(spec))
        try:
            spec.loader.exec_module(modules[-1])
        except VkDelegateError:
            raise
        except Exception as error:
            raise InputError(f"{path} raised {type(error).__name__}: {error}") from error
    return modules


def _capture_task(
    request: Request, settings: Settings
) -> tuple[Mapping[str, ExportedProgram], dict[str, bytes], Settings]:
    from vkdelegate.tools.tasks.choice import CAPTURES
    from vkdelegate.tools.tasks.task import TaskRequest

    captured = CAPTURES[str(request.task)](
        TaskRequest(request.source, request.batch, request.length, settings.precision)
    )
    settings = replace(settings, fp32_modules=[*settings.fp32_modules, *as_names(captured.fp32_modules)])
    return captured.methods, captured.model.as_appendix(), settings


def export_source(request: Request, output: Path, settings: Settings, progress: Progress) -> None:
    check_destination(output, request.source)
    source, appendix = request.source, {}
    exported: ExportedProgram | Mapping[str, ExportedProgram]
    if source.lower().endswith(".pt2") or Path(source).is_file():
        progress("Reading the program", 0, 0)
        exported = load_pt2(Path(source))
        if request.batch or request.length or request.task:
            raise ExportError("a .pt2 file has its inputs and shapes already. Leave out --batch, --length and --task")
    elif request.task == "text-generation":
        if request.batch not in (None, 1):
            raise ExportError("a language model generates one sequence at a time. Leave out --batch")
        progress("Loading and tracing the model", 0, 0)
        from vkdelegate.tools.language_models import capture_language_model

        exported, text_model = capture_language_model(source, request.length, settings.precision)
        appendix = text_model.as_appendix()
    elif request.task:
        progress("Loading, tracing and checking the model", 0, 0)
        exported, appendix, settings = _capture_task(request, settings)
    else:
        progress("Loading and tracing the model", 0, 0)
        from vkdelegate.tools.pretrained import capture_pretrained

        exported = capture_pretrained(source, request.batch or 1, request.length)
    if request.recipe:
        progress("Quantizing", 0, 0)
        for program in exported.values() if isinstance(exported, Mapping) else [exported]:
            quantize_program(program, request.recipe)
    progress("Lowering to Vulkan", 0, 0)
    write_program(exported, output, BasePartitioner(settings), appendix)
