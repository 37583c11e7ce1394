import torch
from torch import nn

from vkdelegate.tools.cases import Cases


def cases(large: bool) -> Cases:
    side, channels = (56, 128) if large else (9, 16)
    x = [torch.randn(2, channels, side, side)]
    yield "conv2d", nn.Conv2d(channels, channels, 3, padding=1), x
    yield "conv2d_depthwise", nn.Conv2d(channels, channels, 3, 2, 1, groups=channels), x
    if large:
        yield "conv2d_pointwise", nn.Conv2d(channels, 2 * channels, 1), x
        yield "conv2d_stem", nn.Conv2d(3, 64, 7, 2, 3), [torch.randn(1, 3, 224, 224)]
        yield "conv_transpose2d", nn.ConvTranspose2d(channels, 16, 2, 2), x
