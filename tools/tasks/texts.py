"""Describes a model's tokenizer, and traces the model on batches of its tokens."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

from vkdelegate.backend.exporter import capture
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.task_model import Tokenization
from vkdelegate.tools.pretrained import NamedInputs
from vkdelegate.tools.tasks.buckets import tabulate_buckets
from vkdelegate.tools.tasks.task import TaskRequest, load_processor

TRIAL_TEXTS = ("Hello", "The café opens at 7, doesn't it?  It DID on Monday, when the rain had stopped.", "a cat sat")
BATCH_FIX = "If padding changes its results, give --batch 1"

_DEFAULT_LONGEST = 2048
_UNLIMITED_LONGEST = 512  # where neither the model nor its tokenizer has a limit
_NO_LIMIT = 1 << 30  # a tokenizer without a limit gives a number above this
_TOKENS_IN_A_BATCH = 8192
_LARGEST_DEFAULT_BATCH = 64
_TRACED_TOKENS = 5


def load_tokenizer(name: str) -> Any:
    tokenizer = load_processor(transformers.AutoTokenizer, name)
    # For a folder with no tokenizer's files, transformers makes up one that has only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ExportError(f"{name} has no tokenizer. Save one beside the model")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(f"{type(tokenizer).__name__} has no tokenizer.json, and only that runs without transformers")
    return tokenizer


def _positions(model: Any) -> int:
    """Some tables of positions begin after their entry for padding."""
    count = getattr(model.config, "max_position_embeddings", None) or 0
    for name, table in model.named_modules():
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return int(count - table.padding_idx - 1)
    return count if count > 0 else _NO_LIMIT


def describe_tokenizer(request: TaskRequest, model: Any, tokenizer: Any, inputs: Sequence[str] = ()) -> Tokenization:
    positions = _positions(model)
    usual = min(positions, tokenizer.model_max_length)
    longest = request.length or (min(usual, _DEFAULT_LONGEST) if usual < _NO_LIMIT else _UNLIMITED_LONGEST)
    shortest = tokenizer.num_special_tokens_to_add(pair=True) + 2
    if not shortest <= longest <= positions:
        limit = f"to {positions}" if positions < _NO_LIMIT else "up"
        raise ExportError(f"{request.name} cannot take {longest} tokens. Give a --length from {shortest} {limit}")
    pads = (getattr(model.config, "pad_token_id", None), tokenizer.pad_token_id)
    pad = next((token for token in pads if token is not None and token >= 0), 0)
    batch = request.batch or min(max(_TOKENS_IN_A_BATCH // longest, 1), _LARGEST_DEFAULT_BATCH)
    cutting = {"max_length": longest, "direction": tokenizer.truncation_side.title(), "strategy": "LongestFirst"}
    source = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": cutting | {"stride": 0}}
    types = ["token_type_ids"] if "token_type_ids" in tokenizer.model_input_names else []
    names = list(inputs or ["input_ids", "attention_mask", *types])
    return Tokenization(json.dumps(source), names, longest, batch, pad)


def tidies_spaces(tokenizer: Any) -> bool:
    """transformers ignores the setting for some kinds of tokenizer, so it is tried."""
    tokens = tokenizer("a . b", add_special_tokens=False).input_ids
    return bool(tokenizer.decode(tokens) != tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def trial_texts(tokenizer: Any, longest: int) -> list[str]:
    """Those that fit, so that trying them warns of nothing."""
    return [text for text in TRIAL_TEXTS if len(tokenizer(text).input_ids) <= longest] or ["a"]


def capture_on_tokens(module: torch.nn.Module, tokenizer: Any, settings: Tokenization) -> ExportedProgram:
    """`module` takes the tokenizer's outputs by name."""
    rows = [TRIAL_TEXTS[1]] * min(settings.batch, 2)
    example = tokenizer(rows, truncation=True, max_length=min(_TRACED_TOKENS, settings.longest), return_tensors="pt")
    dynamic = {1: Dim("length", min=settings.shortest, max=settings.longest)}
    if settings.batch > 1:
        dynamic[0] = Dim("batch", min=1, max=settings.batch)
    inputs = [example[name] for name in settings.inputs]
    tabulate_buckets(module, settings.longest)
    with torch.no_grad():
        module(**dict(zip(settings.inputs, inputs)))
    return capture(NamedInputs(module, settings.inputs), inputs, None, [dynamic] * len(inputs))
