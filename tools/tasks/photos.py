"""Finds out what an image processor does, by trying it, so that no processor needs code of its own."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from vkdelegate.runtime.tasks.photos import framed
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import Framing
from vkdelegate.tools.tasks.task import load_processor

# Wide, tall and narrow, with margins that are odd and even.
_TRIAL_SHAPES = ((301, 403), (517, 333), (240, 707), (375, 500), (427, 640), (350, 350))
_TRIAL_CELLS = 24
_WHITE = 255
_LEVELS_OFF = 2.5  # torchvision's filters round otherwise than Pillow's
_MULTIPLES = (1, 16, 32)
_USUAL_CROP_SHARE = 224 / 256


def trial_photo(height: int, width: int) -> Image.Image:
    """Cells of colour with sharp edges, which show a shift of one pixel."""
    cells = np.random.default_rng(0).integers(64, 192, (_TRIAL_CELLS, _TRIAL_CELLS, 3), np.uint8)
    return Image.fromarray(cells).resize((width, height), Image.Resampling.NEAREST)


def load_image_processor(name: str) -> Any:
    """Pillow resizes on the device, so its backend is the one that can be matched exactly."""
    return load_processor(transformers.AutoImageProcessor, name, backend="pil")


def _pixel_values(processor: Any, photo: Image.Image) -> torch.Tensor:
    values: torch.Tensor = processor(images=photo, return_tensors="pt")["pixel_values"]
    return values


class Normalization(torch.nn.Module):
    """From uint8 [1, height, width, 3] in RGB to the model's `pixel_values`."""

    scale: torch.Tensor
    black: torch.Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()

        def response(colour: str) -> torch.Tensor:
            values = _pixel_values(processor, Image.new("RGB", _TRIAL_SHAPES[-1], colour))
            if values.ndim != 4 or values.shape[:2] != (1, 3):
                raise ExportError(f"{type(processor).__name__} does not make one RGB image. Leave out --task")
            return values[0, :, values.shape[2] // 2, values.shape[3] // 2, None, None].float()

        self.register_buffer("black", response("black"))
        self.register_buffer("scale", (response("white") - self.black) / _WHITE)
        self._is_bgr = bool(response("blue")[0] != self.black[0])

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        channels = pixels.permute(0, 3, 1, 2).float()
        return ((channels.flip(1) if self._is_bgr else channels) * self.scale + self.black).contiguous()


def _timm_framings(config: dict[str, Any]) -> Iterator[Framing]:
    crop, resample = list(config["input_size"][1:]), int(Image.Resampling[config["interpolation"].upper()])
    size = [int(side / config["crop_pct"]) for side in crop]
    yield Framing(resample, short_side=size[0], crop=crop, rounds_margin=True)
    yield Framing(resample, size=size, crop=crop, rounds_margin=True)


def _framings(processor: Any, result_size: list[int]) -> Iterator[Framing]:
    """What the processor's settings could mean. Processors read the same settings in different ways."""
    if hasattr(processor, "data_config"):
        yield from _timm_framings(processor.data_config)
        return
    size, resample = dict(processor.size or {}), int(processor.resample or 0)
    if size.get("height"):
        yield Framing(resample, size=[size["height"], size["width"]])
        yield Framing(resample, size=[size["height"], size["width"]], crop=result_size)
    if (short := size.get("shortest_edge")) and size.get("longest_edge"):
        limited = Framing(resample, short_side=short, long_side=size["longest_edge"])
        yield from (replace(limited, multiple=multiple) for multiple in _MULTIPLES)
    elif short:
        enlarged = int(short / (getattr(processor, "crop_pct", None) or _USUAL_CROP_SHARE))
        for side in (short, enlarged):
            yield Framing(resample, short_side=side, crop=result_size)
            yield Framing(resample, size=[side, side], crop=result_size)


def find_framing(name: str, processor: Any, normalization: Normalization) -> Framing:
    photos = [trial_photo(*shape) for shape in _TRIAL_SHAPES]
    expected = [_pixel_values(processor, photo) for photo in photos]

    def matches(framing: Framing, photo: Image.Image, values: torch.Tensor) -> bool:
        ours = normalization(torch.from_numpy(framed(photo, framing)))
        return ours.shape == values.shape and bool(((ours - values) / normalization.scale).abs().max() < _LEVELS_OFF)

    for framing in _framings(processor, list(expected[0].shape[2:])):
        if all(matches(framing, photo, values) for photo, values in zip(photos, expected)):
            return framing
    raise ExportError(
        f"the {type(processor).__name__} of {name} does more than resize, crop and normalize a photo, so results would "
        "differ from transformers'. Export it without --task, and prepare its pixels yourself"
    )
