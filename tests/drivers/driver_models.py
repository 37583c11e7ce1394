"""Models with the layers of real ones, but few of them, for drivers that only compile."""

import torch
import transformers as hf
from torchvision.ops import batched_nms, deform_conv2d, roi_align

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


class Denoiser(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.LSTM(201, 512), torch.nn.GRU(512, 201)
        self.register_buffer("window", torch.hann_window(400))

    def forward(self, samples):
        spectrum = torch.stft(samples, 400, 160, window=self.window, return_complex=True)
        gains = self.second(self.first(spectrum.abs().T)[0])[0].sigmoid()
        return torch.istft(spectrum * gains.T, 400, 160, window=self.window), torch.fft.rfft(samples[:4096]).angle()


def denoiser(path, precision):
    export(Denoiser().eval(), (torch.randn(16000),), path, precision=precision, targets=None)


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.offsets, self.head = torch.nn.Conv2d(64, 18, 1), torch.nn.Conv2d(64, 84, 3)

    def forward(self, features):
        cells = deform_conv2d(features, self.offsets(features), self.head.weight, padding=1)[0].flatten(1).T
        scores, best = cells[:, 4:].flatten().topk(300)
        scores, best = scores[scores > 0.5], best[scores > 0.5]
        boxes, classes = cells[best // 80, :4], best % 80
        regions = torch.nn.functional.pad(boxes[batched_nms(boxes, scores, classes, 0.5)], (1, 0))
        return roi_align(features, regions, 7), classes.unique()


def detector(path, precision):
    export(Detector().eval(), (torch.randn(1, 64, 40, 40),), path, precision=precision, targets=None)


MODELS = {
    make.__name__: make
    for make in (classifier, depthwise_network, text_encoder, int4_decoder, integer_decoder, denoiser, detector)
}
