"""Lets `generate` stream from an encoder-decoder, whose answer follows its start token and not the prompt."""

from collections.abc import Sequence

import numpy as np

from vkdelegate.runtime.program import Program
from vkdelegate.runtime.tasks.answers import Answer
from vkdelegate.runtime.tasks.chat import Tools
from vkdelegate.runtime.tasks.prompts import Language, Prompt, TokenSource
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.tasks.texts import Texts, tidied
from vkdelegate.runtime.vulkan.api import refuse_after_fork
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import Decoding, TextToTextModel
from vkdelegate.serialization.text_model import TextModel


class _Response:
    """Others may use the program in between, and then the source and the answer so far are read again."""

    reused = 0

    def __init__(
        self, program: Program, settings: Decoding, source: Sequence[int], most: int, sampler: Sampler
    ) -> None:
        self._program, self._source, self._sampler = program, np.array([source]), sampler
        self._answer = Answer(program.run, settings, [settings.start_token], most)
        self._version: int | None = None  # of the state after this response's last run

    def next_token(self) -> int:
        refuse_after_fork()
        with self._program._lock:
            state = self._program._state
            if state.is_spoiled:
                self._program.reset()
            if state.version != self._version:
                self._program.run(self._source, method="encode")
                self._answer.cached = 0
            logits, self._version = self._answer.allowed_logits(), state.version
        self._answer.tokens.append(self._sampler.pick(logits, self._answer.tokens))
        return self._answer.tokens[-1]


class SourceLanguage(Language):
    def __init__(self, model: TextToTextModel) -> None:
        self._task, self._texts = model, Texts(model.tokenization)
        self._tokenizer = self._texts.tokenizer
        self.model = TextModel(model.decoding.context - 1, model.decoding.stop_tokens, None, None, {})

    def text(self, tokens: Sequence[int], keeps_special: bool = False) -> str:
        """A last space waits, since punctuation after it would take it back."""
        text = super().text(tokens, keeps_special)
        return tidied(text).rstrip(" ") if self._task.tidies_spaces else text

    def checked_tokens(self, prompt: Prompt, chat: bool = False, tools: Tools | None = None) -> list[int]:
        if chat or tools or not isinstance(prompt, str):
            raise InputError("an encoder-decoder takes plain text, and no messages, tools or token ids")
        return self._texts.tokens_of(prompt)

    def opening(self, prompt: list[int]) -> list[int]:
        return [self._task.decoding.start_token]

    def decoder(self, program: Program, prompt: list[int], most: int, sampler: Sampler) -> TokenSource:
        return _Response(program, self._task.decoding, prompt, most, sampler)
