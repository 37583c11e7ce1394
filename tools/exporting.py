"""The work of `vkdelegate export`. Importing it imports torch."""

import importlib.util
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch
from torch.export import ExportedProgram
from torch.torch_version import TorchVersion

from vkdelegate.backend.calibration import read_text, sole_method, text_samples
from vkdelegate.backend.exporter import check_destination, write_program
from vkdelegate.backend.modules import as_names
from vkdelegate.backend.partitioning import BasePartitioner
from vkdelegate.backend.progress import report, reporting_to
from vkdelegate.backend.quantizer import check_recipe, quantize_program
from vkdelegate.backend.settings import Settings
from vkdelegate.serialization.errors import ExportError, InputError, VkDelegateError
from vkdelegate.serialization.graph import Precision, Recipe
from vkdelegate.shaders.toolchain import Progress
from vkdelegate.tools.tasks.task import Captured, TaskRequest

_TESTED_TRANSFORMERS = "5.27"


@dataclass(frozen=True)
class Request:
    source: str
    task: str | None
    batch: int | None
    length: int | None
    recipe: Recipe | None
    calibration: Path | None = None


def load_pt2(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise ExportError(f"there is no file {path}")
    if not zipfile.is_zipfile(path):
        raise ExportError(
            f"{path} is not a program written by torch.export.save. "
            "For a GGUF file, add --task text-generation. "
            "For a safetensors or ONNX file, give the name or folder of the Hugging Face model that it came from"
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


def export_source(request: Request, output: Path, settings: Settings, progress: Progress) -> None:
    check_destination(output, request.source, str(request.calibration or ""))
    check_recipe(request.recipe, is_calibrated=request.calibration is not None)
    text = read_text(request.calibration) if request.calibration else None
    with reporting_to(progress):
        with _suspecting_old_transformers():
            captured = _capture(request, settings.precision)
        if request.recipe:
            report("Quantizing")
            samples = [] if text is None else text_samples(sole_method(captured.methods), text, request.source)
            for program in captured.methods.values():
                quantize_program(program, request.recipe, samples)
        settings = replace(settings, fp32_modules=[*settings.fp32_modules, *as_names(captured.fp32_modules)])
        report("Lowering to Vulkan")
        write_program(captured.methods, output, BasePartitioner(settings), captured.appendix)


def has_old_transformers() -> bool:
    library = sys.modules.get("transformers")
    return library is not None and TorchVersion(library.__version__) < _TESTED_TRANSFORMERS


@contextmanager
def _suspecting_old_transformers() -> Iterator[None]:
    """T5, recurrent layers and GGUF files rest on parts of it that older versions lack."""
    try:
        yield
    except ExportError as error:
        if not has_old_transformers():
            raise
        raise ExportError(f"{error}\nUpgrading transformers to {_TESTED_TRANSFORMERS} or later may help") from error


def _capture(request: Request, precision: Precision) -> Captured:
    """Only a Hugging Face model needs transformers, so what imports that is imported late."""
    source = request.source
    is_gguf = source.lower().endswith(".gguf") and request.task == "text-generation"
    if source.lower().endswith(".pt2") or (Path(source).is_file() and not is_gguf):
        report("Reading the program")
        exported = load_pt2(Path(source))
        if request.batch or request.length or request.task:
            raise ExportError("a .pt2 file has its inputs and shapes already. Leave out --batch, --length and --task")
        return Captured({"forward": exported})
    report("Loading the model")
    if request.task == "text-generation":
        from vkdelegate.tools.language_models import capture_language_model

        if request.batch not in (None, 1):
            raise ExportError("a language model generates one sequence at a time. Leave out --batch")
        exported, text_model = capture_language_model(source, request.length, precision)
        return Captured({"forward": exported}, text_model.as_appendix())
    if request.task:
        from vkdelegate.tools.tasks.choice import CAPTURES

        return CAPTURES[request.task](TaskRequest(source, request.batch, request.length, precision))
    from vkdelegate.tools.pretrained import capture_pretrained

    return Captured({"forward": capture_pretrained(source, request.batch or 1, request.length)})
