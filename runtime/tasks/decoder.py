"""Runs a language model, and remembers which tokens its cache holds."""

import weakref
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
_sampling_programs: weakref.WeakKeyDictionary[Program, Program] = weakref.WeakKeyDictionary()


def _sampling_program(program: Program, model: TextModel) -> Program:
    """It is loaded by the first generation that needs it, on the same device, and closed with `program`."""
    refuse_after_fork()
    with program._lock:
        program._check_open()
        if program not in _sampling_programs:
            options = replace(program._session.options, progress=None)
            _sampling_programs[program] = loaded = Program(ProgramFile(model.sampler), options)
            program._session.weights.scope.on_close(loaded.close)
        return _sampling_programs[program]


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
        is_on_device = model.sampler and needs_every_logit(sampler)
        self._device_sampler = DeviceSampler(_sampling_program(program, model), sampler) if is_on_device else None

    def next_token(self) -> int:
        refuse_after_fork()
        with self._program._lock:
            logits, past = self._read_text(), self._text[: self._length]
        token = self._device_sampler.pick(logits, past) if self._device_sampler else self._sampler.pick(logits[0], past)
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
            (logits,) = self._run(tokens, start)
            contents.tokens[start:] = tokens.tolist()
            contents.version = state.version
        self._version = state.version
        return logits

    def _run(self, tokens: NDArray[np.int64], start: int) -> list[Any]:
        inputs, sampler = (tokens[None], np.array([start])), self._device_sampler
        if sampler is None or start + len(tokens) < self._length:
            return self._program.run(*inputs)
        draw = partial(sampler.draw_early, self._text[: self._length])
        return self._program._run(inputs, on_device=True, meanwhile=draw)

    def _usable_prefix(self) -> int:
        """The last token is always run, for its logits. A recurrent state cannot go back, but only start again."""
        held = self._contents.tokens if self._contents.version == self._program._state.version else []
        most = min(len(held), self._length - 1)
        differences = np.flatnonzero(self._text[:most] != held[:most])
        shared = int(differences[0]) if len(differences) else most
        return 0 if self._model.is_recurrent and shared < len(held) else shared
