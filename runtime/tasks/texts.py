"""Turns texts of any lengths into batches of tokens."""

import logging
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from vkdelegate.runtime.tasks.task import Array, Run, finite, library
from vkdelegate.serialization.errors import InputError, damaged
from vkdelegate.serialization.task_model import Tokenization
from vkdelegate.shaders.toolchain import Progress

Text = str | tuple[str, str]

_log = logging.getLogger("vkdelegate")
_LENGTH_STEP = 8  # a run at a new size records its commands, so batches come in few lengths
_TEXTS_AT_ONCE = 4096  # bounds the memory that tokens take
_SPACED_PUNCTUATION = re.compile(r" (?=[.?!,]|n't|'(?:m|s|ve|re))| (') ")


def load_tokenizer(source: str, cuts: bool = False) -> Any:
    """From a tokenizer.json. It never pads, and cuts texts as that says only if asked to."""
    tokenizers = library("tokenizers", "tokenizers", "text")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(source)
        if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
            tokenizer.padding, tokenizer.truncation = None, tokenizer.truncation if cuts else None
            return tokenizer.compile()
    except Exception as error:  # the library raises no narrower class
        raise damaged(f"its tokenizer cannot be read ({error})") from error
    tokenizer.no_padding()
    if not cuts:
        tokenizer.no_truncation()
    return tokenizer


def as_text(given: Any) -> str:
    """Lone surrogates, which stand for bytes that were not UTF-8, would fail the tokenizer."""
    if not isinstance(given, str):
        raise InputError(f"the model takes text, but got {type(given).__name__}. Give a string, or a list of them")
    return given.encode(errors="replace").decode()


def tidied(text: str) -> str:
    """For tokenizers with transformers' `clean_up_tokenization_spaces`."""
    return _SPACED_PUNCTUATION.sub(r"\1", text)


def as_list(inputs: Any) -> list[Any]:
    """Texts may come in any collection, such as an array or a table's column."""
    is_many = hasattr(inputs, "__iter__") and not isinstance(inputs, str | bytes | dict)
    return list(inputs) if is_many else [inputs]


class Texts:
    def __init__(self, tokenization: Tokenization) -> None:
        self._settings = tokenization
        self.tokenizer = load_tokenizer(tokenization.tokenizer)

    @cached_property
    def _cutting_tokenizer(self) -> Any:
        return load_tokenizer(self._settings.tokenizer, cuts=True)

    def encode(self, texts: Sequence[Text]) -> list[Any]:
        encodings, longest = list(self.tokenizer.encode_batch(list(texts))), self._settings.longest
        if not all(map(len, encodings)):
            raise InputError("a text is empty, and this model's tokenizer adds no token of its own. Leave it out")
        if too_long := [number for number, encoding in enumerate(encodings) if len(encoding) > longest]:
            most = max(map(len, encodings))
            subject = f"A text of {most} tokens is"
            if len(too_long) > 1:
                subject = f"{len(too_long)} texts of up to {most} tokens are"
            _log.warning("%s cut to the %d that the model takes", subject, longest)
            for number, cut in zip(too_long, self._cutting_tokenizer.encode_batch([texts[n] for n in too_long])):
                encodings[number] = cut
        return encodings

    def tokens_of(self, text: Any) -> list[int]:
        return list(self.encode([as_text(text)])[0].ids)

    def results(self, texts: Sequence[Text], run: Run, progress: Progress, output: int = 0) -> list[Array]:
        """Each text's row of one output. Texts of like lengths run together, which leaves little padding."""
        rows: dict[int, Array] = {}
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            encodings = self.encode(texts[first : first + _TEXTS_AT_ONCE])
            order = np.argsort([-len(encoding) for encoding in encodings], kind="stable")
            for start in range(0, len(order), self._settings.batch):
                progress("Reading texts", len(rows), len(texts))
                numbers = order[start : start + self._settings.batch]
                results = run(*self._padded([encodings[number] for number in numbers]))
                rows.update(zip((first + numbers).tolist(), finite(results[output])))
        return [rows[number] for number in range(len(texts))]

    def _padded(self, encodings: Sequence[Any]) -> list[Array]:
        settings, lengths = self._settings, np.array(list(map(len, encodings)))
        length = max(int(lengths.max()), settings.shortest)
        if settings.batch > 1:  # a model that padding would change is exported with a batch of 1
            length = min(length + -length % _LENGTH_STEP, settings.longest)
        ids = np.full((len(encodings), length), settings.pad_token, np.int64)
        types = np.zeros_like(ids)
        for row, (encoding, count) in enumerate(zip(encodings, lengths)):
            ids[row, :count], types[row, :count] = encoding.ids, encoding.type_ids
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
        return [arrays[name] for name in settings.inputs]
