"""Reads photos as people have them, and brings them to the size that a model takes."""

import io
import os
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.task import Array, library
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import Framing

_MOST_RESIZED_PIXELS = 1 << 26
_LEVELS_IN_A_BYTE_STEP = 257  # 65,535 / 255


def pillow(module: str) -> Any:
    return library(f"PIL.{module}", "pillow", "image")


def read_photo(source: Any) -> Any:
    """An upright RGB image of Pillow's. Alpha is dropped, as transformers drops it."""
    images = pillow("Image")
    if isinstance(source, images.Image):
        return _upright_rgb(source)
    if hasattr(source, "__array__"):
        return _upright_rgb(images.fromarray(_checked_pixels(np.asarray(source))))
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(f"a photo is a path, bytes, an array or a Pillow image, but got {type(source).__name__}")
    name = "the photo's bytes" if isinstance(source, bytes) else source
    try:
        with images.open(io.BytesIO(source) if isinstance(source, bytes) else source) as photo:
            return _upright_rgb(photo)
    except images.UnidentifiedImageError as error:
        raise InputError(f"cannot read {name}: Pillow knows no such image format. Save it as JPEG or PNG") from error
    except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
        raise InputError(f"cannot read {name}: {getattr(error, 'strerror', None) or error}") from error


def _checked_pixels(pixels: Array) -> Array:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InputError(
            "a photo's array must be uint8 [height, width], or [height, width, 3 or 4] in RGB order, "
            f"but is {pixels.dtype} {list(pixels.shape)}"
        )
    return pixels


def _upright_rgb(photo: Any) -> Any:
    if not photo.width or not photo.height:
        raise InputError("the photo has no pixels")
    if photo.mode in ("I", "F"):
        raise InputError("the photo has 32-bit values, whose range is unknown. Save it with 8 or 16 bits")
    photo = pillow("ImageOps").exif_transpose(photo)
    if photo.mode.startswith("I;16"):  # Pillow would clip these to 255
        photo = pillow("Image").fromarray(np.rint(np.asarray(photo) / _LEVELS_IN_A_BYTE_STEP).astype(np.uint8))
    photo.info.pop("transparency", None)
    return photo.convert("RGB")


def _resized_shape(height: int, width: int, framing: Framing) -> tuple[int, int]:
    """The roundings are those of transformers, since one pixel more moves every box."""
    if framing.size:
        return framing.size[0], framing.size[1]
    short, long = sorted((height, width))
    wanted: float = framing.short_side
    if framing.long_side and long / short * wanted > framing.long_side:
        wanted = framing.long_side * short / long
    if round(wanted) != short:
        short, long = round(wanted), int(wanted * long / short)
    short, long = short - short % framing.multiple, long - long % framing.multiple
    return (short, long) if height <= width else (long, short)


def framed(photo: Any, framing: Framing, smallest_side: int = 1) -> Array:
    """As uint8 [1, height, width, 3]."""
    height, width = _resized_shape(photo.height, photo.width, framing)
    if min(height, width) < smallest_side or height * width > _MOST_RESIZED_PIXELS:
        raise InputError(f"a photo of {photo.width}x{photo.height} pixels is too narrow for the model. Crop it")
    photo = photo.resize((width, height), framing.resample)
    if framing.crop:
        halve = round if framing.rounds_margin else int
        top, left = halve((height - framing.crop[0]) / 2), halve((width - framing.crop[1]) / 2)
        photo = photo.crop((left, top, left + framing.crop[1], top + framing.crop[0]))
    return np.array(photo).reshape(1, photo.height, photo.width, 3)
