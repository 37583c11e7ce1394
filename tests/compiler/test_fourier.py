"""Fourier transforms and complex arithmetic."""

import pytest
import torch
from torch import fft
from torch.export import Dim

from support import Traced, assert_matches, check, check_export, exported_bytes, quick
from vkdelegate.runtime import load
from vkdelegate.serialization.errors import ExportError, InputError

# Past 127 a prime takes Bluestein's method, and past 1024 a row takes two passes.
LENGTHS = (1, 2, 7, 12, 127, 131, 400, 1024, 1031, 2048, 6000, 1 << 17)


def real(*results):
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in results]


@pytest.mark.parametrize("length", quick(LENGTHS, 1, 7, 131, 400, 2048))
def test_every_kind_at_a_length(length):
    def model(x, y):
        z = torch.complex(x, y)
        return real(fft.rfft(x), fft.ifft(z, norm="ortho"), fft.irfft(z, length))

    check(model, torch.randn(3, length), torch.randn(3, length))


def test_two_axes_other_axes_and_other_lengths():
    def model(x):
        half = fft.rfft2(x)
        return real(half, fft.irfft2(half * half, x.shape[1:]), fft.fftshift(fft.fft(x, 9, 1)), fft.hfft(x[0], dim=0))

    check(model, torch.randn(2, 6, 5))


def test_a_dynamic_length():
    also = [(torch.randn(2, length),) for length in (4, 13, 50)]
    dynamic = [{1: Dim("length", min=4, max=50)}]
    check(lambda x: real(fft.rfft(x, norm="ortho"), fft.ifft(x)), torch.randn(2, 10), dynamic=dynamic, also=also)


def test_the_angle_of_a_real_bin_is_that_of_torch():
    check(lambda x: fft.rfft(x).angle(), torch.randn(16, 10))


def test_stft_of_any_number_of_samples():
    def model(x):
        return torch.stft(x, 16, 4, 12, torch.hann_window(12), return_complex=True).abs()

    also = [(torch.randn(2, samples),) for samples in (40, 199)]
    check_export(model, torch.randn(2, 64), dynamic=[{1: Dim("samples", min=32, max=200)}], also=also)


ISTFTS = {
    "plain": {},
    "odd window": {"win_length": 11, "normalized": True, "length": 9},
    "longer than its frames": {"center": False, "length": 90},
}


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.parametrize("name", ISTFTS)
def test_istft_of_any_number_of_frames(name):
    def model(size, phase):
        window = torch.hamming_window(ISTFTS[name].get("win_length", 16))
        return torch.istft(torch.polar(size, phase), 16, 4, window=window, **ISTFTS[name])

    def inputs(frames):
        return torch.rand(2, 9, frames), torch.randn(2, 9, frames)

    check(model, *inputs(10), dynamic=[{2: Dim("frames", min=2, max=30)}] * 2, also=[inputs(2), inputs(30)])


def test_istft_fails_as_torch_does_where_the_windows_leave_a_gap():
    def model(pairs, window):
        return torch.istft(torch.view_as_complex(pairs), 8, 2, window=window, center=False)

    pairs = torch.randn(5, 6, 2)
    with pytest.raises(InputError, match="windows of istft"):
        Traced(model, pairs, torch.ones(8)).run((pairs, torch.hann_window(8)))


def test_complex_inputs_and_outputs():
    def model(z, x):
        return fft.fft(z) * x, fft.irfft(z)

    z, x = torch.randn(3, 6, dtype=torch.cfloat), torch.randn(6)
    with load(exported_bytes(model, z, x)) as program:
        assert_matches(program.run(z.numpy(), x.numpy()), model(z, x))


def test_everyday_complex_operators():
    def model(x, y):
        z, w = torch.complex(x, y), torch.exp(1j * y) + x
        masked = torch.zeros_like(z)
        masked[:, 1:3] = z[:, :2] * (2 - 1j)
        return real(
            *(z / w, 1 / z, z - 2j, z.sqrt(), z.log(), z**2, z**0.3, z.sgn(), z.conj() * w, z.conj().imag * 1, w.real),
            *(z.sin(), z.cos(), z * fft.fftfreq(4, 0.1), fft.fftfreq(5), fft.rfftfreq(7, 2)),
            *(z @ w.mT, torch.einsum("ab,cb->ac", z, w), torch.where(x > 0, z, 0), torch.cat([z, x.to(z.dtype)])),
            *(
                masked,
                z == w,
                x.angle(),
                *z.chunk(2, 1),
                torch.nn.functional.pad(z, (1, 2)),
                torch.stack([z, w]).sum(0),
            ),
        )

    check(model, torch.randn(3, 4), torch.randn(3, 4))


@pytest.mark.tooling
def test_an_operator_with_no_complex_form_is_named(caplog):
    with pytest.raises(ExportError):
        exported_bytes(lambda x: torch.complex(x, x).tanh().abs(), torch.randn(4))
    assert "lacks these for them: aten.tanh.default" in caplog.text
