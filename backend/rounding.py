"""Rounds a weight to codes: each to the nearest, or so that the errors cancel on typical inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torchao.quantization import IntxUnpackedToInt8Tensor

from vkdelegate.backend.compact import Codes

GROUP_SIZE = 32
_PIECE_ELEMENTS = 1 << 22
_LOWEST, _HIGHEST = -8, 7
# The codes that a group's largest value may be scaled to. Those past the range clip it, for finer steps.
_PEAK_CODES = [*torch.arange(-9.5, -6.9, 0.25).tolist(), *torch.arange(6.5, 8.1, 0.25).tolist()]
_DAMPING = 0.05  # as a share of the inputs' mean square
_DRIFT_UNDONE = 0.5  # all of it would fit the samples too closely
_BLOCK_COLUMNS = 128


@dataclass(frozen=True)
class Inputs:
    """The vectors that a matrix multiplies, for each sample: with the earlier layers rounded, and with them exact."""

    rounded: Sequence[torch.Tensor]
    exact: Sequence[torch.Tensor] | None


def _group_size(columns: int, bits: int) -> int:
    """A row that groups do not divide has one scale."""
    return GROUP_SIZE if bits == 4 and columns % GROUP_SIZE == 0 else columns


def _symmetric(codes: torch.Tensor, scales: torch.Tensor, bits: int) -> Codes:
    return Codes(codes, scales, torch.zeros_like(scales, dtype=torch.int8), bits)


def nearest_codes(rows: torch.Tensor, dtype: torch.dtype, bits: int) -> Codes:
    """torchao's numbers. It is given a few rows at a time, since it makes several copies of them."""
    columns = rows.shape[-1]
    group, count = _group_size(columns, bits), max(_PIECE_ELEMENTS // columns, 1)
    codes = torch.empty(rows.shape, dtype=torch.int8)
    scales = torch.empty(*rows.shape[:-1], columns // group, dtype=dtype)
    code_dtype = getattr(torch, f"int{bits}")
    pieces = (tensor.flatten(0, -2).split(count) for tensor in (rows, codes, scales))
    for piece, its_codes, its_scales in zip(*pieces):
        quantized = IntxUnpackedToInt8Tensor.from_hp(piece.to(dtype).contiguous(), [1, group], code_dtype)
        its_codes.copy_(quantized.qdata)
        its_scales.copy_(quantized.scale)
    return _symmetric(codes, scales, bits)


def compensated_codes(rows: torch.Tensor, dtype: torch.dtype, inputs: Sequence[Inputs]) -> Codes:
    """In 4 bits, with `inputs` for each matrix of `rows`."""
    matrices = rows.reshape(-1, *rows.shape[-2:])
    parts = [_compensated(matrix.float(), own) for matrix, own in zip(matrices, inputs)]
    codes, scales = (torch.stack(tensors).reshape(*rows.shape[:-1], -1) for tensors in zip(*parts))
    return _symmetric(codes, scales.to(dtype), 4)


def _sum_of_products(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]], rows: int, columns: int) -> torch.Tensor:
    """Of the outer products of their vectors."""
    total = torch.zeros(rows, columns)
    for left, right in pairs:
        total.addmm_(left.reshape(-1, rows).T.float(), right.reshape(-1, columns).float())
    return total


def _second_moments(inputs: Sequence[torch.Tensor], columns: int) -> torch.Tensor:
    """Damped the more, the fewer the inputs are, so that an expert with none is rounded to the nearest."""
    moments, count = _sum_of_products(zip(inputs, inputs), columns, columns), sum(x.numel() for x in inputs) // columns
    mean = float(moments.diagonal().mean()) or 1.0
    moments.diagonal().add_(mean * _DAMPING * max(1.0, columns / max(count, 1)))
    return moments


def _undoing_drift(matrix: torch.Tensor, inputs: Inputs, inverse_moments: torch.Tensor) -> torch.Tensor:
    """`matrix`, moved towards the one that best gives the exact model's results from the rounded model's inputs."""
    if inputs.exact is None:
        return matrix
    misses = (((exact - x).float() @ matrix.T, x) for exact, x in zip(inputs.exact, inputs.rounded))
    return matrix + _DRIFT_UNDONE * _sum_of_products(misses, *matrix.shape) @ inverse_moments


def _rounded(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (values / scales).round_().clamp_(_LOWEST, _HIGHEST)


def _best_scales(matrix: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
    """Those with the least squared error, weighted by column. Each is exact in half, and may be negative."""
    groups = matrix.unflatten(1, (-1, _group_size(matrix.shape[1], 4)))
    peaks = groups.gather(2, groups.abs().argmax(2, keepdim=True))
    best, least = torch.ones_like(peaks), torch.full_like(peaks, torch.inf)
    for code in _PEAK_CODES:
        scales = (peaks / code).half().float()
        errors = (_rounded(groups, scales).mul_(scales).sub_(groups)).square_().mul_(importance.view(groups.shape[1:]))
        error = errors.sum(2, keepdim=True).masked_fill_(scales == 0, torch.inf)
        is_better = error < least
        best, least = scales.where(is_better, best), error.where(is_better, least)
    return best.squeeze(2)


def _compensated(matrix: torch.Tensor, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """GPTQ (Frantar et al., 2022): each column's error is made up for in the columns that are not yet rounded.

    Those with the largest inputs go first. The scales are fixed beforehand, so that groups stay contiguous.
    """
    moments = _second_moments(inputs.rounded, matrix.shape[1])
    importance, inverse = moments.diagonal().clone(), torch.cholesky_inverse(torch.linalg.cholesky(moments))
    matrix = _undoing_drift(matrix, inputs, inverse)
    scales, order = _best_scales(matrix, importance), importance.argsort(descending=True, stable=True)
    spread = torch.linalg.cholesky(inverse[order[:, None], order], upper=True)
    spread /= spread.diagonal().clone()[:, None]  # row i: how much of column i's error each later column takes

    columns, scales_by_group = matrix.T[order].contiguous(), scales.T.contiguous()
    groups = (order // _group_size(matrix.shape[1], 4)).tolist()
    codes = torch.empty(columns.shape, dtype=torch.int8)
    for start in range(0, len(columns), _BLOCK_COLUMNS):
        end = min(start + _BLOCK_COLUMNS, len(columns))
        errors = columns[start:end]  # each column is replaced by its error
        for number in range(start, end):
            column, scale = columns[number], scales_by_group[groups[number]]
            column.addmv_(columns[start:number].T, spread[start:number, number], alpha=-1)
            codes[number] = code = _rounded(column, scale)
            column.sub_(code * scale)
        columns[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
    return codes[order.argsort()].T, scales
