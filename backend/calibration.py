"""Makes the samples of a program's inputs that its quantization is calibrated on."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from vkdelegate.backend.examples import user_placeholders
from vkdelegate.backend.sizes import Sizes
from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.symbolic import bounds

Calibration: TypeAlias = str | os.PathLike[str] | Iterable[Any]
Sample: TypeAlias = Sequence[Any]  # a value for each input of the program

_log = logging.getLogger("vkdelegate")
_MOST_CHARACTERS = 1 << 20
_FEWEST_TOKENS, _ENOUGH_TOKENS, _MOST_TOKENS = 64, 2048, 4096
_LONGEST_WINDOW = 512


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except OSError as error:
        raise InputError(f"cannot read the calibration text {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"the calibration text {path} is not UTF-8. Save it in that encoding") from error


def _tokens(text: str, name: str) -> list[int]:
    import transformers

    try:
        return list(transformers.AutoTokenizer.from_pretrained(name).encode(text, verbose=False))
    except Exception as error:  # transformers raises many kinds
        raise InputError(f"calibrating on text needs the tokenizer of '{name}', which cannot be loaded") from error


def sole_method(programs: Mapping[str, ExportedProgram]) -> ExportedProgram:
    if len(programs) > 1:
        raise InputError(f"calibration needs a model of one method, but this has {', '.join(programs)}. Leave it out")
    return next(iter(programs.values()))


def samples_of(calibration: Calibration, program: ExportedProgram, model: object) -> list[Sample]:
    """From what a user gives `export`: a file of text for a Hugging Face model, or inputs for any."""
    if isinstance(calibration, str | os.PathLike):
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        if not (name := next(filter(None, (getattr(module, "name_or_path", "") for module in modules)), "")):
            raise InputError("only a model from `from_pretrained` has a tokenizer for text. Give calibrate= inputs")
        return text_samples(program, read_text(calibration), name)
    samples: list[Sample] = [tree_leaves(sample) for sample in calibration]
    count = len(user_placeholders(program))
    if not samples or any(len(sample) != count for sample in samples):
        raise InputError(f"calibrate takes a text file, or one or more samples with the model's {count} inputs each")
    return samples


def text_samples(program: ExportedProgram, text: str, model_name: str) -> list[Sample]:
    """Windows from all over the text, as the first input. The others, such as a mask, are as in the example."""
    ids, *others = tree_leaves(program.example_inputs)
    if not isinstance(ids, torch.Tensor) or ids.is_floating_point() or ids.dim() != 2:
        raise InputError("calibrating on text needs a model whose first input is token ids")
    tokens = _tokens(text, model_name)
    shortest, longest = bounds(Sizes().dimension(user_placeholders(program)[0].meta["val"].shape[1]))
    length = max(min(longest, _LONGEST_WINDOW, len(tokens) // len(ids)), shortest, 1)
    if len(tokens) < (needed := max(_FEWEST_TOKENS, length * len(ids))):
        raise InputError(f"the calibration text has {len(tokens)} tokens, and needs {needed} at least. Give more text")
    if len(tokens) < _ENOUGH_TOKENS:
        _log.warning("The calibration text has only %d tokens. Give %d for the best result", len(tokens), _MOST_TOKENS)

    def like(example: Any, window: torch.Tensor) -> Any:
        if not isinstance(example, torch.Tensor) or example.shape != ids.shape:
            return example
        is_positions = bool((example.diff() == 1).all())
        return (torch.arange(length).to(example.dtype) if is_positions else example.max()).expand_as(window).clone()

    size = length * len(ids)
    starts = torch.linspace(0, len(tokens) - size, max(min(len(tokens), _MOST_TOKENS) // size, 1)).long().tolist()
    windows = (torch.tensor(tokens[start : start + size], dtype=ids.dtype).view(len(ids), length) for start in starts)
    return [[window, *(like(example, window) for example in others)] for window in windows]
