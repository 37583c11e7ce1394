"""Models with the layers of real ones, but few of them, for drivers that only compile."""

import torch
import transformers as hf

from vkdelegate.backend import export
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.exporter import write_program
from vkdelegate.backend.quantizer import quantize_program
from vkdelegate.partitioner import VulkanPartitioner


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, x):
        return self.model(x)[0]


def classifier(path, precision):
    config = hf.ResNetConfig(layer_type="basic", depths=[1] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    model = FirstOutput(hf.ResNetForImageClassification(config))
    export(model, (torch.randn(1, 3, 224, 224),), path, precision=precision, targets=None)


def depthwise_network(path, precision):
    model = FirstOutput(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000, tf_padding=False)))
    export(model, (torch.randn(1, 3, 224, 224),), path, precision=precision, targets=None)


def text_encoder(path, precision):
    config = hf.BertConfig(vocab_size=1000, num_hidden_layers=2)
    model, length = FirstOutput(hf.BertModel(config, add_pooling_layer=False)), torch.export.Dim("length", max=512)
    ids = torch.randint(1000, (1, 128))
    export(model, (ids,), path, precision=precision, targets=None, dynamic_shapes=({1: length},))


def _decoder(path, precision, recipe, head_size):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 4096, "num_hidden_layers": 2}
    heads = {"head_dim": head_size, "num_attention_heads": 1024 // head_size, "num_key_value_heads": 2}
    program = capture_decoder(hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads)).eval(), 2048, 128, precision)
    quantize_program(program, recipe)
    write_program(program, path, VulkanPartitioner(precision=precision, targets=None))


def int4_decoder(path, precision):
    _decoder(path, precision, "int4", head_size=64)


def integer_decoder(path, precision):
    _decoder(path, precision, "8da4w", head_size=128)


MODELS = {make.__name__: make for make in (classifier, depthwise_network, text_encoder, int4_decoder, integer_decoder)}
