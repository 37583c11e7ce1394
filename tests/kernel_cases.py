"""For each template, a model that uses it at sizes that leave ragged edges."""

from functools import cache

import torch
import torch.nn.functional as F
import torchvision.ops
from torch import nn

from quantized_models import quantized
from support import Traced


def _attention(precision):
    mask = torch.rand(1, 1, 67, 75) > 0.3
    mask[0, 0, 5] = False
    inputs = torch.randn(1, 2, 67, 16), torch.randn(1, 2, 75, 16), torch.randn(1, 2, 75, 20), mask
    return Traced(F.scaled_dot_product_attention, *inputs, precision=precision)


def _suppression():
    boxes = torch.rand(77, 4) + torch.tensor([0, 0, 1, 1])
    return Traced(lambda boxes, scores: torchvision.ops.nms(boxes, scores, 0.5), boxes, torch.rand(77))


def _few_queries(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, torch.arange(k.shape[2])[None] % 3 > 0, enable_gqa=True)


class Gate(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(inputs))
        self.gate, self.up = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)

    def forward(self, x):
        x = self.weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())
        return F.silu(self.gate(x)) * self.up(x)


CASES = {
    "pointwise": lambda: Traced(lambda a, b: (a * b).relu(), torch.randn(5, 3, 67), torch.randn(3, 1)),
    "reduce": lambda: Traced(lambda x: x.sum(1), torch.randn(3, 136, 12)),
    "norm": lambda: Traced(lambda x: F.layer_norm(x, [200]), torch.randn(35, 200) + 3),
    "scan": lambda: Traced(lambda x: x.cumsum(1), torch.randint(-9, 9, (11, 301))),
    "fourier": lambda: Traced(lambda x: torch.view_as_real(torch.fft.rfft(x)), torch.randn(11, 84)),
    "sieve": _suppression,
    "depthwise": lambda: Traced(nn.Conv2d(24, 24, (3, 5), (2, 1), 2, groups=24), torch.randn(2, 24, 9, 11)),
    "matmul_shared": lambda: Traced(nn.Linear(300, 133), torch.randn(131, 300)),
    "matmul_cooperative": lambda: Traced(nn.Linear(600, 136), torch.randn(131, 600), precision="fp16"),
    "matmul_half": lambda: Traced(nn.Linear(600, 136), torch.randn(131, 600), precision="fp16-fast"),
    "transpose": lambda: Traced(lambda x: (x + 1).permute(2, 1, 0).contiguous(), torch.randn(72, 3, 136)),
    "matmul_register": lambda: case("matmul_shared"),
    "matmul_integer": lambda: Traced(
        torch._int_mm, *(torch.randint(-128, 128, s).char() for s in ((131, 1100), (1100, 35)))
    ),
    "matvec": lambda: Traced(Gate(328, 37), torch.randn(3, 328)),
    "matvec_integer": lambda: Traced(quantized(Gate(2400, 37), "int4"), torch.randn(1, 2400), precision="fp16"),
    "attention_vector": lambda: Traced(_few_queries, torch.randn(2, 4, 2, 24), *torch.randn(2, 2, 2, 1101, 24)),
    "attention_register": lambda: case("attention_shared"),
    "attention_shared": lambda: _attention("fp32"),
    "attention_cooperative": lambda: _attention("fp16"),
}


@cache
def case(template):
    torch.manual_seed(0)
    return CASES[template]()
