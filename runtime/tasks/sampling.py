"""Picks the next token from a model's logits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.errors import InputError, UnsupportedError


class Sampler:
    """Greedy, unless a temperature above 0 is given, or `top_k` or `top_p` is given without one."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if temperature is not None and not 0 <= temperature < np.inf:
            raise InputError(f"temperature must be 0 or more, but is {temperature}")
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, but is {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, but is {top_p}")
        if seed is not None and seed < 0:
            raise InputError(f"seed must be 0 or more, but is {seed}")
        self._temperature = float(top_k is not None or top_p is not None) if temperature is None else temperature
        self._top_k, self._top_p, self._random = top_k, top_p, np.random.default_rng(seed)

    def pick(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise UnsupportedError("the model's logits are not finite. If it overflows in fp16, export it in fp32")
        if not self._temperature:
            return best
        tokens = np.arange(logits.size)
        if self._top_k and self._top_k < logits.size:
            tokens = np.argpartition(logits, -self._top_k)[-self._top_k :]
        if self._top_p:
            tokens = tokens[np.argsort(-logits[tokens])]
        totals = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature).cumsum()
        if self._top_p:
            totals = totals[: np.searchsorted(totals, self._top_p * totals[-1]) + 1]
        return int(tokens[np.searchsorted(totals, self._random.random() * totals[-1], side="right")])
