"""Quantized models, made as users make them."""

import copy

import torch
from executorch.backends.xnnpack.quantizer.xnnpack_quantizer import XNNPACKQuantizer, get_symmetric_quantization_config
from torch import nn
from torchao import quantization as ao
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

RECIPES = {
    "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    "int4 by channel": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerAxis(0)),
    "int4 with zero points": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
    "int8": lambda: ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)),
    "Int8WeightOnly": ao.Int8WeightOnlyConfig,
    "Int8WeightOnly by group": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)),
    "8da4w": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)),
    "8da8w": lambda: ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)),
    "Int8DynamicActivationInt8Weight": ao.Int8DynamicActivationInt8WeightConfig,
}


def quantized(model, recipe):
    model = copy.deepcopy(model)
    ao.quantize_(model, RECIPES[recipe](), lambda module, _: isinstance(module, nn.Linear))
    weights_only = RECIPES["int4" if recipe == "8da4w" else recipe]()
    ao.quantize_(model, weights_only, lambda module, _: isinstance(module, nn.Embedding))
    return model


def static_int8(model, x, by_channel=True, dynamic=None, is_dynamic=False):
    config = get_symmetric_quantization_config(is_per_channel=by_channel, is_dynamic=is_dynamic)
    module = torch.export.export(model.eval(), (x,), dynamic_shapes=dynamic).module()
    prepared = prepare_pt2e(module, XNNPACKQuantizer().set_global(config))
    prepared(x)
    return convert_pt2e(prepared)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.middle = nn.Conv2d(3, 24, 3, 2, 1), nn.Conv2d(24, 24, 3, padding=1, groups=2)
        self.depthwise, self.head = nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.Linear(24 * 5 * 4, 10)

    def forward(self, x):
        x = self.stem(x)
        return self.head((self.depthwise(self.middle(x).relu()) + x).flatten(1))


# PyTorch sums the dequantized floats, so now and then its result rounds to the code beside the exact one.
ONE_CODE_IN_A_HUNDRED = 2e-3
