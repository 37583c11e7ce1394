"""Reads recordings as people have them, a block at a time, so that length costs no memory."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.task import Array, library
from vkdelegate.serialization.errors import InputError

_BLOCK = 1 << 16
_MOST_CHANNELS = 8
_LOWEST_RATE, _HIGHEST_RATE = 1_000, 768_000


class Sound:
    """Mono samples at `rate`. Making one reads it through, which counts them and finds a fault before any work."""

    def __init__(self, source: Any, rate: int) -> None:
        self._rate = self._array_rate = rate
        if isinstance(source, Mapping):
            if "sampling_rate" not in source or not ("raw" in source or "array" in source):
                raise InputError(f"a sound needs 'sampling_rate', and 'raw' or 'array', but has {list(source)}")
            self._array_rate, source = source["sampling_rate"], np.asarray(source.get("raw", source.get("array")))
        if hasattr(source, "__array__"):
            source = _by_channel(np.asarray(source))
        elif not isinstance(source, str | os.PathLike | bytes):
            raise InputError(f"a sound is a path, bytes, an array or a dict, but got {type(source).__name__}")
        elif not isinstance(source, bytes) and os.path.exists(source) and not os.path.isfile(source):
            raise InputError(f"cannot read {source}: a sound is read more than once, so it must be a regular file")
        self._source = source
        self._name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the sound"
        self.length = sum(map(len, self.blocks()))
        if not self.length:
            raise InputError(f"{self._name} holds no samples")

    def blocks(self) -> Iterator[Array]:
        with self._opened() as (rate, blocks):
            if not isinstance(rate, Real) or not _LOWEST_RATE <= float(rate) <= _HIGHEST_RATE:
                raise InputError(f"{self._name} has a rate of {rate!r}, outside {_LOWEST_RATE} to {_HIGHEST_RATE} Hz")
            mono = map(self._mono, blocks)
            if rate == self._rate:
                yield from mono
                return
            resampler = library("soxr", "soxr", "audio").ResampleStream(rate, self._rate, 1)
            yield from map(resampler.resample_chunk, mono)
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _mono(self, block: Array) -> Array:
        samples: Array = block.mean(1, dtype=np.float32)
        if not np.isfinite(samples).all():
            raise InputError(f"{self._name} has samples that are NaN or infinite")
        return samples / -np.float32(np.iinfo(block.dtype).min) if block.dtype.kind == "i" else samples

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Iterator[Array]]]:
        source = self._source
        if isinstance(source, np.ndarray):
            yield self._array_rate, (source[start : start + _BLOCK] for start in range(0, len(source), _BLOCK))
            return
        soundfile = library("soundfile", "soundfile", "audio")
        try:
            with (
                io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb") as stream,
                soundfile.SoundFile(stream) as file,
            ):
                yield file.samplerate, _blocks_of(file)
        except OSError as error:
            raise InputError(f"cannot read {self._name}: {error.strerror}") from error
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"cannot read {self._name}: {error.error_string} Give a whole WAV, FLAC, MP3 or Ogg file"
            ) from error


def _blocks_of(file: Any) -> Iterator[Array]:
    file.seekable = lambda: False  # or soundfile seeks after each read, which garbles the next frames of an MP3
    while len(block := file.read(_BLOCK, "float32", always_2d=True)):
        yield block


def _by_channel(samples: Array) -> Array:
    """As [sample, channel]. Libraries differ in which comes first."""
    is_sound = samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)
    if not is_sound or samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise InputError(
            f"a sound's array holds floats, int16 or int32 in up to {_MOST_CHANNELS} channels, "
            f"but is {samples.dtype} {list(samples.shape)}"
        )
    if samples.ndim == 1 or not samples.size:
        return samples.reshape(-1, 1)
    return samples if samples.shape[0] >= samples.shape[1] else samples.T


class Tape:
    """Gives stretches of a sound. None may begin before the one before it did."""

    def __init__(self, sound: Sound) -> None:
        self._blocks, self._held, self._start = sound.blocks(), np.zeros(0, np.float32), 0

    def read(self, start: int, end: int) -> Array:
        """It is shorter where the sound ends first."""
        parts, reached = [self._held[start - self._start :]], self._start + len(self._held)
        while reached < end and (block := next(self._blocks, None)) is not None:
            parts.append(block[max(start - reached, 0) :])
            reached += len(block)
        self._held, self._start = np.concatenate(parts), start
        return self._held[: end - start]
