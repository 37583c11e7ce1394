"""The benchmark's models, with seeded random weights."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch

BATCH_ONE = ("mobilenet_v2", "resnet50", "vit_b16", "minilm", "bert_base", "whisper_tiny_enc")
BATCHED = ("resnet50@32", "bert_base@32")
# The cost model was fitted to none of the next. These were not looked at while the kernels were written, either.
UNSEEN = (
    *("googlenet", "mnasnet1_0", "regnet_y_800mf", "shufflenet_v2_x1_0@2", "squeezenet1_1@4"),
    *("hf_beit", "hf_electra@4", "hf_gpt2", "hf_t5@2", "hf_wav2vec2"),
)
PROFILED = (
    *("resnet18", "efficientnet_b0", "convnext_tiny", "mobilenet_v3_large", "distilbert@4", "vit_s16@2"),
    *("convnext_tiny@8", "resnext50_32x4d@8", "vgg16@8", "hf_albert", "swin_t"),
)

_IMAGE = (3, 224, 224)
_TRANSFORMERS = ("vit_b16", "vit_s16", "minilm", "bert_base", "distilbert", "whisper_tiny_enc", "layers", "hf_")


class FirstOutput(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def _torchvision(name: str) -> torch.nn.Module:
    import torchvision

    model = torchvision.models.get_model(name)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None  # so that one batch sets the statistics
    with torch.no_grad():
        model.train()(torch.randn(8, *_IMAGE))
    return model


def _transformer(name: str) -> tuple[torch.nn.Module, Callable[[int], torch.Tensor]]:
    import transformers as hf

    def ids(batch: int) -> torch.Tensor:
        return torch.randint(0, 30000, (batch, 128))

    options: dict[str, object] = {"attn_implementation": "sdpa"}
    if name == "whisper_tiny_enc":
        return hf.WhisperModel(hf.WhisperConfig(**options)).encoder, lambda batch: torch.randn(batch, 80, 3000)
    if name == "distilbert":
        return hf.DistilBertModel(hf.DistilBertConfig(**options)), ids
    if name.startswith("hf_"):  # any model type of transformers, in its default configuration
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(name.removeprefix("hf_"), use_cache=False))
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        shapes = {"pixel_values": _IMAGE, "input_values": (48000,)}
        shape = shapes.get(model.main_input_name)
        return model, (lambda batch: torch.randn(batch, *shape)) if shape else ids
    if name.startswith("layers"):
        options |= {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": int(name.removeprefix("layers"))}
        return hf.BertModel(hf.BertConfig(**options), add_pooling_layer=False), ids
    if name in ("minilm", "vit_s16"):
        options |= {"hidden_size": 384, "intermediate_size": 1536}
    if name.startswith("vit"):
        config = hf.ViTConfig(num_labels=1000, num_attention_heads=6 if name == "vit_s16" else 12, **options)
        return hf.ViTForImageClassification(config), lambda batch: torch.randn(batch, *_IMAGE)
    config = hf.BertConfig(num_hidden_layers=6 if name == "minilm" else 12, **options)
    return hf.BertModel(config, add_pooling_layer=False), ids


def dynamic_up_to(bounds: Sequence[int]) -> tuple[dict[int, Any]]:
    """The `dynamic_shapes` for these bounds on the input's leading sizes."""
    return (
        {axis: torch.export.Dim(f"size{axis}", min=1, max=bound) for axis, bound in enumerate(bounds) if bound > 1},
    )


def is_available(case: str) -> bool:
    return case.startswith(_TRANSFORMERS) or importlib.util.find_spec("torchvision") is not None


def build(case: str) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model and its input for a case such as "resnet50", or "resnet50@32" for a batch of 32."""
    name, _, batch = case.partition("@")
    torch.manual_seed(0)
    if name.startswith(_TRANSFORMERS):
        model, example = _transformer(name)
        return FirstOutput(model).eval(), example(int(batch or 1))
    return _torchvision(name).eval(), torch.randn(int(batch or 1), *_IMAGE)
