"""Reads from a model's own mask function which keys a query sees."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

# As transformers has them: from the numbers of a batch, a head, a query and a key to whether that key is seen.
MaskFunction = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
_WHOLE_ROWS_CHECKED = 64


@dataclass(frozen=True)
class Reach:
    """A query sees the keys up to its own: all of them, the last `window`, or those in its `chunk`."""

    window: int = 0
    chunk: int = 0

    def first_key(self, queries: torch.Tensor) -> torch.Tensor:
        if self.chunk:
            return queries - queries % self.chunk
        return (queries - self.window + 1).clamp(min=0) if self.window else torch.zeros_like(queries)

    def sees(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return (self.first_key(queries) <= keys) & (keys <= queries)


def _sees(mask: MaskFunction, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    first = torch.zeros((), dtype=torch.int64)
    return mask(first, first, *torch.broadcast_tensors(queries, keys))


def nearest_reach(mask: MaskFunction, context: int) -> Reach:
    """Told by the first query that no longer sees the first key."""
    blind = (~_sees(mask, torch.arange(context), torch.tensor(0))).nonzero()
    if not len(blind):
        return Reach()
    query = blind[0, 0]
    return Reach(window=int(query)) if _sees(mask, query, query - 1) else Reach(chunk=int(query))


def is_same_mask(mask: MaskFunction, reach: Reach, context: int) -> bool:
    """Around both ends of every query's keys, and at every key of some queries."""
    positions = torch.arange(context)
    first = reach.first_key(positions)
    edges = torch.stack([first - 1, first, positions, positions + 1], 1).clamp(0, context - 1)
    some = torch.linspace(0, context - 1, _WHOLE_ROWS_CHECKED).long()
    return all(
        torch.equal(_sees(mask, queries[:, None], keys), reach.sees(queries[:, None], keys))
        for queries, keys in ((positions, edges), (some, positions))
    )
