"""Quantize, dequantize and choose-parameters on their own. Codes must be exactly PyTorch's."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torchao.quantization  # noqa: F401

from support import check

pt2e, ao = torch.ops.quantized_decomposed, torch.ops.torchao
TOLERANCES = {torch.float16: 1e-3, torch.float32: 1e-6, torch.float64: 1e-14}


@pytest.mark.parametrize("real", [torch.float16, torch.float32], ids=str)
def test_affine_by_tensor_channel_token_and_block(real):
    def model(x):
        results = []
        for block, code, limits, mapping in (
            ([6, 32], torch.uint8, (0, 255), "ASYMMETRIC"),
            ([6, 1], torch.int16, (-2000, 2000), "SYMMETRIC_NO_CLIPPING_ERR"),
            ([1, 32], torch.int8, (-128, 127), "SYMMETRIC"),
            ([3, 8], torch.int32, (-1000, 999), "ASYMMETRIC"),
        ):
            scale, zero = ao.choose_qparams_affine(x, mapping, block, code, *limits, None, None, torch.int32)
            codes = ao.quantize_affine(x, block, scale, zero, code, *limits)
            results += [scale, zero, codes, ao.dequantize_affine(codes, block, scale, zero, code, *limits, real)]
        return results

    check(model, (torch.randn(6, 32) * 3 + 1).to(real), tolerance=TOLERANCES[real])


@pytest.mark.parametrize("real", [torch.float16, torch.float32], ids=str)
def test_pt2e_by_tensor_channel_token_and_group(real):
    def model(x, scales, zeros):
        results = []
        for code, limits in ((torch.uint8, (0, 255)), (torch.int16, (-32768, 32767)), (torch.int32, (-(2**20), 2**20))):
            codes = pt2e.quantize_per_tensor(x, 0.013, 3, *limits, code)
            results += [codes, pt2e.dequantize_per_tensor(codes, 0.013, 3, *limits, code, out_dtype=torch.float64)]
        byte = (-128, 127, torch.int8)
        for choose in (pt2e.choose_qparams.tensor, pt2e.choose_qparams_symmetric.tensor):
            chosen = choose(x.float(), -128, 127, 1e-7, torch.int8)
            codes = pt2e.quantize_per_tensor.tensor(x, *chosen, *byte)
            results += [*chosen, codes, pt2e.dequantize_per_tensor.tensor(codes, *chosen, *byte)]
        by_channel = pt2e.quantize_per_channel(x, scales[:, 0], zeros[:, 0], 0, *byte)
        by_token = pt2e.quantize_per_token(x, scales[:, :1], zeros[:, :1], *byte)
        by_group = pt2e.quantize_per_channel_group(x, scales, zeros, *byte, 8)
        return (
            *results,
            by_channel,
            by_token,
            by_group,
            pt2e.dequantize_per_channel(by_channel, scales[:, 0], zeros[:, 0], 0, *byte, out_dtype=real),
            pt2e.dequantize_per_token(by_token, scales[:, :1], zeros[:, :1], *byte, real),
            pt2e.dequantize_per_channel_group(by_group, scales, zeros, *byte, 8, real),
            *pt2e.choose_qparams_per_token_asymmetric(x.float(), torch.int8),
            pt2e.choose_qparams_per_token(x, torch.int8)[0].float(),
        )

    inputs = torch.randn(6, 32).to(real), torch.rand(6, 4) / 30 + 0.01, torch.randint(-9, 9, (6, 4))
    check(model, *inputs, tolerance=TOLERANCES[real])


def test_large_doubles_are_rounded():
    def model(x):
        return x.floor(), x.ceil(), x.trunc(), x.round(), x.long(), x.fmod(7.0)

    wholes = torch.tensor([0, 1, 2, 2**20 + 1, 2**21, 2**24 + 1, 2**31, 2**40 + 1, 2**52 - 1, 2**60 + 2**31])
    x = wholes.double()[:, None] + torch.tensor([0, 0.25, 0.5, 0.75])
    check(model, torch.cat([x, -x]), tolerance=1e-30)


def test_double_precision():
    def model(x):
        scale, zero = ao.choose_qparams_affine(x, "ASYMMETRIC", [1, 32], torch.int32, keepdim=True)
        limits = (-(2**31), 2**31 - 1, torch.int32)
        codes = pt2e.quantize_per_token(x, scale, zero, *limits)
        return scale, zero, codes, pt2e.dequantize_per_token(codes, scale, zero.long(), *limits, torch.float64)

    check(model, torch.randn(6, 32, dtype=torch.float64), tolerance=TOLERANCES[torch.float64])
