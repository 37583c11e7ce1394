"""The task `automatic-speech-recognition`, for encoder-decoders that hear one window at a time, as Whisper does."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.answers import Answer, likeliest
from vkdelegate.runtime.tasks.sounds import Sound, Tape
from vkdelegate.runtime.tasks.task import Array, Task
from vkdelegate.runtime.tasks.texts import load_tokenizer
from vkdelegate.runtime.tasks.timestamps import restrict, split_phrases
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import Spectrogram, WindowedSpeechModel


class Windows:
    """A sound as the methods take it, so that each window's frames are those of the whole sound's spectrogram."""

    def __init__(self, sound: Sound, layout: Spectrogram) -> None:
        self._tape, self._layout = Tape(sound), layout
        self._length = max(sound.length, layout.frames * layout.hop)  # silence fills up a short sound
        self.frames = self._length // layout.hop

    def at(self, frame: int) -> tuple[Array, Array]:
        """The samples with a margin on both sides, mirrored at the sound's ends, and how many frames are real."""
        layout = self._layout
        start, end = frame * layout.hop - layout.margin, (frame + layout.frames) * layout.hop + layout.margin
        first, last = max(start, 0), min(end, self._length)
        samples = self._tape.read(first, last)
        samples = np.pad(samples, (0, last - first - len(samples)))
        samples = np.pad(samples, (first - start, end - last), "reflect")
        return samples.reshape(1, -1), np.array([min(self.frames - frame, layout.frames)])


def _token_named(kind: str, name: str | None, tokens: Mapping[str, int], default: int | None) -> int | None:
    if name is None:
        return default
    if not tokens:
        raise InputError(f"the model knows one language, and takes no {kind}. Leave it out")
    if (key := str(name).lower().strip("<|>")) not in tokens:
        raise InputError(f"the model has no {kind} '{name}'. It has: {', '.join(sorted(tokens))}")
    return tokens[key]


class WindowedTranscriber(Task[WindowedSpeechModel]):
    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.model.tokenizer)

    def __call__(
        self,
        inputs: Any,
        *,
        return_timestamps: bool | None = None,
        return_language: bool | None = None,
        language: str | None = None,
        task: str | None = None,
        max_new_tokens: int | None = None,
    ) -> Any:
        model = self.model
        if return_timestamps not in (None, False, True):
            raise InputError("this model times phrases, and not words or letters. Give return_timestamps=True")
        language_token = _token_named("language", language, model.languages, model.language_token)
        usual_task = model.tasks.get("transcribe") if language and model.task_token is None else model.task_token
        task_token = _token_named("task", task, model.tasks, usual_task)
        keys = ["timestamp"] * bool(return_timestamps) + ["text"] + ["language"] * bool(return_language)

        def transcribe(source: Any) -> dict[str, Any]:
            sound = Sound(source, model.spectrogram.rate)
            chunks = list(self._chunks(sound, language_token, task_token, bool(return_timestamps), max_new_tokens))
            text = "".join(chunk["text"] for chunk in chunks)
            if not return_timestamps:
                chunks = [chunk | {"text": text} for chunk in chunks[:1]]
            details = {"chunks": [{key: chunk[key] for key in keys} for chunk in chunks]}
            return {"text": text, **(details if return_timestamps or return_language else {})}

        return self.each(inputs, transcribe, "Transcribing")

    def _chunks(
        self, sound: Sound, language: int | None, task: int | None, wants_times: bool, most: int | None
    ) -> Iterator[dict[str, Any]]:
        model, layout = self.model, self.model.spectrogram
        peak, windows, frame = self._peak(sound), Windows(sound, layout), 0
        is_timed = wants_times or windows.frames > layout.frames  # the times tell where the next window begins
        while frame < windows.frames:
            self.progress("Transcribing", frame, windows.frames)
            self.run(*windows.at(frame), peak, method="encode")
            if language is None and model.languages:
                language = self._detected_language()
            opening = [model.decoding.start_token, language, task, None if is_timed else model.no_timestamps_token]
            said = self._listen([token for token in opening if token is not None], is_timed, most)
            phrases, resumed = split_phrases(said, model.no_timestamps_token + 1)
            for phrase in phrases:
                yield {
                    "timestamp": (self._seconds(frame, phrase.start), self._seconds(frame, phrase.end)),
                    "text": self._tokenizer.decode(phrase.tokens),
                    "language": next((name for name, token in model.languages.items() if token == language), None),
                }
            frame += resumed * model.frames_in_a_tick if resumed else layout.frames

    def _peak(self, sound: Sound) -> Array:
        """The spectrogram has a floor, which lies a fixed way below the loudest point of the whole sound."""
        windows, peak = Windows(sound, self.model.spectrogram), np.array([-np.inf], np.float32)
        for frame in range(0, windows.frames, self.model.spectrogram.frames):
            self.progress("Measuring the sound", frame, windows.frames)
            peak = np.maximum(peak, self.run(*windows.at(frame), method="peak")[0])
        return peak

    def _detected_language(self) -> int:
        tokens = list(self.model.languages.values())
        logits = Answer(self.run, self.model.decoding, [self.model.decoding.start_token]).logits()
        return tokens[likeliest(logits[tokens])]

    def _listen(self, opening: list[int], is_timed: bool, most: int | None) -> list[int]:
        answer = Answer(self.run, self.model.decoding, opening, most)
        while not answer.is_whole:
            logits = answer.allowed_logits()
            if is_timed:
                restrict(logits, answer.new_tokens, self.model)
            answer.tokens.append(likeliest(logits))
        return answer.new_tokens[:-1] if answer.has_stopped else answer.new_tokens

    def _seconds(self, frame: int, ticks: int | None) -> float | None:
        if ticks is None:
            return None
        layout = self.model.spectrogram
        return round((frame + ticks * self.model.frames_in_a_tick) * layout.hop / layout.rate, 2)
