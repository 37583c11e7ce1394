"""Kernels over awkward shapes, in both precisions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support import check, check_templates, quick

both_precisions = pytest.mark.parametrize("precision", ["fp32", "fp16"])


@both_precisions
@pytest.mark.parametrize("m,n,k", [(1, 1, 1), (3, 3, 3), (1, 70, 129), (33, 1, 65), (65, 129, 17), (5, 9, 20000)])
def test_linear(m, n, k, precision):
    check_templates(nn.Linear(k, n), torch.randn(m, k), precision=precision)


@both_precisions
def test_products_of_computed_and_transposed_operands(precision):
    def products(a, b, w):
        return a @ b, F.linear(a, w)

    check_templates(products, torch.randn(2, 3, 9, 13), torch.randn(3, 13, 7), torch.randn(5, 13), precision=precision)


CONVOLUTIONS = {
    "stem": (lambda: nn.Conv2d(3, 16, 7, 2, 3), (2, 3, 23, 21)),
    "patches": (lambda: nn.Conv2d(3, 24, 8, 8), (1, 3, 32, 24)),
    "dilated": (lambda: nn.Conv2d(16, 24, 3, 1, 2, 2, bias=False), (2, 16, 9, 10)),
    "ragged channels": (lambda: nn.Conv2d(13, 11, (1, 3), (2, 1)), (1, 13, 7, 9)),
    "grouped": (lambda: nn.Conv2d(24, 12, 3, padding=1, groups=2), (2, 24, 6, 5)),
    "depthwise multiplier": (lambda: nn.Conv2d(5, 10, 3, 2, 1, groups=5), (2, 5, 9, 8)),
    "depthwise 1d": (lambda: nn.Conv1d(16, 16, 5, padding=4, dilation=2, groups=16), (2, 16, 19)),
    "1d": (lambda: nn.Conv1d(16, 8, 3, 2, 1), (1, 16, 21)),
    "3d": (lambda: nn.Conv3d(8, 6, 2, padding=1), (1, 8, 4, 3, 5)),
    "transposed": (lambda: nn.ConvTranspose2d(16, 6, 3, 2, 1, 1, groups=2), (2, 16, 5, 4)),
}


@both_precisions
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, precision):
    layer, shape = CONVOLUTIONS[name]
    check_templates(layer(), torch.randn(shape), precision=precision)


ATTENTIONS = {
    "one key": ((1, 1, 1, 8), (1, 1, 1, 8), {}),
    "causal": ((2, 2, 70, 12), (2, 2, 70, 12), {"is_causal": True}),
    "grouped heads": ((1, 4, 5, 16), (1, 2, 33, 16), {"enable_gqa": True, "scale": 0.3}),
    "one query": ((1, 6, 1, 20), (1, 2, 301, 20), {"enable_gqa": True}),
    "no heads": ((9, 8), (11, 8), {}),
    "wide heads": ((1, 2, 9, 136), (1, 2, 9, 136), {"is_causal": True}),
    "widest heads": ((1, 1, 19, 256), (1, 1, 21, 256), {}),
    "few queries of many keys": ((2, 4, 3, 12), (2, 2, 1101, 12), {"enable_gqa": True}),
    "splits that see no key": ((1, 1, 5, 8), (1, 1, 1101, 8), {"is_causal": True}),
}


@both_precisions
@pytest.mark.parametrize("name", quick(ATTENTIONS, *ATTENTIONS.keys() - {"widest heads"}))
def test_attention(name, precision):
    query, key, options = ATTENTIONS[name]
    inputs = torch.randn(query), torch.randn(key), torch.randn(key)
    check_templates(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options), *inputs, precision=precision)


@both_precisions
def test_attention_with_a_dynamic_length_and_a_padding_mask(precision):
    def attend(x, keep):
        bias = (1 - keep[:, None, None, :]) * torch.finfo(torch.float32).min
        return F.scaled_dot_product_attention(x, x, x, bias)

    def inputs(length):
        keep = torch.ones(2, length)
        keep[1, length // 2 :] = 0
        return torch.randn(2, 2, length, 16), keep

    length = Dim("length", max=100)
    check_templates(
        attend, *inputs(17), precision=precision, dynamic=({2: length}, {1: length}), also=[inputs(1), inputs(100)]
    )


@both_precisions
@pytest.mark.parametrize("length", [1, 3, 129, 768, 9001])
def test_norms(length, precision):
    def norms(x):
        return F.layer_norm(x, [length]), F.rms_norm(x, [length]), x.softmax(1), x.log_softmax(1), x.softmax(0)

    check(norms, torch.randn(5, length) * 2, precision=precision)


@pytest.mark.parametrize("length", [200_000, 1_000_003])
def test_long_reductions_and_scans(length):
    check(lambda x: (x.sum(), x.argmax(), (x > 0.5).cumsum(0)), torch.rand(length))


def test_a_convolutional_net_at_dynamic_batch_height_and_width():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(8, 16, 3, padding=1),
        nn.GroupNorm(2, 16),
        nn.AdaptiveAvgPool2d(1),
    )
    sizes = {0: Dim.DYNAMIC(max=3), 2: Dim.DYNAMIC(min=8, max=40), 3: Dim.DYNAMIC(min=8, max=33)}
    others = [(torch.randn(1, 3, 9, 33),), (torch.randn(3, 3, 40, 8),)]
    check(model, torch.randn(2, 3, 17, 20), dynamic=(sizes,), also=others)
