"""`predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from vkdelegate.runtime.options import DEFAULT_TIMEOUT, Options
from vkdelegate.runtime.program import Program
from vkdelegate.runtime.tasks.pipelines import Pipeline
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.task_model import DetectionModel, TextClassModel, read_task_model
from vkdelegate.tools import console
from vkdelegate.tools.commands import common
from vkdelegate.tools.predictions import draw_boxes, image_format, print_answers


def predict(
    model: common.Model,
    inputs: Annotated[
        list[str], typer.Argument(help="Texts, or files of photos or sound. '-' is the lines of standard input.")
    ],
    query: Annotated[str | None, typer.Option(help="Classify each text as the second of a pair, after this.")] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="How many labels to give.")] = None,
    prompt_name: Annotated[str | None, typer.Option(help="Put this prompt of an embedding model first.")] = None,
    threshold: Annotated[float | None, typer.Option(help="The score that an object must exceed.")] = None,
    draw: Annotated[Path | None, typer.Option(help="Write the photo with its boxes to this file.")] = None,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Give the times of phrases or words.")] = False,
    language: Annotated[str | None, typer.Option(help="The spoken language; detected by default.")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Translate speech into English.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="For a text, or a window of sound.")] = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    timeout: common.Timeout = DEFAULT_TIMEOUT,
    as_json: common.Json = False,
) -> None:
    """Run the task of a model that was exported with --task."""
    file = ProgramFile(model)
    task = read_task_model(file)
    names = [name for given in inputs for name in (_lines_of_standard_input() if given == "-" else [given])]
    if query is not None and not isinstance(task, TextClassModel):
        raise InputError(f"--query is for text-classification, but the model's task is {task.task}")
    if draw:
        if not isinstance(task, DetectionModel) or len(names) != 1:
            raise InputError("--draw needs a model for object-detection, and one photo")
        common.check_output(draw, model, *names)
        image_format(draw)
    items: list[Any] = names if query is None else [{"text": query, "text_pair": name} for name in names]
    options = {
        "top_k": top_k,
        "prompt_name": prompt_name,
        "threshold": threshold,
        "return_timestamps": timestamps or None,
        "language": language,
        "task": "translate" if translate else None,
        "max_new_tokens": max_new_tokens,
    }
    given = {name: value for name, value in options.items() if value is not None}
    is_single = len(items) == 1 and "-" not in inputs
    with (
        console.progress() as progress,
        Program(file, Options(device, profile, compiler, None, timeout, progress)) as program,
    ):
        result = Pipeline(program, progress)(items[0] if is_single else items, **given)
    if as_json:
        console.print_json(result.tolist() if isinstance(result, np.ndarray) else result)
    else:
        print_answers(names, [result] if is_single else result)
    if draw:
        draw_boxes(names[0], result if is_single else result[0], draw)


def _lines_of_standard_input() -> list[str]:
    try:
        return [line.decode("utf-8-sig") for line in sys.stdin.buffer.read().splitlines()]
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 ({error.reason}). Save the text as UTF-8") from error
