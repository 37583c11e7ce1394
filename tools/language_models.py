"""Loads a Hugging Face causal model with its tokenizer."""

import logging
from dataclasses import replace
from typing import Any

from torch.export import ExportedProgram

from vkdelegate.backend.decoder import ContextTooLongError, capture_decoder, is_recurrent
from vkdelegate.backend.decoder.drawing import sampler_file
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision
from vkdelegate.serialization.text_model import SAMPLING_SETTINGS, TextModel
from vkdelegate.tools.causal_checkpoints import load_causal, load_tokenizer

_log = logging.getLogger("vkdelegate")
_DEFAULT_CONTEXT = 2048
_LONGEST_CHUNK = 512
_MOST_LOGITS_FOR_THE_HOST = 1 << 14  # it samples from so few sooner than a second program would
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50}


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
    checkpoint = load_causal(name)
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
    if (tokenizer := load_tokenizer(name)) is None:
        _log.warning("%s has no tokenizer, so its file can run on token ids but cannot generate text", name)
    vocabulary = exported.graph.output_node().args[0][-1].meta["val"].shape[-1]
    sampler = sampler_file(vocabulary) if vocabulary > _MOST_LOGITS_FOR_THE_HOST else b""
    return exported, replace(_describe(model, tokenizer, context), is_recurrent=is_recurrent(exported), sampler=sampler)
