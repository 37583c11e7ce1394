"""Files that ExecuTorch's own Vulkan partitioner exports, against eager PyTorch."""

import copy
import json
from functools import cache

import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.vulkan import vulkan_preprocess
from executorch.backends.vulkan.op_registry import vulkan_supported_ops
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner as TheirPartitioner
from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns
from executorch.backends.vulkan.patterns.rope import RotaryEmbeddingPattern
from executorch.backends.vulkan.patterns.rope_hf import HfRotaryEmbeddingPattern
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
from torch import nn
from torch.export import Dim
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from quantized_models import ONE_CODE_IN_A_HUNDRED, Block, quantized, static_int8
from support import ROOT, TOLERANCE, Function, as_module, assert_matches, command, to_numpy
from vkdelegate.compiler.importers.executorch_vulkan.translation import TRAINING, refusal, short_name
from vkdelegate.runtime import FormatError, InputError, UnsupportedError, load, register
from vkdelegate.runtime.session import graph_sources
from vkdelegate.serialization.pte import ProgramFile

long = pytest.mark.long

# Their partitioner would trace its patterns again, twice in each export.
for pattern in fusable_patterns.values():
    pattern.get_graphs_fn = pattern.get_graphs_fn and cache(pattern.get_graphs_fn)


def their_program(model, *inputs, dynamic=None, **options):
    model = as_module(model)
    with torch.no_grad():
        shapes = (dynamic,) if dynamic and isinstance(model, Function) else dynamic
        exported = torch.export.export(model, inputs, dynamic_shapes=shapes)
    config = EdgeCompileConfig(_check_ir_validity=False)
    return to_edge_transform_and_lower(
        exported, partitioner=[TheirPartitioner(options)], compile_config=config
    ).to_executorch()


def operators_in(data):
    return {
        call.op.split(".")[-2]
        for source in graph_sources(ProgramFile(data).methods["forward"])
        for call in source.blob.calls
        if "." in call.op
    }


def check_theirs(model, *inputs, uses=(), also=(), tolerance=None, dynamic=None, **options):
    data = their_program(model, *inputs, dynamic=dynamic, **options).buffer
    assert operators_in(data) >= set(uses)
    tolerance = tolerance or TOLERANCE["fp16" if options.get("force_fp16") else "fp32"]
    with load(data) as program, torch.no_grad():
        for arguments in (inputs, *also):
            assert_matches(program.run(*map(to_numpy, arguments)), model(*arguments), tolerance)
    return data


def mobile_net():
    def unit(inputs, outputs, size, stride=1, groups=1):
        norm = nn.BatchNorm2d(outputs)
        norm.running_var.uniform_(0.5, 2)
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), norm]

    body = [*unit(3, 16, 3, 2), nn.ReLU6(), *unit(16, 16, 3, groups=16), nn.Hardswish(), *unit(16, 24, 1), nn.ReLU()]
    return nn.Sequential(
        *body, nn.MaxPool2d(2, ceil_mode=True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10)
    )


def test_a_mobile_net_through_every_command(tmp_path):
    data = check_theirs(mobile_net(), torch.randn(1, 3, 18, 18), uses=["conv_with_clamp"])
    (tmp_path / "net.pte").write_bytes(data)
    (method,) = json.loads(command("inspect", tmp_path / "net.pte", "--json").stdout)["methods"]
    assert method["inputs"][0]["shape"] == [1, 3, 18, 18] and not method["cpu_operators"]
    assert json.loads(command("bench", tmp_path / "net.pte", "--runs", 1, "--json").stdout)["runs"] == 1
    assert "conv_with_clamp" in command("profile", tmp_path / "net.pte", "--quick").stdout
    with load(data) as program, pytest.raises(InputError, match=r"must be float32\[1, 3, 18, 18\]"):
        program.run(torch.randn(1, 3, 17, 18).numpy())


@pytest.mark.long
def test_a_mobile_net_with_force_fp16_and_dynamic_sides():
    sides = ({2: Dim.DYNAMIC(min=8, max=40), 3: Dim.DYNAMIC(min=8, max=32)},)
    others = [(torch.randn(1, 3, 40, 32),), (torch.randn(1, 3, 9, 21),)]
    check_theirs(mobile_net(), torch.randn(1, 3, 18, 20), dynamic=sides, also=others, force_fp16=True)


