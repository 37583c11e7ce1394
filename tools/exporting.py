"""The work of `vkdelegate export`. Importing it imports torch."""

from pathlib import Path

import torch
from torch.export import ExportedProgram

from vkdelegate.backend.exporter import check_destination, write_program
from vkdelegate.partitioner import VulkanPartitioner
from vkdelegate.serialization.errors import ExportError
from vkdelegate.shaders.toolchain import Progress


def _load_pt2(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise ExportError(f"there is no file {path}")
    try:
        return torch.export.load(path)
    except Exception as error:
        raise ExportError(f"{path} is not a program written by torch.export.save: {error}") from error


def export_source(
    source: str, output: Path, partitioner: VulkanPartitioner, batch: int | None, length: int | None, progress: Progress
) -> None:
    check_destination(output)
    if source.lower().endswith(".pt2") or Path(source).is_file():
        if batch or length:
            raise ExportError("a .pt2 file has its shapes already. Leave out --batch and --length")
        progress("Reading the program", 0, 0)
        exported = _load_pt2(Path(source))
    else:
        progress("Loading and tracing the model", 0, 0)
        from vkdelegate.tools.pretrained import capture_pretrained

        exported = capture_pretrained(source, batch or 1, length)
    progress("Lowering to Vulkan", 0, 0)
    write_program(exported, output, partitioner)
