"""Splits an encoder-decoder into the methods `encode` and `decode`, with no code for any one architecture.

The model hands its keys and values to a cache, and its attention to a named function. Both are ours here.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch.export import ExportedProgram
from transformers.modeling_outputs import BaseModelOutput

from vkdelegate.backend.decoder import cached_attention
from vkdelegate.backend.decoder.hosting import own_attention, use_attention
from vkdelegate.backend.exporter import capture
from vkdelegate.runtime.tasks.answers import Answer
from vkdelegate.runtime.tasks.task import Run
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision
from vkdelegate.serialization.task_model import Decoding
from vkdelegate.tools.tasks.task import check_match

_log = logging.getLogger("vkdelegate")
_DEFAULT_NEW_TOKENS = 256  # as in transformers' pipelines
_TRIAL_TOKENS = 6
# Generation settings that change the likeliest token, and are not carried out, with the values that do nothing.
_UNSUPPORTED = {
    "sequence_bias": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "condition_on_prev_tokens": False,
    "no_speech_threshold": None,
}

Update = Callable[[int, torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class _Cache(transformers.DynamicCache):
    def __init__(self, update: Update, length: Any = 0) -> None:
        super().__init__()
        self._update, self._length = update, length

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *_: Any, **__: Any) -> Any:
        return self._update(layer, keys, values)

    def get_seq_length(self, *_: Any, **__: Any) -> Any:
        return self._length


def _attend(query: Any, keys: Any, values: Any, bias: Any, scale: float | None) -> Any:
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(query, keys.to(query.dtype), values.to(query.dtype), bias, scale=scale)


class CachedModel(torch.nn.Module):
    """Holds the decoder's own keys and values, and those that its cross-attention makes of the source."""

    last_source: torch.Tensor

    def __init__(self, model: Any, longest_source: int, context: int) -> None:
        super().__init__()
        self.model, self._lengths, self._width = model, {"source": longest_source, "own": context}, 0
        self.register_buffer("last_source", torch.zeros(1, dtype=torch.int64))

    def encode(self, source: torch.Tensor) -> torch.Tensor:
        """The decoder runs too, for the keys and values that it makes of the source. Nothing reads the rest of it."""

        def attend(module: Any, query: Any, keys: Any, values: Any, *_: Any, **options: Any) -> Any:
            return _attend(query, keys, values, options.get("position_bias"), options.get("scaling"))

        def store(layer: int, keys: torch.Tensor, values: torch.Tensor) -> Any:
            self._store("source", layer, torch.arange(keys.shape[2]), keys, values)
            return keys, values

        self._use(attend)
        states = self.model.get_encoder()(source, return_dict=True).last_hidden_state
        self._width, last = states.shape[2], torch.full((1,), states.shape[1] - 1)
        self._logits(torch.zeros(1, 1, dtype=torch.int64), states, _Cache(lambda _, *pair: pair), _Cache(store))
        self.last_source.copy_(last)
        return last + 1

    def decode(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        def attend(module: Any, query: Any, keys: Any, values: Any, *_: Any, **options: Any) -> Any:
            scale, bias = options.get("scaling"), options.get("position_bias")
            if module.is_causal and bias is not None:
                hidden = torch.arange(keys.shape[2]) > position
                return _attend(query, keys, values, bias.masked_fill(hidden, -torch.inf), scale)
            # A query that stands at the end of the source sees just the filled part of its cache.
            last_seen = position if module.is_causal else self.last_source
            return cached_attention(query, keys, values, last_seen, scale, window=0, softcap=0)

        def stored_source(layer: int, *_: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            return self.get_buffer(f"source_keys{layer}"), self.get_buffer(f"source_values{layer}")

        self._use(attend)
        own = _Cache(lambda layer, *pair: self._store("own", layer, position, *pair), position[0])
        return self._logits(token, torch.zeros(1, 1, self._width), own, _Cache(stored_source))

    def hosted(self) -> AbstractContextManager[None]:
        """Around calls of `encode` and `decode`."""
        return own_attention(self.model)

    def clear(self, precision: Precision) -> None:
        for name, cache in list(self.named_buffers(recurse=False)):
            is_half = precision != "fp32" and cache.is_floating_point()
            setattr(self, name, torch.zeros_like(cache, dtype=torch.float16 if is_half else None))

    @staticmethod
    def _use(attend: Callable[..., torch.Tensor]) -> None:
        def in_their_layout(*args: Any, **options: Any) -> tuple[torch.Tensor, None]:
            return attend(*args, **options).transpose(1, 2).contiguous(), None

        use_attention(in_their_layout)

    def _logits(self, token: torch.Tensor, states: torch.Tensor, own: _Cache, source: _Cache) -> Any:
        return self.model(
            encoder_outputs=BaseModelOutput(last_hidden_state=states),
            decoder_input_ids=token,
            decoder_attention_mask=torch.ones_like(token),
            past_key_values=transformers.EncoderDecoderCache(own, source),
            use_cache=True,
            return_dict=True,
        ).logits[:, -1]

    def _store(self, side: str, layer: int, positions: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Any:
        caches = []
        for name, new in ((f"{side}_keys{layer}", keys), (f"{side}_values{layer}", values)):
            if not hasattr(self, name):
                self.register_buffer(name, new.new_zeros(1, new.shape[1], self._lengths[side], new.shape[3]))
            caches.append(self.get_buffer(name))
            torch.ops.aten.index_put_(caches[-1], (None, None, positions), new.to(caches[-1].dtype))
        return tuple(caches)


class _Decode(torch.nn.Module):
    def __init__(self, cached: CachedModel) -> None:
        super().__init__()
        self.cached = cached

    def forward(self, token: torch.Tensor, position: torch.Tensor) -> Any:
        return self.cached.decode(token, position)


def eager_run(cached: CachedModel, methods: dict[str, torch.nn.Module]) -> Run:
    """Runs the methods before they are traced, which also makes their caches."""
    modules = {**methods, "decode": _Decode(cached)}

    def run(*inputs: Any, method: str) -> list[Any]:
        with cached.hosted():
            return [modules[method](*map(torch.tensor, inputs)).numpy()]

    return run


def check_decoder(name: str, model: Any, run: Run, settings: Decoding, ours: Sequence[Any], theirs: Any) -> None:
    """Compare logits at each of a few steps. `ours` are the inputs of `encode`, and `theirs` is the encoder's."""
    vocabulary = model.get_output_embeddings().weight.shape[0]
    tokens = [settings.start_token, *(7 * n % vocabulary for n in range(1, min(_TRIAL_TOKENS, settings.context)))]

    def stepwise() -> list[Any]:
        run(*ours, method="encode")
        answer, rows = Answer(run, settings, []), []
        for token in tokens:
            answer.tokens.append(token)
            rows.append(answer.logits())
        return rows

    def at_once() -> list[Any]:
        return list(model(theirs, decoder_input_ids=torch.tensor([tokens]), use_cache=False).logits[0].numpy())

    check_match(name, "logits", stepwise, at_once, "Export its encoder alone, without --task")


def capture_methods(
    cached: CachedModel, encode: torch.nn.Module, example: Sequence[Any], dynamic_shapes: Any, precision: Precision
) -> dict[str, ExportedProgram]:
    cached.clear(precision)
    step = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)
    with cached.hosted():
        return {
            "encode": capture(encode, list(map(torch.tensor, example)), None, dynamic_shapes),
            "decode": capture(_Decode(cached), step, None, None),
        }


def _listed(tokens: int | Sequence[int] | None) -> list[int]:
    return [tokens] if isinstance(tokens, int) else list(tokens or ())


def describe_decoding(name: str, config: Any, context: int) -> Decoding:
    """From a model's generation configuration."""
    unsupported = [key for key, idle in _UNSUPPORTED.items() if getattr(config, key, None) not in (None, idle)]
    banned, stops = config.bad_words_ids or [], _listed(config.eos_token_id)
    if unsupported := unsupported + ["bad_words_ids"] * any(len(word) > 1 for word in banned):
        raise ExportError(
            f"{name} generates with {', '.join(unsupported)}, which is not supported. "
            "Save a copy of the model without that in its generation_config.json"
        )
    if (config.num_beams or 1) > 1 or config.do_sample:
        _log.warning("%s asks for beam search or sampling, but the file will decode greedily", name)
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if start is None:
        raise ExportError(f"{name} has no decoder_start_token_id. Set one in its generation_config.json")
    return Decoding(
        context=context,
        new_tokens=config.max_new_tokens or (config.max_length - 1 if config.max_length else _DEFAULT_NEW_TOKENS),
        start_token=start,
        stop_tokens=stops,
        shortest=0 if config.min_new_tokens else config.min_length or 0,
        fewest_new_tokens=config.min_new_tokens or 0,
        forced_first=config.forced_bos_token_id,
        forced_last=_listed(config.forced_eos_token_id),
        suppressed=[*_listed(config.suppress_tokens), *(word[0] for word in banned if word[0] not in stops)],
        suppressed_first=_listed(config.begin_suppress_tokens),
        unrepeated_ngram=config.no_repeat_ngram_size or 0,
        repetition_penalty=config.repetition_penalty or 1.0,
    )
