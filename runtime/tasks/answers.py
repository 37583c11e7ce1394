"""Steps the decoder of an encoder-decoder, under the model's generation settings."""

from collections.abc import Sequence

import numpy as np

from vkdelegate.runtime.tasks.task import Array, Run, finite
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import Decoding


def likeliest(logits: Array) -> int:
    token = int(logits.argmax())
    finite(logits[token])
    return token


class Answer:
    """The decoder's tokens for whatever the method `encode` was last given."""

    def __init__(self, run: Run, settings: Decoding, opening: Sequence[int], most: int | None = None) -> None:
        if most is not None and not (isinstance(most, int | np.integer) and most >= 0):
            raise InputError(f"max_new_tokens must be 0 or more, but is {most!r}")
        self.tokens = list(opening)
        self.cached = 0  # how many of them the decoder has read
        self._run, self._settings, self._opening = run, settings, len(opening)
        self._longest = min(len(opening) + (settings.new_tokens if most is None else most), settings.context)
        self._suppressed = np.array(settings.suppressed, np.intp)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self._opening :]

    @property
    def has_stopped(self) -> bool:
        return len(self.tokens) > self._opening and self.tokens[-1] in self._settings.stop_tokens

    @property
    def is_whole(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self._longest

    def logits(self) -> Array:
        """Of the next token, as the model gives them."""
        for position in range(self.cached, len(self.tokens)):
            (logits,) = self._run(np.array([[self.tokens[position]]]), np.array([position]), method="decode")
        self.cached = len(self.tokens)
        row: Array = logits[0]
        return row

    def allowed_logits(self) -> Array:
        """The settings apply in transformers' order."""
        settings, logits, length = self._settings, self.logits(), len(self.tokens)
        if (penalty := settings.repetition_penalty) != 1:
            seen = logits[self.tokens]
            logits[self.tokens] = np.where(seen < 0, seen * penalty, seen / penalty)
        if settings.unrepeated_ngram:
            logits[self._ends_of_repeats(settings.unrepeated_ngram)] = -np.inf
        if length < max(settings.shortest, self._opening + settings.fewest_new_tokens):
            logits[settings.stop_tokens] = -np.inf
        if forced := self._forced_tokens():
            logits[:] = -np.inf
            logits[forced] = 0
            return logits
        logits[self._suppressed] = -np.inf
        if length == self._opening + (settings.forced_first is not None):
            logits[settings.suppressed_first] = -np.inf
        return logits

    def _forced_tokens(self) -> list[int]:
        settings, length = self._settings, len(self.tokens)
        if length == self._longest - 1 and settings.forced_last:
            return settings.forced_last
        return [settings.forced_first] if length == 1 and settings.forced_first is not None else []

    def _ends_of_repeats(self, size: int) -> list[int]:
        tokens = self.tokens
        latest = tokens[len(tokens) - size + 1 :]
        return [tokens[end] for end in range(size - 1, len(tokens)) if tokens[end - size + 1 : end] == latest]
