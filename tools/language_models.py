"""Loads a Hugging Face causal model with its tokenizer."""

import logging
from typing import Any

import transformers
from torch.export import ExportedProgram

from vkdelegate.backend.decoder import ContextTooLongError, capture_decoder
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision
from vkdelegate.serialization.text_model import SAMPLING_SETTINGS, TextModel
from vkdelegate.tools.checkpoints import load_checkpoint, load_config

_log = logging.getLogger("vkdelegate")
_DEFAULT_CONTEXT = 2048
_LONGEST_CHUNK = 512
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50}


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


def _own_sampling(config: Any) -> dict[str, float]:
    """What transformers' `generate` would use. It has defaults of its own for what a model leaves open."""
    stated = {name: value for name in SAMPLING_SETTINGS if (value := getattr(config, name, None)) is not None}
    if not config.do_sample:
        return {name: value for name, value in stated.items() if name == "repetition_penalty"}
    settings = _TRANSFORMERS_SAMPLING | stated
    return {name: value for name, value in settings.items() if value or name != "top_k"}  # a top_k of 0 is none


def _describe(model: Any, tokenizer: Any, context: int) -> TextModel:
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    sampling = _own_sampling(model.generation_config)
    if tokenizer is None:
        return TextModel(context, stops, None, None, {}, None, sampling)
    templates = tokenizer.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    special = {name: str(token) for name, token in tokenizer.special_tokens_map.items() if not isinstance(token, list)}
    stored = tokenizer.backend_tokenizer.to_str()
    return TextModel(context, stops, stored, templates.get("default"), special, templates.get("tool_use"), sampling)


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
