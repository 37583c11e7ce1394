"""Samples on the device, where the whole vocabulary takes microseconds."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.runtime.execution.sequel import Sequel
from vkdelegate.runtime.tasks.sampling import NOT_FINITE, Sampler
from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.text_model import DRAW_CONTROLS, DRAWS, WORD_BITS

_FLOOR = 1  # its place among the controls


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

    def __init__(self, draws: Sequel, sampler: Sampler) -> None:
        self.draws, self._sampler = draws, sampler
        _, self._device_controls, self._device_seen = draws.inputs
        self._seen, self._seen_count = np.zeros(self._device_seen.shape, np.uint32), 0
        self._floor = sampler.temperature * math.log(sampler.min_p) if sampler.min_p else -math.inf
        self._controls, penalty = np.zeros(DRAW_CONTROLS + 2 * DRAWS, np.float32), sampler.repetition_penalty
        self._controls[:DRAW_CONTROLS] = 1 / sampler.temperature, self._floor, penalty, 1 / penalty

    def prepare(self, past: NDArray[Any]) -> None:
        """Before `draws` runs on the logits that follow `past`."""
        if self._sampler.repetition_penalty != 1:
            for token in past[self._seen_count :].tolist():
                self._seen[token // WORD_BITS] |= np.uint32(1 << token % WORD_BITS)
            self._seen_count = len(past)
            self._device_seen[...] = self._seen.view(np.int32)
        self._controls[_FLOOR] = self._floor
        self._write_controls()

    def pick(self) -> int:
        """After it has run. It runs again if no draw will do."""
        controls, top_p = self._controls, self._sampler.top_p
        while True:
            for token, gap, likelier_share in self.draws.outputs[0].tolist():
                if not math.isfinite(likelier_share):
                    raise UnsupportedError(NOT_FINITE)
                if gap == -math.inf or gap < controls[_FLOOR]:
                    continue  # rounding has drawn a token with no chance, or an earlier draw has ruled it out
                if likelier_share < top_p:
                    return int(token)
                controls[_FLOOR] = np.nextafter(np.float32(gap), np.float32(0))
            self._write_controls()
            self.draws.run()

    def _write_controls(self) -> None:
        self._sampler.random.random(dtype=np.float32, out=self._controls[DRAW_CONTROLS:])
        self._device_controls[...] = self._controls
