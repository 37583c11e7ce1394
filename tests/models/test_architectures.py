"""Small random models of many families, unmodified, as one partition."""

import pytest
import torch
import transformers as hf

from support import assert_matches, exported_bytes, quick, to_numpy
from vkdelegate.runtime import load
from vkdelegate.serialization.pte import ProgramFile

LAYER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
TEXT = {**LAYER, "vocab_size": 100}
DECODER = {**TEXT, "num_key_value_heads": 1, "head_dim": 16}
VISION = {**LAYER, "image_size": 32, "patch_size": 8}
SEQ2SEQ = {
    "d_model": 32,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
    },
}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


def text():
    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    return {"input_ids": torch.randint(3, 100, (2, 9)), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def target():
    return {"decoder_input_ids": torch.randint(3, 100, (2, 4))}


ARCHITECTURES = {
    "Whisper": (
        "Model",
        {**SEQ2SEQ, "max_source_positions": 20},
        lambda: {"input_features": torch.randn(2, 80, 40), **target()},
    ),
    "Llama": ("ForCausalLM", DECODER, text),
    "MobileNetV2": ("ForImageClassification", {"depth_multiplier": 0.1, "initializer_range": 0.4}, image),
    "Roberta": ("ForMaskedLM", TEXT, text),
    "DebertaV2": (
        "Model",
        {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
        text,
    ),
    "GPT2": ("LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 100}, text),
    "Gemma2": ("ForCausalLM", {**DECODER, "sliding_window": 4}, text),
    "Mixtral": ("ForCausalLM", {**DECODER, "num_local_experts": 4}, text),
    "Llama4Text": ("Model", {**DECODER, "num_local_experts": 2, "intermediate_size_mlp": 48}, text),
    "T5": (
        "ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "vocab_size": 100},
        lambda: text() | target(),
    ),
    "Bart": ("Model", {**SEQ2SEQ, "vocab_size": 100}, lambda: text() | target()),
    "Wav2Vec2": (
        "ForCTC",
        {
            **LAYER,
            "conv_dim": [16, 16],
            "conv_stride": [5, 2],
            "conv_kernel": [10, 3],
            "num_conv_pos_embeddings": 16,
            "num_conv_pos_embedding_groups": 2,
        },
        lambda: {"input_values": torch.randn(2, 400)},
    ),
    "ConvNext": ("Model", {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2}, image),
    "Swin": (
        "Model",
        {"image_size": 32, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        image,
    ),
    "Segformer": (
        "ForSemanticSegmentation",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "sr_ratios": [2, 1],
            "hidden_sizes": [8, 16],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
            "decoder_hidden_size": 16,
        },
        image,
    ),
    "Yolos": ("ForObjectDetection", {**VISION, "image_size": [48, 48], "num_detection_tokens": 5}, image),
    "Detr": ("ForObjectDetection", {**SEQ2SEQ, "num_queries": 5, "backbone_config": hf.ResNetConfig(**RESNET)}, image),
    "CLIP": ("Model", {"text_config": TEXT, "vision_config": VISION, "projection_dim": 16}, lambda: text() | image()),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs)))[0]


@pytest.mark.parametrize("name", quick(ARCHITECTURES, "Roberta"))
def test_architecture_is_one_partition_and_matches_eager(name):
    head, options, make_inputs = ARCHITECTURES[name]
    config = getattr(hf, f"{name}Config")(**options)
    config.use_cache = False
    inputs = make_inputs()
    model = FirstOutput(getattr(hf, name + head)(config), list(inputs)).eval()
    data = exported_bytes(model, *inputs.values())
    method = ProgramFile(data).methods["forward"]
    assert len(method.calls) == 1 and not method.foreign
    with load(data) as program:
        assert_matches(program.run(*map(to_numpy, inputs.values())), model(*inputs.values()), 1e-4)
