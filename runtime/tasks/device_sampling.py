"""Samples on the device, where the whole vocabulary takes microseconds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.device_arrays import DeviceArray
from vkdelegate.runtime.program import Program
from vkdelegate.runtime.tasks.sampling import NOT_FINITE, Sampler
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.text_model import DRAW_CONTROLS, DRAWS, WORD_BITS

_FLOOR = 1  # its place among the controls
_Draws = list[list[float]]
_NO_DRAWS: tuple[DeviceArray | None, _Draws] = None, []


def needs_every_logit(sampler: Sampler) -> bool:
    """The best token, or the best few, are found as quickly on the host."""
    return bool(sampler.temperature) and sampler.top_k is None


class DeviceSampler:
    """Picks as `sampler` does, with a program from a language model's file. It serves one growing text.

    A token's gap is its logit less the best. The program draws a few tokens whose gaps reach a floor, and gives for
    each its number, its gap and the share of all likelier tokens. Its inputs are the logits; the controls (the inverse
    of the temperature, the floor, the penalty's factors for negative and for positive logits, and two random fractions
    for each draw); and a bit for each token that is penalized.
    """

    def __init__(self, program: Program, sampler: Sampler) -> None:
        self._program, self._sampler = program, sampler
        self._logits_shape, _, seen_shape = program._largest_shapes("forward")
        self._seen, self._seen_count, self._early = np.zeros(seen_shape, np.uint32), 0, _NO_DRAWS
        self._floor = sampler.temperature * math.log(sampler.min_p) if sampler.min_p else -math.inf
        self._controls, penalty = np.zeros(DRAW_CONTROLS + 2 * DRAWS, np.float32), sampler.repetition_penalty
        self._controls[:DRAW_CONTROLS] = 1 / sampler.temperature, self._floor, penalty, 1 / penalty

    def draw_early(self, past: NDArray[Any], arrays: Sequence[DeviceArray]) -> None:
        """While the model still runs, so that the device goes on to the draws without a pause."""
        for logits in (x for x in arrays if x.shape == self._logits_shape and x.dtype == np.float32):
            self._early = logits, self._first_draws(logits, past)

    def pick(self, logits: Any, past: NDArray[Any]) -> int:
        (drawn_from, draws), self._early = self._early, _NO_DRAWS
        if drawn_from is not logits:
            draws = self._first_draws(logits, past)
        controls, top_p = self._controls, self._sampler.top_p
        while True:
            for token, gap, likelier_share in draws:
                if not math.isfinite(likelier_share):
                    raise UnsupportedError(NOT_FINITE)
                if gap == -math.inf or gap < controls[_FLOOR]:
                    continue  # rounding has drawn a token with no chance, or an earlier draw has ruled it out
                if likelier_share < top_p:
                    return int(token)
                controls[_FLOOR] = np.nextafter(np.float32(gap), np.float32(0))
            draws = self._draws(logits)

    def _first_draws(self, logits: Any, past: NDArray[Any]) -> _Draws:
        if self._sampler.repetition_penalty != 1:
            for token in past[self._seen_count :].tolist():
                self._seen[token // WORD_BITS] |= np.uint32(1 << token % WORD_BITS)
            self._seen_count = len(past)
        self._controls[_FLOOR] = self._floor
        return self._draws(logits)

    def _draws(self, logits: Any) -> _Draws:
        self._sampler.random.random(dtype=np.float32, out=self._controls[DRAW_CONTROLS:])
        draws: _Draws = self._program.run(logits, self._controls, self._seen.view(np.int32))[0].tolist()
        return draws
