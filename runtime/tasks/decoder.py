"""Runs a language model, and remembers which tokens its cache holds."""

import weakref
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.sequel import Sequel
from vkdelegate.runtime.program import Program
from vkdelegate.runtime.tasks.device_sampling import DeviceSampler, needs_every_logit
from vkdelegate.runtime.tasks.sampling import Sampler
from vkdelegate.runtime.vulkan.api import refuse_after_fork
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.text_model import TextModel


@dataclass
class _Contents:
    """They are in the cache for as long as the program's state has this version."""

    tokens: list[int] = field(default_factory=list)
    version: int | None = None


_contents: weakref.WeakKeyDictionary[Program, _Contents] = weakref.WeakKeyDictionary()
_draws: weakref.WeakKeyDictionary[Program, Sequel | None] = weakref.WeakKeyDictionary()


def _load_draws(program: Program, model: TextModel) -> Sequel | None:
    """On the same device, and closed with `program`. None if the logits do not come straight from one plan."""
    loaded = Program(ProgramFile(model.sampler), replace(program._session.options, progress=None))
    program._session.weights.scope.on_close(loaded.close)
    draws = loaded._as_sequel()
    return draws if draws and program._can_feed(draws) else None


def _device_sampler(program: Program, model: TextModel, sampler: Sampler) -> DeviceSampler | None:
    if not model.sampler or not needs_every_logit(sampler):
        return None
    refuse_after_fork()
    with program._lock:
        program._check_open()
        if program not in _draws:
            _draws[program] = _load_draws(program, model)
        draws = _draws[program]
        return DeviceSampler(draws, sampler) if draws else None


class Decoder:
    """Continues one text. Others may use the program in between, and then what they displaced is read again."""

    def __init__(self, program: Program, model: TextModel, prompt: list[int], sampler: Sampler) -> None:
        self.reused = 0  # how many of the prompt's tokens were in the cache
        self._program, self._model, self._sampler = program, model, sampler
        self._contents = _contents.setdefault(program, _Contents())
        self._chunk = program._largest_shapes("forward")[0][1]
        self._text, self._length = np.zeros(model.context + 1, np.int64), len(prompt)
        self._text[: len(prompt)] = prompt
        self._version: int | None = None  # of the state after this decoder's last run
        self._device_sampler = _device_sampler(program, model, sampler)

    def next_token(self) -> int:
        refuse_after_fork()
        with self._program._lock:
            self._program._check_open()
            past, device = self._text[: self._length], self._device_sampler
            if device:
                device.prepare(past)
            logits = self._read_text()
            token = device.pick() if device else self._sampler.pick(logits[0], past)
        self._text[self._length] = token
        self._length += 1
        return token

    def _read_text(self) -> Any:
        state, contents = self._program._state, self._contents
        if state.is_spoiled:
            self._program.reset()
        cached = self._length - 1 if state.version == self._version else self._usable_prefix()
        if self._version is None:
            self.reused = cached
        for start in range(cached, self._length, self._chunk):
            tokens = self._text[start : min(start + self._chunk, self._length)]
            logits = self._run(tokens, start)
            contents.tokens[start:] = tokens.tolist()
            contents.version = state.version
        self._version = state.version
        return logits

    def _run(self, tokens: NDArray[np.int64], start: int) -> Any:
        """The logits, unless they stay on the device for its sampler."""
        inputs = tokens[None], np.array([start], np.int64)
        if self._device_sampler:
            return self._program._feed(inputs, self._device_sampler.draws)
        return self._program.run(*inputs)[0]

    def _usable_prefix(self) -> int:
        """The last token is always run, for its logits. A recurrent state cannot go back, but only start again."""
        held = self._contents.tokens if self._contents.version == self._program._state.version else []
        most = min(len(held), self._length - 1)
        differences = np.flatnonzero(self._text[:most] != held[:most])
        shared = int(differences[0]) if len(differences) else most
        return 0 if self._model.is_recurrent and shared < len(held) else shared
