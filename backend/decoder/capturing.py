"""Traces a causal model with a cache of ours, once it has matched transformers throughout the context."""

import bisect
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from vkdelegate.backend.compact import drop_idle_expansions
from vkdelegate.backend.decoder.hosting import attention_named, carrying, hosting, last_logits
from vkdelegate.backend.decoder.masks import Reach, is_same_mask, nearest_reach
from vkdelegate.backend.decoder.operator import attend_as_asked
from vkdelegate.backend.decoder.recurrences import Step, forgetful, recurrences_of
from vkdelegate.backend.decoder.reference import watch
from vkdelegate.backend.examples import user_placeholders
from vkdelegate.backend.exporter import capture
from vkdelegate.backend.guards import binding_guards
from vkdelegate.backend.sizes import Sizes
from vkdelegate.serialization.errors import ExportError
from vkdelegate.serialization.graph import Precision
from vkdelegate.serialization.symbolic import bounds

_OPENING_TOKENS = 9
_TRIAL_TOKENS = 3
_AGREEMENT = 1e-3
_END = "end_of_last_run"
_OUT_OF_ORDER = "this model has a recurrent state, so a run must start at 0 or where the last one ended"


class ContextTooLongError(ExportError):
    def __init__(self, name: str, cause: str, safe_length: int) -> None:
        super().__init__(f"beyond {safe_length} tokens, {name}'s {cause}. Export it with --length {safe_length}")
        self.cause, self.safe_length = cause, safe_length


