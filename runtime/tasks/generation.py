"""Streams text from a language model."""

import logging
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal

from vkdelegate.runtime.program import Program, load
from vkdelegate.runtime.tasks.chat import Tools
from vkdelegate.runtime.tasks.detokenizer import Detokenizer
from vkdelegate.runtime.tasks.prompts import Language, Prompt
from vkdelegate.runtime.tasks.responses import SourceLanguage
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.tasks.stops import StopStrings
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.pte import ProgramFile, Source
from vkdelegate.serialization.task_model import TextToTextModel, read_task_model, task_of
from vkdelegate.serialization.text_model import SAMPLING_SETTINGS

DEFAULT_NEW_TOKENS = 256
FinishReason = Literal["end", "stop", "length", "context"]

_log = logging.getLogger("vkdelegate")
_languages: weakref.WeakKeyDictionary[ProgramFile, Language] = weakref.WeakKeyDictionary()


def language_of(file: ProgramFile) -> Language:
    if file not in _languages:
        task = read_task_model(file) if task_of(file) else None
        _languages[file] = SourceLanguage(task) if isinstance(task, TextToTextModel) else Language(file)
    return _languages[file]


class Generation(Iterator[str]):
    """The pieces of the answer, each made when it is asked for."""

    def __init__(
        self,
        program: Program,
        prompt: Sequence[int],
        most: int,
        sampler: Sampler,
        stops: StopStrings | None = None,
        shows_special_tokens: bool = False,
    ) -> None:
        self.prompt_tokens, self.tokens = list(prompt), list[int]()
        self.cached_tokens = 0
        self.prefill_seconds = self.decode_seconds = 0.0
        self.finish_reason: FinishReason | None = None
        language = language_of(program._file)
        self._model, self._most, self._stops = language.model, most, stops or StopStrings(None)
        if self._stops.stops:
            language.check_has_tokenizer()
        self._decoder = language.decoder(program, self.prompt_tokens, most, sampler)
        self._opening = language.opening(self.prompt_tokens)
        self._text = Detokenizer(partial(language.text, keeps_special=shows_special_tokens), self._opening)
        self._pieces = filter(None, self._stream())

    @property
    def tokens_per_second(self) -> float:
        """After the first token, which comes with the prompt."""
        return (len(self.tokens) - 1) / self.decode_seconds if self.decode_seconds else 0.0

    def __next__(self) -> str:
        return next(self._pieces)

    def _stream(self) -> Iterator[str]:
        while not (reason := self._reason_to_finish()):
            yield self._next_piece()
        rest = "" if reason == "stop" else self._stops.add(self._text.rest()) + self._stops.held
        self.finish_reason = "stop" if self._stops.is_found else reason
        if self.finish_reason == "context":
            _log.warning(
                "The context of %d tokens is full. Export with a larger --length for more", self._model.context
            )
        yield rest

    def _reason_to_finish(self) -> FinishReason | None:
        if self._stops.is_found:
            return "stop"
        if self.tokens and self.tokens[-1] in self._model.stop_tokens:
            return "end"
        if len(self.tokens) >= self._most:
            return "length"
        return "context" if len(self._opening) + len(self.tokens) > self._model.context else None

    def _next_piece(self) -> str:
        started = time.perf_counter()
        token = self._decoder.next_token()
        piece = "" if token in self._model.stop_tokens else self._stops.add(self._text.add(token))
        seconds = time.perf_counter() - started
        if self.tokens:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds, self.cached_tokens = seconds, self._decoder.reused
        self.tokens.append(token)
        return piece


def make_sampler(
    file: ProgramFile,
    model_sampling: bool,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    min_p: float | None,
    repetition_penalty: float | None,
    seed: int | None,
) -> Sampler:
    """With `model_sampling`, the model's own settings stand in for those that are None."""
    own = language_of(file).model.sampling if model_sampling else {}
    if model_sampling and not own:
        _log.warning("The file has no sampling settings of the model's own")
    given = zip(SAMPLING_SETTINGS, (temperature, top_k, top_p, min_p, repetition_penalty))
    settings: dict[str, Any] = {name: own.get(name) if value is None else value for name, value in given}
    return Sampler(**settings, seed=seed)


def generate(
    model: Program | Source,
    prompt: Prompt,
    *,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    chat: bool = False,
    tools: Tools | None = None,
    stop: str | Iterable[str] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    model_sampling: bool = False,
    seed: int | None = None,
) -> Generation:
    """Continue `prompt` with a model from `vkdelegate export --task text-generation`, or with its loaded program.

    A model from `--task text2text-generation` answers the prompt instead.

    The prompt is text, token ids, or a conversation as a list of `{"role": ..., "content": ...}`. With `chat`, text is
    a user's message. `tools` are JSON schemas for the chat template. The answer ends before any string in `stop`.
    `model_sampling` takes the sampling settings that are not given from the model.
    """
    if max_new_tokens < 0:
        raise InputError(f"max_new_tokens must be 0 or more, but is {max_new_tokens}")
    stops, program = StopStrings(stop), model if isinstance(model, Program) else load(model)
    sampler = make_sampler(program._file, model_sampling, temperature, top_k, top_p, min_p, repetition_penalty, seed)
    tokens = language_of(program._file).checked_tokens(prompt, chat, tools)
    # Many models mark a call of a tool with special tokens.
    return Generation(program, tokens, max_new_tokens, sampler, stops, shows_special_tokens=bool(tools))
