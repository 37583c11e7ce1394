"""The recipes that users type, against PyTorch's run of the same quantized model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

from quantized_models import ONE_CODE_IN_A_HUNDRED, RECIPES, Block, quantized, static_int8
from support import (
    TOLERANCE,
    Traced,
    assert_matches,
    check_templates,
    device_target,
    exported_bytes,
    minimum_target,
    quick,
    relative_error,
)
from vkdelegate.runtime import load
from vkdelegate.serialization.payload import Payload
from vkdelegate.serialization.plan import Role
from vkdelegate.serialization.pte import ProgramFile

ROWS = ({0: Dim("rows", max=500)},)


def lasting_weight_bytes(plan):
    used = {plan.buffers[item.buffer] for dispatch in plan.dispatches for item in dispatch.bindings}
    return sum(buffer.size for buffer in used if buffer.role in (Role.WEIGHT, Role.PACKED))


def check_rows(model, precision, tolerance=None):
    """One row is also compiled by itself, since it then has a kernel of its own."""
    many = Traced(model, torch.randn(7, 96), dynamic=ROWS, precision=precision)
    one = Traced(model, torch.randn(1, 96), precision=precision)
    for target in (device_target(), minimum_target()):
        many.check((torch.randn(1, 96),), (torch.randn(500, 96),), target=target, tolerance=tolerance)
        one.check(target=target, tolerance=tolerance)
    return many, one


@pytest.mark.parametrize("recipe", quick(RECIPES, "int4", "8da4w"))
def test_recipe_at_1_7_and_500_rows(recipe):
    many, one = check_rows(quantized(nn.Sequential(nn.Linear(96, 37)), recipe), "fp32")
    assert max(lasting_weight_bytes(traced.plan()) for traced in (many, one)) < 96 * 37 * (
        0.9 if "4" in recipe else 1.4
    )
    if "da" in recipe or "Dynamic" in recipe:
        plan = many.plan(device_target().without("cooperative_matrix"))
        assert ("integer_dot" in plan.needs.features) == ("integer_dot" in device_target().features)


@pytest.mark.parametrize("recipe", quick(["int4", "8da4w"], "int4"))
def test_recipe_in_fp16(recipe):
    check_rows(quantized(nn.Sequential(nn.Linear(96, 37)), recipe), "fp16")


@pytest.mark.parametrize("recipe", ["int8", "int4"])
def test_weights_alone_are_decoded_by_every_template_in_fp16(recipe, needs_matrix_units):
    model, x = quantized(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 37)), recipe), torch.randn(7, 64)
    check_templates(model, x, precision="fp16")
    assert (
        "matmul_cooperative" in Traced(model, torch.randn(500, 64), precision="fp16").kernels()
        or not needs_matrix_units
    )


@pytest.mark.parametrize("recipe", quick(["8da4w", "8da8w"], "8da4w"))
def test_integer_products_give_the_same_bits_without_the_instruction(recipe):
    traced = Traced(quantized(nn.Sequential(nn.Linear(320, 40)), recipe), torch.randn(9, 320))
    # A tile in registers applies its scales at other steps without the instruction.
    target = replace(device_target(), family="unknown", register_tile_threads=0)
    with_it, without = (
        traced.run(target=target.without("cooperative_matrix", *lost)) for lost in ([], ["integer_dot"])
    )
    assert with_it[0][0].tobytes() == without[0][0].tobytes()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="this torch has no unsigned _int_mm")
def test_unsigned_codes_use_a_tiled_kernel_too():
    a, b = torch.randint(256, (19, 70), dtype=torch.uint8), torch.randint(-128, 128, (70, 9), dtype=torch.int8)
    traced = Traced(torch._int_mm, a, b)
    assert {"matmul_integer", "matmul_cooperative", "matmul_register"} & set(traced.kernels())
    assert traced.run()[0][0].tolist() == (a.int() @ b.int()).tolist()


@pytest.mark.long
@pytest.mark.parametrize("by_channel", [True, False])
def test_static_int8_convolution_linear_and_add(by_channel):
    x = torch.randn(7, 3, 9, 8) + 1
    traced = Traced(static_int8(Block(), x, by_channel), x)
    for target in (device_target(), minimum_target()):
        traced.check(target=target, tolerance=ONE_CODE_IN_A_HUNDRED)
    plan = traced.plan(minimum_target())
    assert sum(plan.shaders[dispatch.shader].name.startswith("matmul_integer") for dispatch in plan.dispatches) == 3


@pytest.mark.long
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e_linear_at_1_7_and_500_rows(is_dynamic):
    model = static_int8(nn.Sequential(nn.Linear(96, 37)), torch.randn(50, 96), dynamic=ROWS, is_dynamic=is_dynamic)
    check_rows(model, "fp32", TOLERANCE["fp32"] if is_dynamic else ONE_CODE_IN_A_HUNDRED)


@pytest.mark.parametrize("recipe", ["int8", "int4", "8da4w"])
def test_the_export_option_equals_torchao(recipe):
    model, ids = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50)), torch.tensor([[3, 49, 0]])
    model[1].weight = model[0].weight
    before = model(ids)
    data = exported_bytes(model, ids, quantize=recipe)
    assert not ProgramFile(data).methods["forward"].foreign and torch.equal(model(ids), before)
    assert sum(len(weight) >= 50 * 32 for weight in ProgramFile(data).named_data.values()) == 1
    with load(data) as program:
        assert_matches(program.run(ids.numpy()), quantized(model, recipe)(ids))


def test_an_int4_layer_takes_a_fifth_of_its_size():
    model, x = quantized(nn.Sequential(nn.Linear(1024, 1024)), "int4"), torch.randn(2, 1024)
    data = exported_bytes(model, x, targets=())
    (plan,) = Payload(ProgramFile(data).methods["forward"].calls[0].payload).stored_plans()["minimum"]
    assert max(len(data), lasting_weight_bytes(plan)) <= 0.2 * 4 * 1024 * 1024


def test_a_weight_and_its_transpose_get_codes_of_their_own():
    first, second = nn.Linear(32, 32), nn.Linear(32, 32)
    second.weight = nn.Parameter(first.weight.data.t())
    model, x = nn.Sequential(first, nn.ReLU(), second), torch.randn(4, 32)
    with load(exported_bytes(model, x, quantize="int8")) as program:
        assert relative_error(program.run(x.numpy())[0], model(x)) < 0.02


def on_integers(job, ranked):
    return next((variant for variant in ranked if variant.template == "matvec_integer"), ranked[0])


def run_on_integers(recipe, *vectors):
    """Our results and PyTorch's. The scales are halves, so that only the kernel's own error remains."""
    layer = quantized(nn.Sequential(nn.Linear(640, 37, bias=False)), recipe)
    layer[0].weight.scale = layer[0].weight.scale.half().float()
    traced = Traced(layer, vectors[0], precision="fp16")
    kernels = {shader.name.partition("(")[0] for shader in traced.plan(choose=on_integers).shaders}
    target = device_target()
    has_features = {"subgroups", "integer_dot"} <= target.useful_features and target.fast_dot == "signed"
    fits_registers = not target.traits.is_lean or recipe == "int8"  # whose steps hold half as much of the vector
    assert ("matvec_integer" in kernels) == (has_features and fits_registers)
    results = traced.run(*((x,) for x in vectors), choose=on_integers)
    return [(ours, layer(x).detach()) for (ours,), x in zip(results, vectors)]


@pytest.mark.parametrize("recipe", ["int8", "int4", "int4 by channel"])
def test_integer_products_of_one_vector_keep_the_precision_of_single(recipe):
    outlier, lone = torch.randn(1, 640), torch.zeros(1, 640)
    outlier[0, 77], lone[0, 639] = 6e4, -3
    vectors = torch.randn(1, 640), torch.full((1, 640), 1e-20), -torch.rand(1, 640) * 1e20, outlier, lone
    for ours, expected in run_on_integers(recipe, *vectors):
        assert_matches([ours], expected, TOLERANCE["fp32"])


def test_integer_products_of_zeros_are_zero_and_those_of_nan_or_infinity_are_not_finite():
    vectors = torch.zeros(3, 1, 640)
    vectors[1:, 0, 300] = torch.tensor([torch.nan, -torch.inf])
    for ours, expected in run_on_integers("int4", *vectors):
        assert not ours[np.isfinite(ours)].any() and np.array_equal(np.isfinite(ours), expected.isfinite())
