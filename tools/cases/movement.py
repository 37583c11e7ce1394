import torch
from torch import nn

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    x = torch.randn((2048, 2048) if large else (72, 64))
    yield "transpose", lambda x: x.T.contiguous(), [x]
    if large:
        yield "embedding", nn.Embedding(30522, 384), [torch.randint(0, 30522, (8, 512))]
        yield "cat", lambda a, b: torch.cat([a, b], 1), [x > 0, x < 1]
        yield "upsample_bilinear", nn.Upsample(scale_factor=2, mode="bilinear"), [torch.randn(1, 32, 128, 128)]
