import torch
from torch import nn

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    x = torch.randn((8, 64, 112, 112) if large else (2, 8, 9, 11))
    yield "mean", lambda x: (x + 1).mean((2, 3)), [x]
    if large:
        yield "max_pool2d", nn.MaxPool2d(3, 2, 1), [x]
        yield "argmax", lambda x: x.argmax(1), [torch.randn(4, 50000)]
        yield "cumsum", lambda x: x.cumsum(1), [torch.randint(0, 9, (64, 20000))]
        yield "sort", lambda x: x.sort(stable=True), [torch.randint(0, 999, (16, 4096), dtype=torch.int32)]
