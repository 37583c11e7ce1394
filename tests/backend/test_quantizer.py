"""Mixed widths, experts and calibration."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers
from torch import nn
from torch._higher_order_ops import while_loop

from language_support import SMALL, byte_tokenizer, random_model
from quantized_models import quantized
from support import assert_matches, device_target, eager, exported_bytes, relative_error, run_direct
from vkdelegate.backend.calibration import samples_of
from vkdelegate.backend.decoder import capture_decoder
from vkdelegate.backend.direct import decompose, direct_graph
from vkdelegate.backend.exporter import capture
from vkdelegate.backend.quantizer import check_recipe, quantize_program
from vkdelegate.backend.settings import Settings
from vkdelegate.compiler.planner import compile_plans
from vkdelegate.runtime import InputError, load
from vkdelegate.serialization.plan import Role
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.shaders.discovery import find_toolchain

SIZES = SMALL | {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
long = pytest.mark.long


def stored_dtypes(direct):
    return {tuple(value.shape): value.data.dtype for value in direct.graph.values if value.data}


def test_the_mixed_recipe_has_its_embedding_and_output_layer_in_8_bits():
    model, ids = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 96), nn.Linear(96, 50)), torch.tensor([[3, 49]])
    quantize_program(program := capture(model, (ids,), None, None), "int4-mixed")
    dtypes = stored_dtypes(direct_graph(decompose(program), Settings()))
    assert [dtypes[shape] for shape in ((50, 64), (96, 64), (50, 96))] == ["int8", "int4", "int8"]


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.shared, self.inner = nn.Embedding(50, 64), nn.Linear(64, 64), nn.Linear(64, 64, bias=False)

    def forward(self, ids):
        def step(count, x):
            inner = torch.cond(count > 0, lambda: self.inner(x), lambda: self.table(ids) + self.shared(x))
            return count + 1, inner.tanh()

        return while_loop(lambda count, _: count < 3, step, (torch.tensor(0), self.shared(torch.ones(2, 64))))[1]


@pytest.mark.parametrize("recipe", ["int4", pytest.param("8da4w", marks=long)])
def test_layers_in_branches_and_loops_are_quantized(recipe):
    model, ids = Nested().eval(), torch.tensor([3, 49])
    data = exported_bytes(model, ids, quantize=recipe)
    assert sum(map(len, ProgramFile(data).named_data.values())) < sum(x.numel() for x in model.parameters())
    with load(data) as program, torch.no_grad():
        assert_matches(program.run(ids.numpy()), eager(quantized(model, recipe), [ids]))


@pytest.mark.parametrize("outputs", [48, 300])
def test_calibration_halves_the_error_on_inputs_like_its_samples(outputs):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(160, outputs), nn.Tanh(), nn.Linear(outputs, 20, bias=False))
    model[0].weight.data[0] = 0
    mixing = torch.randn(160, 160) / torch.arange(1, 161)[:, None]
    x, *batches = torch.randn(9, 200, 160) @ mixing / 2

    def error(calibration):
        program = capture(model, (x,), None, None)
        quantize_program(program, "int4", calibration and samples_of(calibration, program, model))
        return relative_error(program.module()(x), model(x))

    assert error(batches) < error(()) / 2


@pytest.mark.parametrize(
    "config",
    [
        transformers.MixtralConfig(**SIZES, **EXPERTS),
        pytest.param(transformers.GptOssConfig(**SIZES, **EXPERTS), marks=long),
        pytest.param(transformers.Llama4TextConfig(**SIZES, **EXPERTS, intermediate_size_mlp=96), marks=long),
    ],
    ids=lambda config: config.model_type,
)
def test_experts_are_calibrated_on_text_and_stay_packed(config, tmp_path):
    torch.manual_seed(0)
    model = random_model(config)
    model.name_or_path = str(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(topics["types"][:400], "utf-8-sig", newline="\r\n")
    program = capture_decoder(model, 40, 40, "fp32")
    quantize_program(program, "int4", samples_of(tmp_path / "text.txt", program, model))
    direct, target = direct_graph(decompose(program), Settings()), device_target()
    assert [stored_dtypes(direct)[shape] for shape in ((8, 192, 64), (8, 64, 96))] == ["int4", "int4"]
    for plan in compile_plans(direct.graph, target, find_toolchain(target)):
        used = {plan.buffers[item.buffer] for dispatch in plan.dispatches for item in dispatch.bindings}
        assert max(buffer.size for buffer in used if buffer.role in (Role.WEIGHT, Role.PACKED)) <= 8 * 192 * 64 / 2
    runs = [(torch.randint(256, (1, count)), torch.tensor([0])) for count in (1, 40)]
    for inputs, results in zip(runs, run_direct(direct, runs, target)):
        assert_matches(results, program.module()(*inputs))


def test_calibration_that_cannot_serve_is_refused(tmp_path):
    def calibrate(calibration):
        program = capture(model, (torch.tensor([[1, 2, 3]]),), None, None)
        quantize_program(program, "int4", samples_of(calibration, program, model))

    model = nn.Sequential(nn.Embedding(260, 32), nn.Linear(32, 32), nn.Linear(32, 4))
    (tmp_path / "short.txt").write_text("too short")
    (tmp_path / "wide.txt").write_text("é" * 100, "utf-16")
    with pytest.raises(InputError, match="only a model from `from_pretrained`"):
        calibrate(tmp_path / "short.txt")
    model.name_or_path = str(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    for calibration, message in [
        (tmp_path / "short.txt", "has 9 tokens, and needs 64"),
        (tmp_path / "wide.txt", "not UTF-8"),
        (tmp_path / "absent.txt", "cannot read"),
        ([], "one or more samples"),
        ([torch.tensor([[1, 2, 999]])], "fails on the calibration's samples"),
    ]:
        with pytest.raises(InputError, match=message):
            calibrate(calibration)
    with pytest.raises(InputError, match="weights of 4 bits"):
        check_recipe("int8", is_calibrated=True)
