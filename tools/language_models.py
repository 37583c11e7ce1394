"""Loads a Hugging Face causal model with its tokenizer."""

import logging
from typing import Any

import transformers
from torch.export import ExportedProgram

from vkdelegate.backend.decoder import ContextTooLongError, capture_decoder
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision
from vkdelegate.serialization.text_model import TextModel
from vkdelegate.tools.checkpoints import load_checkpoint, load_config

_log = logging.getLogger("vkdelegate")
_DEFAULT_CONTEXT = 2048
_LONGEST_CHUNK = 512


def _load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        # For a folder with no tokenizer's files, transformers makes up one that has only special tokens.
        if tokenizer.is_fast and len(tokenizer) > len(tokenizer.all_special_ids):
            return tokenizer
    except (OSError, ValueError, TypeError):
        pass
    _log.warning("%s has no tokenizer, so its file can run on token ids but cannot generate text", name)
    return None


def _describe(model: Any, tokenizer: Any, context: int) -> TextModel:
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if tokenizer is None:
        return TextModel(context, stops, None, None, {})
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if not isinstance(token, list)}
    return TextModel(context, stops, tokenizer.backend_tokenizer.to_str(), template, special)


def capture_language_model(name: str, length: int | None, precision: Precision) -> tuple[ExportedProgram, TextModel]:
    if load_config(name).is_encoder_decoder:
        raise ExportError(
            f"{name} has an encoder, without which its decoder says nothing of the input. Leave out --task"
        )
    checkpoint = load_checkpoint(name, transformers.AutoModelForCausalLM)
    model = checkpoint.model
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or length or _DEFAULT_CONTEXT
    context = length or min(limit, _DEFAULT_CONTEXT)
    if not 2 <= context <= limit:
        raise ExportError(f"{name} takes at most {limit} tokens. Give a --length from 2 to that")
    try:
        exported = capture_decoder(model, context, min(context, _LONGEST_CHUNK), precision)
    except ContextTooLongError as error:
        if length:
            raise
        context = error.safe_length
        _log.warning("The context is %d tokens, because beyond that the model's %s", context, error.cause)
        exported = capture_decoder(model, context, min(context, _LONGEST_CHUNK), precision)
    checkpoint.check_use(exported, model)
    return exported, _describe(model, _load_tokenizer(name), context)