@long
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_bert_with_eager_attention(is_dynamic):
    config = transformers.BertConfig(
        vocab_size=99, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, attn_implementation="eager"
    )
    bert = transformers.BertModel(config, add_pooling_layer=False).eval()

    def inputs(length):
        return torch.randint(0, 99, (1, length)), (torch.arange(length) < length - 1).long()[None]

    model = Function(lambda ids, mask: model.bert(ids, mask)[0])
    model.bert = bert
    dynamic, others = ([{1: Dim("length", max=24)}] * 2, map(inputs, (24, 3))) if is_dynamic else (None, ())
    check_theirs(model, *inputs(7), dynamic=dynamic and tuple(dynamic), also=others)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.rope = nn.RMSNorm(32, 1e-5), nn.Linear(32, 64), RotaryEmbeddingPattern()
        for name, shape in (("keys", (1, 16, 2, 8)), ("values", (1, 16, 2, 8)), ("cos", (16, 4)), ("sin", (16, 4))):
            self.register_buffer(name, torch.randn(shape) * (len(shape) == 2))

    def forward(self, x, position):
        start, length = position[0].item(), x.shape[1]
        torch._check(start >= 0)
        torch._check(start + length <= 16)
        q, k, v = self.qkv(self.norm(x)).view(1, length, 8, 8).split([4, 2, 2], 2)
        q, k = self.rope(q, k, self.cos.narrow(0, start, length), self.sin.narrow(0, start, length))
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v.contiguous(), self.values, start)
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)


@pytest.mark.tooling
def test_a_decoder_with_the_llama_cache_operators():
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    model, tokens = Decoder(), ({1: Dim("tokens", max=8)}, None)
    data = their_program(copy.deepcopy(model), torch.randn(1, 3, 32), torch.tensor([0]), dynamic=tokens).buffer
    assert operators_in(data) & {"sdpa_with_kv_cache", "custom_sdpa"}
    with load(data) as program, torch.no_grad():
        for start, length in ((0, 5), (5, 1), (6, 1), (7, 8), (15, 1)):
            inputs = torch.randn(1, length, 32), torch.tensor([start])
            assert_matches(program.run(*map(to_numpy, inputs)), model(*inputs))


@pytest.mark.parametrize(
    "recipe,op", [pytest.param("int4", "linear_q4gsw", marks=long), ("8da4w", "linear_dq8ca_q4gsw")]
)
def test_four_bit_weights(recipe, op):
    model = quantized(nn.Sequential(nn.Embedding(20, 64), nn.Linear(64, 24)), recipe)
    rows, others = ({1: Dim("rows", max=9)},), [(torch.tensor([[7]]),)]
    check_theirs(model, torch.tensor([[1, 19, 4]]), uses=[op], dynamic=rows, also=others)


@pytest.mark.parametrize("bits,op", [(8, "_weight_int8pack_mm"), pytest.param(4, "linear_qcs4w", marks=long)])
def test_weights_by_channel(bits, op):
    x, config = (
        torch.randn(3, 32),
        vulkan_quantizer.get_symmetric_quantization_config(is_dynamic=False, weight_bits=bits),
    )
    module = torch.export.export(nn.Linear(32, 12, bias=False), (x,)).module()
    prepared = prepare_pt2e(module, vulkan_quantizer.VulkanQuantizer().set_global(config))
    prepared(x)
    check_theirs(convert_pt2e(prepared), x, uses=[op])


def test_static_int8():
    x = torch.randn(1, 3, 9, 8) + 1
    uses = ["q8ta_conv2d", "q8ta_conv2d_dw", "q8ta_add", "q8ta_linear_gemv"]
    check_theirs(static_int8(Block(), x), x, uses=uses, tolerance=ONE_CODE_IN_A_HUNDRED)


@pytest.mark.tooling  # ExecuTorch 1.5 leaves a part on the CPU
def test_a_gate_and_a_row_mask_at_dynamic_sizes():
    """ExecuTorch 1.6 delegates all of this, and fuses the gate."""

    def gated(gate, up):
        return torch.where((up > 1).any(1, keepdim=True), F.silu(gate) * up, -2.0)

    def inputs(rows):
        return torch.randn(rows, 8), torch.randn(rows, 8)

    uses = ["swiglu", "any"] if hasattr(torch.ops.et_vk, "swiglu") else []
    check_theirs(gated, *inputs(4), uses=uses, dynamic=({0: Dim("rows", max=9)},) * 2, also=[inputs(9), inputs(2)])


