"""The task `automatic-speech-recognition`, for models whose method gives a token for each frame."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vkdelegate.runtime.tasks.sounds import Sound, Tape
from vkdelegate.runtime.tasks.task import Task, finite
from vkdelegate.runtime.tasks.texts import tidied
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import CtcSpeechModel

_OVERLAPS_IN_A_CHUNK = 6  # as in transformers


class _Span(NamedTuple):
    text: str
    start: int  # in frames
    end: int


def _words(letters: Iterator[_Span]) -> Iterator[_Span]:
    for is_space, group in itertools.groupby(letters, lambda letter: letter.text == " "):
        if not is_space:
            word = list(group)
            yield _Span("".join(letter.text for letter in word), word[0].start, word[-1].end)


class CtcTranscriber(Task[CtcSpeechModel]):
    def __call__(self, inputs: Any, *, return_timestamps: bool | str | None = None) -> Any:
        if return_timestamps not in (None, False, True, "word", "char"):
            raise InputError(f"return_timestamps must be 'word' or 'char', but is {return_timestamps!r}")
        return self.each(inputs, lambda source: self._transcribe(source, return_timestamps), "Transcribing")

    def _transcribe(self, source: Any, timestamps: bool | str | None) -> dict[str, Any]:
        model = self.model
        letters = self._letters(Sound(source, model.rate))
        timed = list(letters) if timestamps else []
        text = "".join(letter.text for letter in timed or letters).strip()
        result: dict[str, Any] = {"text": tidied(text) if model.tidies_spaces else text}
        if timestamps:
            result["chunks"] = [
                {"text": text, "timestamp": (start * model.hop / model.rate, end * model.hop / model.rate)}
                for text, start, end in (timed if timestamps == "char" else _words(iter(timed)))
            ]
        return result

    def _letters(self, sound: Sound) -> Iterator[_Span]:
        start = 0
        for token, repeats in itertools.groupby(self._tokens(sound)):
            end = start + sum(1 for _ in repeats)
            if text := self.model.letters[token]:
                yield _Span(text, start, end)
            start = end

    def _tokens(self, sound: Sound) -> Iterator[int]:
        """A long sound goes in chunks that overlap, and each frame comes from a chunk that heard around it."""
        model, tape = self.model, Tape(sound)
        overlap = round(model.longest / _OVERLAPS_IN_A_CHUNK / model.hop)  # in frames
        step = model.longest // model.hop - 2 * overlap
        for start in itertools.count(0, step * model.hop):
            self.progress("Transcribing", start, sound.length)
            samples, is_last = tape.read(start, start + model.longest), start + model.longest >= sound.length
            tokens, logits = self.run(np.pad(samples, (0, max(model.shortest - len(samples), 0)))[None])
            finite(logits)
            yield from tokens[0, overlap if start else 0 : None if is_last else overlap + step].tolist()
            if is_last:
                return
