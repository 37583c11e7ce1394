"""Gives a Hugging Face causal model a key-value cache, with no code for any one architecture.

Every such model hands its queries, keys and values to an attention function that its configuration names. Ours
keeps the cache itself, so the model runs as if it had none.
"""

import itertools
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

from vkdelegate.backend.exporter import capture
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision

_ATTENTION = "vkdelegate"
_TRIAL_TOKENS = 9


@torch.library.custom_op("vkdelegate::cached_attention", mutates_args=())
def cached_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    start: torch.Tensor,
    scale: float | None,
    window: int,
    softcap: float,
) -> torch.Tensor:
    """Causal attention of queries that begin at position `start[0]`. A `window` or `softcap` of 0 is none."""
    ages = start + torch.arange(query.shape[2])[:, None] - torch.arange(keys.shape[2])
    keys, values = (x.to(query.dtype).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = query @ keys.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    result: torch.Tensor = (
        scores.masked_fill((ages < 0) | (ages >= (window or keys.shape[2])), -torch.inf).softmax(3) @ values
    )
    return result


@cached_attention.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, *_: Any) -> torch.Tensor:
    return query.new_empty(*query.shape[:3], values.shape[3])


class CachedDecoder(torch.nn.Module):
    """Takes tokens and the position of the first, and gives the logits after the last."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self._context = model, context

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor) -> torch.Tensor:
        positions, layers = start + torch.arange(input_ids.shape[1]), itertools.count()

        def attend(
            module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, **options: Any
        ) -> Any:
            layer = next(layers)
            keys, values = (
                self._stored(f"keys{layer}", key, positions),
                self._stored(f"values{layer}", value, positions),
            )
            window, softcap = _window(module, options), options.get("softcap") or 0.0
            result = cached_attention(query, keys, values, start, options.get("scaling"), window, softcap)
            return result.transpose(1, 2).contiguous(), None

        transformers.AttentionInterface.register(_ATTENTION, attend)
        logits: torch.Tensor = self.model(
            input_ids, position_ids=positions[None], use_cache=False, logits_to_keep=1
        ).logits
        return logits[:, -1]

    def _stored(self, name: str, new: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        if not hasattr(self, name):
            self.register_buffer(name, new.new_zeros(1, new.shape[1], self._context, new.shape[3]))
        cache = self.get_buffer(name)
        torch.ops.aten.index_put_(cache, (None, None, positions), new.to(cache.dtype))
        return cache


def _window(module: Any, options: dict[str, Any]) -> int:
    """Some models pass their window, and others have it only in the mask, which is not made here."""
    if "sliding_window" in options:
        return options["sliding_window"] or 0
    config = getattr(module, "config", None)
    kinds = getattr(config, "layer_types", None)
    slides = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return (getattr(config, "sliding_window", None) or 0) if slides else 0


def _check(decoder: CachedDecoder, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """Whatever else carries a sequence's past, such as a recurrent layer or a bias by position, shows here."""
    name, split = type(decoder.model).__name__, tokens.shape[1] // 2
    try:
        decoder(tokens[:, :split], torch.tensor([0]))
        logits = decoder(tokens[:, split:], torch.tensor([split]))
    except Exception as error:
        raise ExportError(f"{name} does not run with a key-value cache of ours: {error}") from error
    if not (logits - expected).norm() <= 1e-3 * expected.norm():
        raise ExportError(
            f"{name} needs more than a key-value cache, or does not use transformers' attention interface. "
            "Export it without --task text-generation"
        )


def capture_decoder(model: Any, context: int, chunk: int, precision: Precision) -> ExportedProgram:
    """Any `chunk` tokens or fewer run at once, at any place within `context`."""
    tokens = torch.arange(min(_TRIAL_TOKENS, context))[None] * 7 % model.get_input_embeddings().num_embeddings
    with torch.no_grad():
        model.set_attn_implementation("eager")
        expected = model(tokens, use_cache=False).logits[:, -1]
        decoder = CachedDecoder(model, context).eval()
        transformers.AttentionInterface.register(_ATTENTION, None)
        model.set_attn_implementation(_ATTENTION)
        _check(decoder, tokens, expected)
    for name, cache in decoder.named_buffers(recurse=False):
        setattr(decoder, name, torch.zeros_like(cache, dtype=torch.float16 if precision == "fp16" else None))
    example = tokens[:, : min(chunk, 3)].clone(), torch.tensor([0])
    return capture(decoder, example, None, ({1: Dim("tokens", min=1, max=chunk)}, None))
