import torch
from torch.nn import functional

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    a, b = torch.randn((2, 2048, 2048) if large else (2, 5, 67))
    yield "add", torch.add, [a, b[0]]
    if large:
        yield "gelu", functional.gelu, [a.half()]
        yield "where", torch.where, [a > 0, a, b]
        yield "remainder", torch.remainder, [(a * 1e12).long(), (b * 1e3).long() | 1]
