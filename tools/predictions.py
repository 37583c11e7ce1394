"""Shows the answers of a pipeline: as a table, or as boxes on a photo."""

import colorsys
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.photos import pillow, read_photo
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write
from vkdelegate.tools import console

_LONGEST_NAME = 60
_NUMBERS_SHOWN = 6
_STROKES_IN_A_SIDE = 300
_STROKES_IN_A_LETTER = 7
_HUES = 360


def _rows(answer: Any) -> Iterator[dict[str, Any]]:
    if isinstance(answer, list):
        for item in answer:
            yield from _rows(item)
    elif isinstance(answer, np.ndarray):
        more = f" ... ({answer.size} numbers)" if answer.size > _NUMBERS_SHOWN else ""
        yield {"embedding": " ".join(f"{number:7.4f}" for number in answer[:_NUMBERS_SHOWN]) + more}
    elif "chunks" in answer:
        yield from _rows(answer["chunks"])
    elif "box" in answer:
        yield {"label": answer["label"], "score": answer["score"], **answer["box"]}
    else:
        seconds = zip(("start", "end"), answer.get("timestamp", ()))
        times = {key: None if time is None else f"{time:.2f}" for key, time in seconds}
        others = {key: value for key, value in answer.items() if key != "timestamp"}
        yield times | {key: value.strip() if isinstance(value, str) else value for key, value in others.items()}


def print_answers(names: Sequence[str], answers: Sequence[Any]) -> None:
    rows = []
    for name, answer in zip(names, answers):
        short = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME // 2]}...{name[-_LONGEST_NAME // 2 :]}"
        first, *others = list(_rows(answer)) or [{"note": "nothing found"}]
        rows += [{"input": short, **first}, *others]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    console.print_table(columns, ([row.get(column) for column in columns] for row in rows))


def image_format(path: Path) -> str:
    images = pillow("Image")
    name: str = images.registered_extensions().get(path.suffix.lower(), "")
    if name not in images.SAVE:
        raise InputError(f"cannot tell an image format from the name {path}. End it with .png or .jpg")
    return name


def draw_boxes(source: str, objects: Sequence[dict[str, Any]], path: Path) -> None:
    photo = read_photo(source)
    canvas, stroke = pillow("ImageDraw").Draw(photo), max(max(photo.size) // _STROKES_IN_A_SIDE, 2)
    font = pillow("ImageFont").load_default(stroke * _STROKES_IN_A_LETTER)
    for item in objects:
        hue = zlib.crc32(item["label"].encode()) % _HUES / _HUES
        colour = tuple(int(255 * share) for share in colorsys.hsv_to_rgb(hue, 0.7, 1))
        box, caption = list(item["box"].values()), f"{item['label']} {item['score']:.2f}"
        corner = max(box[0], 0) + stroke, max(box[1], 0)
        canvas.rectangle(box, outline=colour, width=stroke)
        canvas.rectangle(canvas.textbbox(corner, caption, font), fill=colour)
        canvas.text(corner, caption, "black", font)
    with atomic_write(path) as file:
        photo.save(file, image_format(path))
