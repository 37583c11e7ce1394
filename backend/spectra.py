"""torch's Fourier transforms, written with operators on real tensors whose last axis holds the two parts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
_LEAST_OVERLAP = 1e-11  # as in torch


def as_pairs(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj()) if z.is_complex() else torch.stack([z, torch.zeros_like(z)], -1)


def from_pairs(pairs: Tensor) -> Tensor:
    return torch.complex(pairs[..., 0], pairs[..., 1])


@torch.library.custom_op("vkdelegate::fourier", mutates_args=())
def fourier(pairs: Tensor, is_inverse: bool) -> Tensor:
    """Like the next two, it works along the last axis of the numbers, and does not scale them."""
    z = from_pairs(pairs)
    return as_pairs(torch.fft.ifft(z, norm="forward") if is_inverse else torch.fft.fft(z)).contiguous()


@torch.library.custom_op("vkdelegate::fourier_of_real", mutates_args=())
def fourier_of_real(signal: Tensor) -> Tensor:
    return as_pairs(torch.fft.rfft(signal)).contiguous()


@torch.library.custom_op("vkdelegate::fourier_to_real", mutates_args=())
def fourier_to_real(half_spectrum: Tensor, length: int) -> Tensor:
    signal: Tensor = torch.fft.irfft(from_pairs(half_spectrum), length, norm="forward")
    return signal.contiguous()


@torch.library.custom_op("vkdelegate::overlap_add", mutates_args=())
def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """[batch, frame, place] gives [batch, time]."""
    count, size = frames.shape[1:]
    return functional.fold(frames.mT, (1, size + (count - 1) * hop), (1, size), stride=hop).flatten(1)


fourier.register_fake(lambda pairs, is_inverse: pairs.new_empty(pairs.shape))
fourier_of_real.register_fake(lambda signal: signal.new_empty(*signal.shape[:-1], signal.shape[-1] // 2 + 1, 2))
fourier_to_real.register_fake(lambda half_spectrum, length: half_spectrum.new_empty(*half_spectrum.shape[:-2], length))
overlap_add.register_fake(lambda x, hop: x.new_empty(x.shape[0], x.shape[2] + (x.shape[1] - 1) * hop))


def _along(pairs: Tensor, dims: Sequence[int], is_inverse: bool) -> Tensor:
    for dim in dims:
        pairs = fourier(pairs.movedim(dim, -2), is_inverse).movedim(-2, dim)
    return pairs


def _scaled(x: Tensor, lengths: Sequence[int], normalization: int) -> Tensor:
    """ATen's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    count = math.prod(lengths)
    return x / (count if normalization == 2 else torch.sym_sqrt(count)) if normalization else x


def _complex_to_complex(z: Tensor, dims: Sequence[int], normalization: int, is_forward: bool) -> Tensor:
    return from_pairs(_scaled(_along(as_pairs(z), dims, not is_forward), [z.shape[d] for d in dims], normalization))


def _real_to_complex(x: Tensor, dims: Sequence[int], normalization: int, is_onesided: bool) -> Tensor:
    if not is_onesided:
        return _complex_to_complex(x, dims, normalization, is_forward=True)
    half = fourier_of_real(x.movedim(dims[-1], -1)).movedim(-2, dims[-1])
    return from_pairs(_scaled(_along(half, dims[:-1], False), [x.shape[dim] for dim in dims], normalization))


def _complex_to_real(z: Tensor, dims: Sequence[int], normalization: int, length: int) -> Tensor:
    half = _along(as_pairs(z), dims[:-1], is_inverse=True).movedim(dims[-1], -2)
    signal = fourier_to_real(half, length).movedim(-1, dims[-1])
    return _scaled(signal, [signal.shape[dim] for dim in dims], normalization)


def stft(
    x: Tensor,
    n_fft: int,
    hop: int | None,
    width: int | None,
    window: Tensor | None,
    is_normalized: bool,
    is_onesided: bool | None,
    is_complex: bool | None,
    aligns_to_window: bool | None = None,
) -> Tensor:
    """Stands in for torch's after its padding. A trace of that one holds only for some numbers of samples."""
    window = torch.ones(width or n_fft, dtype=x.dtype) if window is None else window
    if x.is_complex() or window.is_complex() or is_onesided is False or is_complex is None or aligns_to_window:
        settings = n_fft, hop, width, window, is_normalized, is_onesided, is_complex, aligns_to_window
        result: Tensor = _aten.stft.default(x, *settings)
        return result
    frames = x.unfold(-1, n_fft, hop or n_fft // 4) * _centred(window, n_fft)
    pairs = _scaled(fourier_of_real(frames), [n_fft], is_normalized)
    return from_pairs(pairs).mT if is_complex else pairs.transpose(-2, -3)


def _centred(window: Tensor, length: int) -> Tensor:
    return functional.pad(window, ((length - len(window)) // 2, (length - len(window) + 1) // 2))


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """Stands in for torch's, which reads the window's values while it is traced. Here a run checks them."""
    hop, width = hop_length or n_fft // 4, win_length or n_fft
    spectra = (input if input.dim() == 3 else input[None]).mT
    is_onesided = spectra.shape[2] != n_fft if onesided is None else onesided
    bins = n_fft // 2 + 1 if is_onesided else n_fft
    if (
        not input.is_complex()
        or spectra.shape[2] != bins
        or (is_onesided and return_complex)
        or not hop <= width <= n_fft
    ):
        raise ValueError(f"istft needs {bins} complex bins, and hop_length <= win_length <= n_fft")
    window = _centred(torch.ones(width, dtype=spectra.real.dtype) if window is None else window, n_fft)
    norm = "ortho" if normalized else "backward"
    frames = torch.fft.ifft(spectra, norm=norm) if return_complex else torch.fft.irfft(spectra, n_fft, norm=norm)

    def signal_of(windowed: Tensor, fill: float) -> Tensor:
        whole, start = overlap_add(windowed, hop), n_fft // 2 if center else 0
        extra = -start if length is None else start + length - whole.shape[1]
        kept = torch.arange(whole.shape[1] + extra - start) + start
        return torch.where(kept < whole.shape[1], whole[:, kept.clamp(max=whole.shape[1] - 1)], fill)

    overlap = signal_of(window.square().expand(1, spectra.shape[1], n_fft), 1)
    torch._assert_async(overlap.abs().min() >= _LEAST_OVERLAP, "the windows of istft overlap to more than 0 everywhere")
    parts = [
        signal_of(part * window, 0) / overlap for part in ((frames.real, frames.imag) if return_complex else [frames])
    ]
    signal = torch.complex(*parts) if return_complex else parts[0]
    return signal if input.dim() == 3 else signal[0]


def _frequencies(n: int, d: float = 1.0, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return ((torch.arange(n) + n // 2) % n - n // 2).to(dtype or torch.float32) * (1 / (n * d))


def _real_frequencies(n: int, d: float = 1.0, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    return torch.arange(n // 2 + 1).to(dtype or torch.float32) * (1 / (n * d))


FORMULAS: dict[Any, Callable[..., Tensor]] = {
    _aten._fft_c2c.default: _complex_to_complex,
    _aten._fft_r2c.default: _real_to_complex,
    _aten._fft_c2r.default: _complex_to_real,
    _aten.istft.default: istft,
    _aten.fft_fftfreq.default: _frequencies,
    _aten.fft_rfftfreq.default: _real_frequencies,
}
