"""A small program that draws tokens from logits while those are still on the device."""

from pathlib import Path

import torch

from vkdelegate.backend.exporter import export
from vkdelegate.serialization.files import temporary_folder
from vkdelegate.serialization.text_model import DRAW_CONTROLS, DRAWS, WORD_BITS

_BLOCK = 256


def _position(totals: torch.Tensor, rows: torch.Tensor, fractions: torch.Tensor) -> torch.Tensor:
    """For each fraction, where its row of running sums passes that much of the last."""
    # A limit for each element is computed where it is compared. One for each row would cost a barrier.
    limits = fractions[:, None] * totals[:, -1:].expand_as(totals)[rows]
    return (totals[rows] <= limits).sum(1, dtype=torch.int32).clamp(max=totals.shape[1] - 1)


class _Draws(torch.nn.Module):
    """See `DeviceSampler` for its inputs and results."""

    def forward(self, logits: torch.Tensor, controls: torch.Tensor, seen: torch.Tensor) -> torch.Tensor:
        coldness, floor, if_negative, if_positive = controls[:DRAW_CONTROLS]
        for_block, within_block = controls[DRAW_CONTROLS:].view(2, DRAWS)
        is_seen = (seen[:, None] >> torch.arange(WORD_BITS, dtype=torch.int32) & 1).flatten()[: logits.shape[1]] == 1
        scores = logits[0] * torch.where(is_seen, torch.where(logits[0] < 0, if_negative, if_positive), 1)
        scores = torch.nn.functional.pad(scores, (0, -len(scores) % _BLOCK), value=-torch.inf).view(-1, _BLOCK)

        gaps = scores - scores.amax(1).amax()
        weights = (gaps * coldness).exp()
        totals = torch.where(gaps >= floor, weights, 0).cumsum(1)
        blocks = _position(totals[None, :, -1].cumsum(1), torch.zeros(DRAWS, dtype=torch.int32), for_block)
        tokens = blocks * _BLOCK + _position(totals, blocks, within_block)
        own_gaps = gaps.flatten()[tokens]
        likelier = torch.where(gaps > own_gaps[:, None, None], weights, 0).sum(2).sum(1)
        return torch.stack([tokens.float(), own_gaps, likelier / weights.sum(1).sum()], 1)


def sampler_file(vocabulary: int) -> bytes:
    words = torch.zeros(-(-vocabulary // WORD_BITS), dtype=torch.int32)
    examples = torch.zeros(1, vocabulary), torch.zeros(DRAW_CONTROLS + 2 * DRAWS), words
    with temporary_folder() as folder:
        export(_Draws(), examples, path := Path(folder, "sampler.pte"), progress=lambda *_: None)
        return path.read_bytes()
