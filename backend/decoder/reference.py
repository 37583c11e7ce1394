"""Watches transformers run a few tokens anywhere in a context, after a past of made-up keys and values."""

import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from transformers.masking_utils import causal_mask_function, eager_mask

from vkdelegate.backend.decoder.hosting import KeysAndValues, attention_named
from vkdelegate.backend.decoder.masks import MaskFunction

_WATCHED = "vkdelegate_watched"


@dataclass(frozen=True)
class AttentionCall:
    query: torch.Tensor
    keys: torch.Tensor  # the past too
    values: torch.Tensor
    options: dict[str, Any]
    mask: MaskFunction
    result: torch.Tensor


@dataclass(frozen=True)
class Reference:
    calls: list[AttentionCall]
    logits: torch.Tensor


def _made_up_past(model: Any, tokens: torch.Tensor, length: int) -> Any:
    @cache
    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    past = KeysAndValues()
    if length:
        model(tokens, past_key_values=past, use_cache=True, logits_to_keep=1)
        for layer in past.layers:
            if not layer.is_initialized:  # it has no attention, but the model may ask it for the past's length
                layer.update(torch.zeros(1, 1, 1, 1), torch.zeros(1, 1, 1, 1))
            keys, values = (noise(*x.shape[:-2], length + 1, x.shape[-1]) for x in (layer.keys, layer.values))
            layer.keys, layer.values = keys[..., 1:, :], values[..., :-1, :]
    return past


def watch(model: Any, tokens: torch.Tensor, start: int) -> Reference:
    calls: list[AttentionCall] = []
    masks: list[tuple[torch.Tensor, MaskFunction]] = []

    def make_mask(*, mask_function: MaskFunction = causal_mask_function, **options: Any) -> torch.Tensor:
        masks.append((eager_mask(mask_function=mask_function, **options), mask_function))
        return masks[-1][0]

    def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        eager = sys.modules[type(module).__module__].eager_attention_forward
        result, weights = eager(module, query, key, value, attention_mask, **options)
        # A mask that the model has changed is taken for causal, and its results show whether it is.
        mask = next((function for made, function in masks if made is attention_mask), causal_mask_function)
        calls.append(AttentionCall(query, key, value, options, mask, result))
        return result, weights

    transformers.AttentionInterface.register(_WATCHED, attend)
    transformers.AttentionMaskInterface.register(_WATCHED, make_mask)
    with attention_named(model, _WATCHED):
        past = _made_up_past(model, tokens, start)
        calls.clear()
        positions = start + torch.arange(tokens.shape[1])[None]
        output = model(tokens, position_ids=positions, past_key_values=past, use_cache=True, logits_to_keep=1)
        return Reference(calls, output.logits[:, -1])
