"""Layer norms fold only on matrix units, so `scripts/test` runs these on the driver that has them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from support import Traced, device_target, quick, relative_error
from vkdelegate.shaders.variants import declared_variants


def trained(norm):
    for parameter in norm.parameters():
        nn.init.uniform_(parameter, 0.5, 1.5)
    return norm


def stack(width=40, **options):
    return nn.Sequential(nn.Linear(24, width), trained(nn.LayerNorm(width, **options)), nn.Linear(width, 36))


def folds(traced):
    return any(getattr(k.primitive, "divides_by_deviation", False) for wave in traced.planner().waves for k in wave)


def check_folded(traced, *also, **options):
    assert folds(traced) == ("cooperative_matrix" in device_target().features)
    traced.check(*also, **options)


@pytest.mark.parametrize("variant", declared_variants("matmul_cooperative"), ids=str)
def test_every_tile_finds_the_deviation(variant):
    def choose(job, candidates):
        return variant if variant in candidates and job.kernel.root.tensor.shape[-1] == 36 else candidates[0]

    # Rows of different deviations, so that a row with another's scale is wrong.
    x = torch.randn(67, 24) * torch.logspace(-1, 2, 67)[:, None]
    check_folded(Traced(stack(280), x, precision="fp16"), choose=choose)


@pytest.mark.parametrize("options", quick([{"elementwise_affine": False}, {"bias": False}, {"eps": 0.5}], {"eps": 0.5}))
def test_options_of_the_norm_at_dynamic_sizes(options):
    dynamic = [{1: Dim("tokens", min=1, max=20)}]
    traced = Traced(stack(**options), torch.randn(2, 5, 24), dynamic=dynamic, precision="fp16")
    check_folded(traced, (torch.randn(2, 1, 24),), (torch.randn(2, 20, 24),))


def test_a_model_in_half():
    check_folded(Traced(stack().half(), torch.randn(9, 24).half(), precision="fp16"))


class PostNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, _ = stack()
        self.up, self.down = nn.Linear(40, 48), nn.Linear(48, 40)

    def forward(self, x):
        x = self.norm(self.first(x))
        return x + self.down(F.gelu(self.up(x)))


def test_a_norm_that_a_residual_needs_too_delays_nothing():
    traced = Traced(PostNorm(), torch.randn(9, 24), precision="fp16")
    check_folded(traced)
    assert sum(dispatch.barrier for dispatch in traced.plan().dispatches) == (2 if folds(traced) else 3)


@pytest.mark.parametrize("width", quick([256, 280], 280))
def test_a_large_mean_costs_no_more_than_twice_pytorchs_error(width):
    model = nn.Sequential(nn.Linear(width, width, bias=False), trained(nn.LayerNorm(width)), nn.Linear(width, 36))
    nn.init.eye_(model[0].weight)  # so that the norm's input is the same in half
    means = torch.tensor([0, 0.9, 1.1, 3, 30, -300, 1000, 20000]).repeat(8)[:, None]
    x = (torch.randn(64, width) + means).half().float()
    traced, expected, theirs = Traced(model, x, precision="fp16"), model(x), copy.deepcopy(model).half()(x.half())
    assert folds(traced) == ("cooperative_matrix" in device_target().features)
    ((ours,),) = traced.run()
    for rows in (slice(first, None, 8) for first in range(8)):
        assert relative_error(ours[rows], expected[rows]) <= 2 * relative_error(theirs[rows], expected[rows])


@pytest.mark.parametrize("value", [0, 0.1, 777.7])
def test_constant_rows_give_the_shift_alone(value):
    model = stack(eps=1e-12).double()
    nn.init.constant_(model[0].bias, value)
    expected = model(torch.zeros(9, 24).double())
    traced = Traced(model.float(), torch.zeros(9, 24), precision="fp16")
    assert relative_error(traced.run()[0][0], expected) < 1e-3


def test_a_nan_stays_in_its_row():
    x = torch.randn(9, 24)
    x[4, 0] = torch.nan
    check_folded(Traced(stack(), x, precision="fp16"))


def test_an_input_beyond_half_is_normalized_in_single():
    traced = Traced(nn.Sequential(nn.LayerNorm(24), *stack()), torch.randn(9, 24) * 1e4 + 1e6, precision="fp16")
    assert "norm" in traced.kernels()
    check_folded(traced)


def test_what_a_module_keeps_in_single_is_normalized_in_single():
    model = stack()
    model[0].weight.data *= 1e5
    traced = Traced(model, torch.randn(9, 24) * 9, precision="fp16", fp32_modules=("0",))
    assert not folds(traced)
    traced.check()


def test_a_tied_weight_is_not_copied():
    layer = nn.Linear(40, 40)
    traced = Traced(nn.Sequential(layer, nn.LayerNorm(40), layer), torch.randn(9, 40), precision="fp16")
    assert not folds(traced)
    traced.check()
