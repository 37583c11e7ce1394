"""The tasks `text-classification` and `image-classification`. Their methods give scores, and then logits."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.photos import framed, read_photo
from vkdelegate.runtime.tasks.task import Array, Task, finite
from vkdelegate.runtime.tasks.texts import Text, Texts, as_list, as_text
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.task_model import ImageClassModel, TextClassModel

_SCORES, _LOGITS = 0, 1
_BEST_ALONE: Any = object()  # transformers leaves out a level of lists when `top_k` is not given
_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "softmax": lambda logits: np.exp(logits - np.logaddexp.reduce(logits)),
}


class _Ranking:
    def __init__(self, labels: Sequence[str], top_k: int | None, function: str | None) -> None:
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k > 0):
            raise InputError(f"top_k must be at least 1, or None for every label, but is {top_k!r}")
        if function is not None and str(function).lower() not in _FUNCTIONS:
            raise InputError(f"function_to_apply must be one of {', '.join(_FUNCTIONS)}, but is {function!r}")
        self.output = _SCORES if function is None else _LOGITS
        self._labels, self._top_k, self._function = labels, top_k, _FUNCTIONS[(function or "none").lower()]

    def __call__(self, row: Array) -> list[dict[str, Any]]:
        scores = self._function(row)
        best = np.argsort(-scores, kind="stable")[: self._top_k]
        return [{"label": self._labels[number], "score": float(scores[number])} for number in best]


def _text_or_pair(given: Any) -> Text:
    if isinstance(given, Mapping):
        if "text" not in given or not set(given) <= {"text", "text_pair"}:
            raise InputError(f"a pair of texts has the keys 'text' and 'text_pair', but this has {list(given)}")
        given = given["text"] if given.get("text_pair") is None else (given["text"], given["text_pair"])
    if isinstance(given, list | tuple) and len(given) == 2:
        # transformers takes an empty second text for none.
        first, second = map(as_text, given)
        return (first, second) if second else first
    return as_text(given)


class TextClassifier(Task[TextClassModel]):
    @cached_property
    def _texts(self) -> Texts:
        return Texts(self.model.tokenization)

    def __call__(self, inputs: Any, *, top_k: int | None = _BEST_ALONE, function_to_apply: str | None = None) -> Any:
        rank = _Ranking(self.model.labels, 1 if top_k is _BEST_ALONE else top_k, function_to_apply)
        rows = self._texts.results(list(map(_text_or_pair, as_list(inputs))), self.run, self.progress, rank.output)
        answers = [rank(row)[0] if top_k is _BEST_ALONE else rank(row) for row in rows]
        is_unwrapped = isinstance(inputs, dict) or (isinstance(inputs, str) and top_k is not _BEST_ALONE)
        return answers[0] if is_unwrapped else answers


class ImageClassifier(Task[ImageClassModel]):
    def __call__(self, inputs: Any, *, top_k: int | None = 5, function_to_apply: str | None = None) -> Any:
        rank = _Ranking(self.model.labels, top_k, function_to_apply)

        def classify(source: Any) -> list[dict[str, Any]]:
            results = self.run(framed(read_photo(source), self.model.framing))
            return rank(finite(results[rank.output][0]))

        return self.each(inputs, classify, "Classifying photos")