class CachedDecoder(torch.nn.Module):
    """Takes tokens and the position of the first, and gives the logits after the last."""

    def __init__(self, model: Any, context: int, reaches: Sequence[Reach], asks_cache: bool) -> None:
        super().__init__()
        self.model, self._context, self._reaches, self._asks_cache = model, context, reaches, asks_cache

    def forward(self, input_ids: torch.Tensor, start: torch.Tensor) -> Any:
        positions = start + torch.arange(input_ids.shape[1])
        layers, states = itertools.count(), itertools.count()

        def attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
            layer = next(layers)
            keys = self._stored(f"keys{layer}", key, positions)
            values = self._stored(f"values{layer}", value, positions)
            return attend_as_asked(query, keys, values, start, self._reaches[layer], options), None

        def carry(shape: Sequence[int], step: Step) -> torch.Tensor:
            state = self._buffer(f"state{next(states)}", shape, torch.float32)
            result, following = step(torch.where(start > 0, state, 0))
            state.copy_(following)
            return result

        with carrying(self.model, carry):
            logits = last_logits(self.model, input_ids, start, attend, self._asks_cache)
        if next(states):
            end = self._buffer(_END, (1,), torch.int64)
            torch._assert_async(((start == 0) | (start == end)).all(), _OUT_OF_ORDER)
            end.copy_(positions[-1:] + 1)
        return logits

    def _buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """It is made by the first run, before tracing."""
        if not hasattr(self, name):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))
        return self.get_buffer(name)

    def _stored(self, name: str, new: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        cache = self._buffer(name, (1, new.shape[1], self._context, new.shape[3]), new.dtype)
        torch.ops.aten.index_put_(cache, (None, None, positions), new.to(cache.dtype))
        return cache


def _agree(result: torch.Tensor, expected: torch.Tensor) -> bool:
    return result.shape == expected.shape and bool((result - expected).norm() <= _AGREEMENT * expected.norm())


def _mismatch(model: Any, tokens: torch.Tensor, length: int, reaches: Sequence[Reach], asks_cache: bool) -> str | None:
    """What differs from transformers at the end of a context of `length`.

    Each attention is compared alone, because one wrong key among thousands hardly shows in the logits.
    """
    tokens = tokens[:, : min(_TRIAL_TOKENS, length)]
    start = torch.tensor([length - tokens.shape[1]])
    reference = watch(model, tokens, int(start))
    if not all(is_same_mask(*pair, length) for pair in {(c.mask, reach) for c, reach in zip(reference.calls, reaches)}):
        return "mask is neither causal, a sliding window nor chunks"
    for call, reach in zip(reference.calls, reaches):
        if not _agree(attend_as_asked(call.query, call.keys, call.values, start, reach, call.options), call.result):
            return "attention does more than scale, cap and mask its scores"

    calls, agreements = iter(reference.calls), list[bool]()

    def attend(module: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        call, count = next(calls), tokens.shape[1]
        expected = call.query, call.keys[:, :, -count:], call.values[:, :, -count:]
        agreements.extend(map(_agree, (query, key, value), expected))
        return call.result, None

    with hosting(model):
        agreements.append(_agree(last_logits(model, tokens, start, attend, asks_cache), reference.logits))
    return None if all(agreements) else "position encoding changes with the length of the text, as LongRoPE's does"


def _checked_attention(model: Any, tokens: torch.Tensor, context: int) -> tuple[list[Reach], bool]:
    """Each attention's reach, and whether the model takes positions from its cache."""
    reaches = [nearest_reach(call.mask, context) for call in watch(model, tokens, 0).calls]
    if not reaches:
        if not any(recurrences_of(model)):
            raise ValueError("it never calls an attention function")
        return [], False

    def mismatch(length: int, asks_cache: bool) -> str | None:
        return _mismatch(model, tokens, length, reaches, asks_cache)

    # Only some models need to be told their cache's length, and others could not be traced with it.
    asks_cache = bool(mismatch(context, False)) and not mismatch(context, True)
    for length in (max(context // 3, 2), context):
        if cause := mismatch(length, asks_cache):
            safe = bisect.bisect(range(1, length), False, key=lambda shorter: bool(mismatch(shorter, asks_cache)))
            if safe <= _TRIAL_TOKENS:
                raise ValueError("its results differ from the first tokens on")
            raise ContextTooLongError(type(model).__name__, cause, safe)
    return reaches, asks_cache


def _checked_decoder(model: Any, tokens: torch.Tensor, context: int) -> CachedDecoder:
    with carrying(model, forgetful):
        reaches, asks_cache = _checked_attention(model, tokens, context)
    # Whatever else carries a sequence's past, such as an unknown recurrence or a bias by position, shows here.
    decoder, split = CachedDecoder(model, context, reaches, asks_cache).eval(), tokens.shape[1] // 2
    with attention_named(model, "eager"):
        expected = model(tokens, use_cache=False).logits[:, -1]
    with hosting(model):
        decoder(tokens[:, :split], torch.tensor([0]))
        if not _agree(decoder(tokens[:, split:], torch.tensor([split])), expected):
            raise ValueError("its results differ")
    return decoder


def capture_decoder(model: Any, context: int, chunk: int, precision: Precision) -> ExportedProgram:
    """Any `chunk` tokens or fewer run at once, within `context`. A recurrent layer may lower that number."""
    chunk = min([chunk, *(recurrence.longest_run for *_, recurrence in recurrences_of(model))])
    name = type(model).__name__
    tokens = torch.arange(min(_OPENING_TOKENS, context))[None] * 7 % model.get_input_embeddings().num_embeddings
    try:
        with torch.no_grad():
            decoder = _checked_decoder(model, tokens, context)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(
            f"{name} needs more than a key-value cache and the recurrent states that vkdelegate knows, or does not "
            f"use transformers' attention interface ({error}). Export it without --task text-generation"
        ) from error
    for key, buffer in decoder.named_buffers(recurse=False):
        is_half = precision != "fp32" and key.startswith(("keys", "values"))
        setattr(decoder, key, torch.zeros_like(buffer, dtype=torch.float16 if is_half else None))

    example = tokens[:, : min(chunk, _TRIAL_TOKENS)].clone(), torch.tensor([0])
    with hosting(model):
        program = capture(decoder, example, None, ({1: Dim.DYNAMIC(min=1, max=chunk)}, None))
    count = Sizes().dimension(user_placeholders(program)[0].meta["val"].shape[1])
    if (guards := binding_guards(program.graph)) or bounds(count) != (1, chunk):
        raise ExportError(f"{name} computes differently for different numbers of tokens: {guards or bounds(count)}")
    drop_idle_expansions(program)
    return program


def is_recurrent(program: ExportedProgram) -> bool:
    return _END in program.graph_signature.buffers
