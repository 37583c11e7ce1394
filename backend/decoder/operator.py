"""Attention over a cache, as an operator that the compiler knows."""

from collections.abc import Mapping
from typing import Any

import torch

from vkdelegate.backend.decoder.masks import Reach


def _check_start(start: torch.Tensor) -> None:
    if start.numel() != 1:
        raise ValueError(f"all rows of cached_attention share one start, but it has the shape {list(start.shape)}")


@torch.library.custom_op("vkdelegate::cached_attention", mutates_args=())
def cached_attention(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    start: torch.Tensor,
    scale: float | None,
    window: int,
    softcap: float,
    chunk: int = 0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal attention of queries that begin at position `start`. A `window`, `softcap` or `chunk` of 0 is none."""
    _check_start(start)
    positions = start.reshape(()) + torch.arange(query.shape[2])[:, None]
    keys, values = (x.to(query.dtype).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = query @ keys.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores.masked_fill(~Reach(window, chunk).sees(positions, torch.arange(keys.shape[2])), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    result: torch.Tensor = scores.softmax(3)[..., : keys.shape[2]] @ values
    return result


@cached_attention.register_fake
def _(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, start: torch.Tensor, *_: Any) -> torch.Tensor:
    _check_start(start)
    return query.new_empty(*query.shape[:3], values.shape[3])


def attend_as_asked(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    start: torch.Tensor,
    reach: Reach,
    options: Mapping[str, Any],
) -> torch.Tensor:
    """With the options and the result's layout of transformers' attention interface."""
    scale, softcap, sinks = options.get("scaling"), options.get("softcap") or 0.0, options.get("s_aux")
    result: torch.Tensor = cached_attention(
        query, keys, values, start, scale, reach.window, softcap, reach.chunk, sinks
    )
    return result.transpose(1, 2).contiguous()
