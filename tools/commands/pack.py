"""`pack`."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from vkdelegate.runtime.imported import ImportedGraph
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.serialization.profiles import TARGET_SETS, device_of, labelled, named_targets
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.repacking import Piece
from vkdelegate.tools import console
from vkdelegate.tools.arrays import input_paths, read_inputs
from vkdelegate.tools.commands import common
from vkdelegate.tools.conversion import sized_by_example
from vkdelegate.tools.summary import MethodSummary

_TARGET_HELP = f"Store plans for {', '.join(TARGET_SETS)}, or {common.TARGET_NAMES}. May be repeated."
_EXAMPLES_HELP = "Only for a file of ExecuTorch's own backend with dynamic sizes: inputs that are below each bound."


def pack(
    model: common.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .pte to write; it may be MODEL itself.")],
    examples: Annotated[list[str] | None, typer.Argument(help=_EXAMPLES_HELP)] = None,
    target: Annotated[list[str] | None, typer.Option(help=_TARGET_HELP)] = None,
    data: common.Data = None,
    compiler: common.Compiler = None,
) -> None:
    """Add stored plans to a model, with its tuning, for apps and for devices without a shader compiler."""
    names, options = target or [], Options(compiler=compiler)
    try:
        with atomic_write(output) as packed:
            pieces, lines = _packed(ProgramFile(model, data), output, names, examples or [], options)
            packed.writelines(pieces)
            del pieces
            gc.collect()  # ends every mapping of the model, which the output may be about to replace
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    console.say(*lines, f"Wrote {output}")


def _packed(
    file: ProgramFile, output: Path, names: list[str], examples: list[str], options: Options
) -> tuple[list[Piece], list[str]]:
    """The new file, and what to say of it."""
    from vkdelegate.tools.packing import Packer

    targets = named_targets(names)
    common.check_output(output, *file.external_paths, *names)
    sized: dict[str, ImportedGraph] = {}
    for method, arguments in _by_method(examples, file).items():
        common.check_output(output, *input_paths(arguments))
        inputs = read_inputs(arguments, MethodSummary(file, method).inputs)
        sized |= sized_by_example(file, file.method(method), inputs, options)
    devices = {label: device_of(name) for label, name in labelled(names).items()}
    with console.progress() as progress:
        packer = Packer(file, targets, devices, replace(options, progress=progress))
        pieces = packer.pack(sized)
    tuning = {name: f", as tuned on {device}" for name, device in packer.tuned_on.items()}
    lines = [f"Stored plans for {name}{tuning.get(name, '')}" for name in targets]
    return pieces, lines + [f"Its weights stay in {path}" for path in file.external_paths]


def _by_method(examples: list[str], file: ProgramFile) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for example in examples:
        prefix, _, rest = example.partition(":")
        method, argument = (prefix, rest) if rest and prefix in file.methods else ("forward", example)
        grouped.setdefault(method, []).append(argument)
    return grouped
