"""Where a model keeps only its first or last token, its final layers compute only that one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support import Traced, check_export
from vkdelegate.compiler.ir.primitives import Matmul
from vkdelegate.serialization.symbolic import upper

BATCH, TOKENS, WIDTH = 2, 7, 16


class Ending(nn.Module):
    """A residual block, and then `take`."""

    def __init__(self, take, norm=None):
        super().__init__()
        self.take, self.norm = take, norm or nn.LayerNorm(WIDTH)
        self.first, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.places = nn.Parameter(torch.randn(TOKENS, WIDTH))

    def forward(self, x):
        x = x + self.first(x.cumsum(1)) + self.places[: x.shape[1]]
        return self.take(x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), training=False))


def spelled_rms_norm(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def rows_multiplied(traced):
    kernels = (kernel.primitive for wave in traced.planner().waves for kernel in wave)
    return [upper(kernel.shape[1]) for kernel in kernels if isinstance(kernel, Matmul)]


ONE, ALL = BATCH, BATCH * TOKENS
CASES = {
    "first": (Ending(lambda x: x[:, 0]), [ONE] * 3),
    "last": (Ending(lambda x: x[:, -1:], spelled_rms_norm), [ONE] * 3),
    "the same row twice": (Ending(lambda x: x[:, 0] * x[:, :1].sum(1), nn.RMSNorm(WIDTH)), [ONE] * 3),
    "the first text": (Ending(lambda x: x[0]), [TOKENS] * 3),
    "two rows": (Ending(lambda x: x[:, 0] - x[:, -1]), [ALL] * 3),
    "a row and all": (Ending(lambda x: (x[:, 0], x)), [ALL] * 3),
    "a column": (Ending(lambda x: x[..., 0]), [ALL] * 3),
    "a norm over the rows": (Ending(lambda x: x[:, 0], nn.LayerNorm((TOKENS, WIDTH))), [ALL, ONE, ONE]),
    "a mean over the rows": (Ending(lambda x: x[:, -1], lambda x: x - x.mean(1, keepdim=True)), [ALL, ONE, ONE]),
    "a tensor as its own weight": (Ending(lambda x: F.linear(y := x.flatten(0, 1), y)[0]), [ALL, ALL, ALL, 1]),
}


@pytest.mark.parametrize("name", CASES)
def test_rows(name):
    model, rows = CASES[name]
    traced = Traced(model, torch.randn(BATCH, TOKENS, WIDTH))
    assert rows_multiplied(traced) == rows
    traced.check()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_last_row_of_a_dynamic_length(precision):
    first, *also = [(torch.randn(BATCH, length, WIDTH),) for length in (5, 1, TOKENS)]
    dynamic = ({1: Dim("length", min=1, max=TOKENS)},)
    check_export(Ending(lambda x: x[:, -1]), *first, precision=precision, dynamic=dynamic, also=also)
