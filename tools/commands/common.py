"""Arguments and steps that several commands share."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated

import typer

from vkdelegate.runtime.options import Options
from vkdelegate.runtime.program import Program
from vkdelegate.serialization import graph
from vkdelegate.serialization.errors import ExportError, InputError
from vkdelegate.serialization.files import destination_problem
from vkdelegate.serialization.profiles import PROFILES
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console

_EXTRAS = {"transformers": "hf", "torch": "export", "executorch": "export", "torchao": "export"}
TARGET_NAMES = f"a profile ({', '.join(PROFILES)}) or a file from `doctor --json`"

Model = Annotated[Path, typer.Argument(help="A .pte file.")]
Inputs = Annotated[list[str] | None, typer.Argument(help=".npy, .npz or .safetensors files, in order or as NAME=FILE.")]
Data = Annotated[list[Path] | None, typer.Option(help="A .ptd file with the model's weights.")]
Device = Annotated[str | None, typer.Option(help="A device's number, or part of its name.")]
Profile = Annotated[str | None, typer.Option(help=f"Restrict the device to {TARGET_NAMES}.")]
Compiler = Annotated[str | None, typer.Option(help="The glslc or glslangValidator to use.")]
Storage = Annotated[graph.StorageKind | None, typer.Option(help="Where activations are kept.")]
Precision = Annotated[graph.Precision, typer.Option(help="fp16 stores in half, and fp16-fast also multiplies in half.")]
KeepFp32 = Annotated[
    list[str] | None, typer.Option("--keep-fp32", help="A module's path or class to keep in single under fp16.")
]
Plugins = Annotated[
    list[Path] | None, typer.Option("--plugin", help="A Python file to run first, which registers an operator.")
]
Timeout = Annotated[float, typer.Option(help="Seconds until a run fails.")]
MethodName = Annotated[str, typer.Option("--method", help="The method to run.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Quick = Annotated[bool, typer.Option("--quick", help="Do less, in less time.")]


def matches(pattern: str, name: str) -> bool:
    return fnmatch(name.lower(), f"*{pattern.lower()}*")


def check_output(path: Path | None, *sources: str | Path) -> None:
    if path and (problem := destination_problem(path, sources)):
        raise InputError(problem)


def load_with_progress(file: ProgramFile, options: Options) -> Program:
    with console.progress() as progress:
        return Program(file, replace(options, progress=progress))


@contextmanager
def needing_torch(activity: str) -> Iterator[None]:
    """Around imports of torch and its libraries, which warn of things that a command's user cannot change."""
    warnings.simplefilter("ignore")
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    try:
        yield
    except ImportError as error:
        if not (extra := _EXTRAS.get(error.name or "")):
            # transformers names the package that a particular model needs, such as timm.
            raise ExportError(f"{activity} needs a package that is missing or broken: {str(error).strip()}") from error
        raise ExportError(
            f"{activity} needs {error.name}. Install vkdelegate with its [{extra}] extra: `pip install '.[{extra}]'`"
        ) from error
