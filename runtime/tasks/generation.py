"""Streams text from a language model."""

import logging
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vkdelegate.runtime.program import Program, load
from vkdelegate.runtime.tasks.chat import Messages, render_chat
from vkdelegate.runtime.tasks.detokenizer import Detokenizer
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.vulkan.api import refuse_after_fork
from vkdelegate.serialization.errors import InputError, ToolchainError, damaged
from vkdelegate.serialization.pte import ProgramFile, Source
from vkdelegate.serialization.text_model import TextModel, read_text_model

DEFAULT_NEW_TOKENS = 256

_log = logging.getLogger("vkdelegate")
_tokenizers: weakref.WeakKeyDictionary[ProgramFile, tuple[TextModel, Any]] = weakref.WeakKeyDictionary()


def _ready_for_whole_texts(tokenizer: Any) -> Any:
    if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _text_model(file: ProgramFile) -> tuple[TextModel, Any]:
    if file not in _tokenizers:
        model = read_text_model(file)
        if model.tokenizer is None:
            raise InputError("the model was exported without a tokenizer. Put one in its folder and export it again")
        try:
            from tokenizers import Tokenizer
        except ModuleNotFoundError as error:
            raise ToolchainError("generating text needs tokenizers. Install it: `pip install tokenizers`") from error
        try:
            tokenizer = _ready_for_whole_texts(Tokenizer.from_str(model.tokenizer))
        except Exception as error:  # the library raises no narrower class
            raise damaged(f"its tokenizer cannot be read ({error})") from error
        _tokenizers[file] = model, tokenizer
    return _tokenizers[file]


def encode_prompt(file: ProgramFile, prompt: str | Messages, chat: bool) -> list[int]:
    model, tokenizer = _text_model(file)
    is_plain = isinstance(prompt, str) and not chat
    if not isinstance(prompt, str) or chat:
        prompt = render_chat(model, [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
    tokens: list[int] = tokenizer.encode(prompt.encode(errors="replace").decode(), add_special_tokens=is_plain).ids
    if not tokens:
        raise InputError("the prompt is empty. Give some text")
    if len(tokens) > model.context:
        raise InputError(
            f"the prompt has {len(tokens):,} tokens, and the model's context is {model.context:,}. "
            "Shorten it, or export with a larger --length"
        )
    return tokens


class Generation(Iterator[str]):
    """The pieces of the answer, each made when it is asked for."""

    def __init__(self, program: Program, prompt: Sequence[int], most: int, sampler: Sampler) -> None:
        self.prompt_tokens, self.tokens = list(prompt), list[int]()
        self.prefill_seconds = self.decode_seconds = 0.0
        self._program, self._sampler = program, sampler
        self._cache_version: int | None = None  # of the program's state, when it last held this generation
        self._pieces = self._stream(most)

    @property
    def tokens_per_second(self) -> float:
        """After the first token, which comes with the prompt."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0

    def __next__(self) -> str:
        return next(self._pieces)

    def _next_token(self) -> int:
        """The cache is rebuilt if anything else has changed it in between."""
        started, known = time.perf_counter(), self.prompt_tokens + self.tokens
        refuse_after_fork()
        with self._program._lock:
            state = self._program._state
            if state.is_spoiled:
                self._program.reset()
            cached = len(known) - 1 if state.version == self._cache_version else 0
            chunk = self._program._largest_shapes("forward")[0][1]
            for start in range(cached, len(known), chunk):
                (logits,) = self._program.run(np.array([known[start : start + chunk]]), np.array([start]))
            self._cache_version = state.version
        token, seconds = self._sampler.pick(logits[0]), time.perf_counter() - started
        self.decode_seconds += seconds if self.tokens else 0
        self.prefill_seconds += 0 if self.tokens else seconds
        return token

    def _stream(self, most: int) -> Iterator[str]:
        model, tokenizer = _text_model(self._program._file)
        text, room = Detokenizer(tokenizer.decode, self.prompt_tokens), model.context - len(self.prompt_tokens) + 1
        has_stopped = False
        while not has_stopped and len(self.tokens) < min(most, room):
            self.tokens.append(token := self._next_token())
            has_stopped = token in model.stop_tokens
            if not has_stopped and (piece := text.add(token)):
                yield piece
        if piece := text.rest():
            yield piece
        if room < most and not has_stopped:
            _log.warning("The context of %d tokens is full. Export with a larger --length for more", model.context)


def generate(
    model: Program | Source,
    prompt: str | Messages,
    *,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    chat: bool = False,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
) -> Generation:
    """Continue `prompt` with a model from `vkdelegate export --task text-generation`, or with its loaded program.

    With `chat`, the prompt is a user's message. A list of `{"role": ..., "content": ...}` is a whole conversation.
    """
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, but is {max_new_tokens}")
    sampler = Sampler(temperature, top_k, top_p, seed)
    program = model if isinstance(model, Program) else load(model)
    return Generation(program, encode_prompt(program._file, prompt, chat), max_new_tokens, sampler)
