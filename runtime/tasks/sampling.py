"""Picks the next token from a model's logits, with the distribution of transformers' samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vkdelegate.serialization.errors import InputError, UnsupportedError

NOT_FINITE = "the model's logits are not finite. If it overflows in fp16, export it in fp32"
_BLOCK = 256


class Sampler:
    """Greedy, unless a temperature above 0 is given, or `top_k`, `top_p` or `min_p` is given without one."""

    def __init__(
        self,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
    ) -> None:
        if temperature is not None and not 0 <= temperature < np.inf:
            raise InputError(f"temperature must be 0 or more, but is {temperature}")
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k must be at least 1, but is {top_k}")
        if top_p is not None and not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, but is {top_p}")
        if min_p is not None and not 0 <= min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, but is {min_p}")
        if repetition_penalty is not None and not 0 < repetition_penalty < np.inf:
            raise InputError(f"repetition_penalty must be above 0, but is {repetition_penalty}")
        if seed is not None and seed < 0:
            raise InputError(f"seed must be 0 or more, but is {seed}")
        has_limit = any(limit is not None for limit in (top_k, top_p, min_p))
        self.temperature = float(has_limit if temperature is None else temperature)
        if self.temperature < np.finfo(np.float32).tiny:
            self.temperature = 0.0
        self.top_k, self.top_p, self.min_p = top_k, top_p or 1.0, min_p or 0.0
        self.repetition_penalty = repetition_penalty or 1.0
        self.random = np.random.default_rng(seed)

    def pick(self, logits: NDArray[Any], past: Sequence[int] | NDArray[Any] = ()) -> int:
        """`past` has the tokens that a repetition penalty applies to."""
        logits = self._penalized(logits, past)
        if self.temperature and self.top_k and self.top_k < logits.size:
            tokens = _likeliest(logits, self.top_k)
            return int(tokens[self._pick_among(logits[tokens])])
        return self._pick_among(logits)

    def _pick_among(self, logits: NDArray[Any]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise UnsupportedError(NOT_FINITE)
        return self._draw(logits - logits[best]) if self.temperature else best

    def _penalized(self, logits: NDArray[Any], past: Sequence[int] | NDArray[Any]) -> NDArray[Any]:
        if self.repetition_penalty == 1 or not len(past):
            return logits
        tokens, logits = np.asarray(past), logits.copy()
        seen = logits[tokens]
        logits[tokens] = np.where(seen < 0, seen * self.repetition_penalty, seen / self.repetition_penalty)
        return logits

    def _draw(self, below_best: NDArray[Any]) -> int:
        """A token is within `top_p` if the likelier ones together have less than that share.

        So nothing is sorted. A draw that is outside rules out itself and all less likely tokens, and is made again.
        """
        with np.errstate(over="ignore"):
            weights = np.exp(np.divide(below_best, self.temperature, out=below_best), out=below_best)
        allowed = self.top_p * float(weights.sum())
        left = weights * (weights >= self.min_p) if self.min_p else weights
        while True:
            drawn = self._in_proportion(left)
            if self.top_p == 1:
                return drawn
            left = left * (left > left[drawn])
            if float(left.sum()) < allowed:
                return drawn

    def _in_proportion(self, weights: NDArray[Any]) -> int:
        """First a block and then one of its elements, since a running sum of all would be slow."""

        def position(part: NDArray[Any]) -> int:
            totals = part.cumsum(dtype=np.float64)
            return int(totals.searchsorted(self.random.random() * totals[-1], side="right"))

        start = _BLOCK * position(np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK)))
        return start + position(weights[start : start + _BLOCK])


def _likeliest(logits: NDArray[Any], count: int) -> NDArray[np.intp]:
    """With ties and NaNs. Each column's best is a token of its own, so those bound the rest from below."""
    columns = min(max(4 * count, 4 * _BLOCK), logits.size)
    bests = logits[: logits.size // columns * columns].reshape(-1, columns).max(0)
    tokens: NDArray[np.intp] = np.flatnonzero(~(logits < np.partition(bests, -count)[-count]))
    near = logits[tokens]
    return tokens.compress(~(near < np.partition(near, -count)[-count]))
