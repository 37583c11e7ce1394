import torch
from torch import nn

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    for rows, inputs, outputs in [(512, 1024, 1024), (1, 4096, 4096)] if large else [(33, 72, 50), (1, 200, 50)]:
        yield "linear", nn.Linear(inputs, outputs), [torch.randn(rows, inputs)]
    size = 256 if large else 19
    yield "bmm", torch.bmm, list(torch.randn(2, 6, size, size).half())
    if large:
        yield "int_mm", torch._int_mm, list(torch.randint(-128, 128, (2, 512, 512), dtype=torch.int8))
