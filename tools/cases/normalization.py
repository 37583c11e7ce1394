import torch
from torch import nn

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    x = torch.randn((4096, 1024) if large else (7, 200))
    yield "layer_norm", nn.LayerNorm(x.shape[1]), [x + 1]
    yield "softmax", nn.Softmax(1), [x.half()]
    if large:
        yield "rms_norm", nn.RMSNorm(x.shape[1]), [x.bfloat16()]
        yield "group_norm", nn.GroupNorm(8, 64), [torch.randn(2, 64, 56, 56)]
