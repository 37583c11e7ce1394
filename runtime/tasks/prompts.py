"""Turns a prompt into tokens, with the tokenizer in a language model's file."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.program import Program
from vkdelegate.runtime.tasks.chat import Messages, Tools, render_chat
from vkdelegate.runtime.tasks.decoder import Decoder
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.tasks.texts import load_tokenizer
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.text_model import read_text_model

Prompt = str | Messages | Sequence[int] | NDArray[np.integer[Any]]


class TokenSource(Protocol):
    reused: int  # how many of the prompt's tokens were in the cache

    def next_token(self) -> int: ...


class Language:
    """A file's text model, with its tokenizer ready for use."""

    def __init__(self, file: ProgramFile) -> None:
        self.model = read_text_model(file)
        self._tokenizer = None if self.model.tokenizer is None else load_tokenizer(self.model.tokenizer)
        forward = file.method("forward")
        self._vocabulary = forward.slots[forward.outputs[-1]].shape[-1]

    def check_has_tokenizer(self) -> None:
        if self._tokenizer is None:
            raise InputError("the model was exported without a tokenizer. Put one in its folder and export it again")

    def text(self, tokens: Sequence[int], keeps_special: bool = False) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=not keeps_special) if self._tokenizer else ""

    def tokens(self, prompt: Prompt, chat: bool = False, tools: Tools | None = None) -> list[int]:
        """However many they are."""
        if isinstance(prompt, str):
            if not chat and not tools:
                return self._encoded(prompt, adds_special=True)
            prompt = [{"role": "user", "content": prompt}]
        items: list[Any] = list(prompt)
        if items and all(isinstance(item, Mapping) for item in items):
            self.check_has_tokenizer()
            return self._encoded(render_chat(self.model, items, tools), adds_special=False)
        if isinstance(prompt, bytes) or not all(isinstance(item, Integral) for item in items):
            raise InputError("a prompt is text, a list of messages, or a flat list of token ids")
        if items and (chat or tools):
            raise InputError("token ids cannot go into the chat template. Give messages, or leave out chat and tools")
        if strays := [item for item in items if not 0 <= item < self._vocabulary]:
            raise InputError(f"the model's tokens are 0 to {self._vocabulary - 1}, but the prompt has {strays[0]}")
        return list(map(int, items))

    def checked_tokens(self, prompt: Prompt, chat: bool = False, tools: Tools | None = None) -> list[int]:
        tokens = self.tokens(prompt, chat, tools)
        if not tokens:
            raise InputError("the prompt is empty. Give some text")
        if len(tokens) > self.model.context:
            raise InputError(
                f"the prompt has {len(tokens):,} tokens, and the model's context is {self.model.context:,}. "
                "Shorten it, or export with a larger --length"
            )
        return tokens

    def opening(self, prompt: list[int]) -> list[int]:
        """The tokens that an answer follows."""
        return prompt

    def decoder(self, program: Program, prompt: list[int], most: int, sampler: Sampler) -> TokenSource:
        return Decoder(program, self.model, prompt, sampler)

    def _encoded(self, text: str, adds_special: bool) -> list[int]:
        self.check_has_tokenizer()
        assert self._tokenizer is not None
        return list(self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=adds_special).ids)