@pytest.mark.tooling
def test_cpu_operators_between_partitions():
    from executorch.runtime import Runtime

    rows, others = ({0: Dim("rows", max=9)},), [(torch.randn(9, 8),), (torch.randn(2, 8),)]
    data = check_theirs(
        lambda x: (x * 2).erf().cumsum(1).softmax(1).argmax(1), torch.randn(5, 8), dynamic=rows, also=others
    )
    method = ProgramFile(data).methods["forward"]
    assert method.foreign and len(method.calls) > 1

    register()
    x = torch.randn(4, 8)
    (result,) = Runtime.get().load_program(data).load_method("forward").execute([x])
    assert result.tolist() == (x * 2).erf().cumsum(1).argmax(1).tolist()


def test_files_that_abort_in_their_own_runtime():
    def model(x, w):
        return torch.where(x > 0, x, x * x), x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + w)

    check_theirs(model, torch.randn(3, 16), torch.randn(16))


@long
def test_the_other_et_vk_operators():
    ops, rope = torch.ops.et_vk, HfRotaryEmbeddingPattern()

    def model(q, k, cos, sin, image):
        interleaved = ops.apply_rotary_emb_interleaved(q.flatten(2), torch.cat([cos, sin], 1))
        return *rope(q, k, cos, sin), interleaved, ops.grid_priors(image, 8, 0.5), F.pixel_shuffle(image, 2)

    inputs = *torch.randn(2, 1, 5, 2, 8), *torch.randn(2, 5, 8), torch.randn(1, 8, 3, 4)
    check_theirs(
        model, *(x.clone() for x in inputs), uses=["apply_rotary_emb_hf", "apply_rotary_emb_interleaved", "grid_priors"]
    )


@long
def test_the_other_static_int8_operators():
    layers = (
        nn.Conv2d(8, 16, 1),
        nn.PixelShuffle(2),
        nn.ConvTranspose2d(4, 8, 3, 2, 1, 1),
        nn.Flatten(2),
        nn.Linear(192, 6),
    )
    x = torch.randn(1, 8, 3, 4)
    check_theirs(
        static_int8(nn.Sequential(*layers), x),
        x,
        uses=["q8ta_conv2d_pw", "q8ta_conv2d_transposed", "q8ta_linear"],
        tolerance=ONE_CODE_IN_A_HUNDRED,
    )


def test_constants_inline_and_in_a_ptd_file(tmp_path, monkeypatch):
    model, x = nn.Linear(8, 4), torch.randn(2, 8)
    external = their_program(model, x, external_constants_max_data_bytes=1 << 20)
    external.write_tensor_data_to_file(tmp_path)
    with pytest.raises(FormatError, match="name those with `data=`"):
        load(external.buffer)
    with load(external.buffer, data=tmp_path.glob("*.ptd")) as program:
        assert_matches(program.run(x.numpy()), model(x))

    # As versions before named data wrote them.
    by_size, serialize = (
        {weight.nbytes: weight.detach() for weight in model.parameters()},
        vulkan_preprocess.serialize_vulkan_graph,
    )
    monkeypatch.setattr(
        vulkan_preprocess,
        "serialize_vulkan_graph",
        lambda graph, named, rest: serialize(graph, [by_size[size] for _, size in named], rest),
    )
    (source,) = graph_sources(ProgramFile(check_theirs(model, x)).methods["forward"])
    assert len(source.blob.constants) == 2


def test_a_training_operator_is_refused_by_name():
    data = their_program(torch.ops.et_vk.linear_dW, torch.randn(4, 8), torch.randn(4, 8)).buffer
    with pytest.raises(UnsupportedError, match=r"et_vk\.linear_dW.*training operator"):
        load(data)


@pytest.mark.tooling
def test_every_operator_in_their_registry_is_lowered_or_a_documented_refusal():
    written_as = {torch.ops.aten.scalar_tensor.default: "aten.scalar_tensor.default"}
    names = [op if isinstance(op, str) else written_as.get(op, op.__name__) for op in vulkan_supported_ops]
    refused = {short_name(name) for name in names if name != "getitem" and refusal(name)}
    assert len(names) > 100 and refused <= set(TRAINING)
    assert all(f"`{name}`" in (ROOT / "docs/migrating.md").read_text() for name in TRAINING)
