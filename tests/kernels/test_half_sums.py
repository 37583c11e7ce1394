"""precision="fp16-fast"."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from support import Traced, check_templates, device_target

HAS_HALF = "float16" in device_target().useful_features


def without_matrix_units():
    return device_target().without("cooperative_matrix")


def variants_of(traced, target):
    plan = traced.plan(target)
    return [plan.shaders[dispatch.shader].name for dispatch in plan.dispatches]


def sums_in_half(traced, target):
    return any("half" in name for name in variants_of(traced, target))


@pytest.mark.parametrize("is_mobile", [False, True])
def test_only_fp16_fast_sums_in_half_and_never_in_a_module_kept_single(is_mobile):
    target = replace(without_matrix_units(), register_tile_threads=64 * is_mobile)
    model, x = nn.Sequential(nn.Linear(1024, 1024)), torch.randn(1024, 1024)
    assert sums_in_half(Traced(model, x, precision="fp16-fast"), target) == HAS_HALF
    assert not sums_in_half(Traced(model, x, precision="fp16"), target)
    assert not sums_in_half(Traced(model, x, precision="fp16-fast", fp32_modules=("0",)), target)


def test_a_long_sum_of_equal_terms_does_not_stall():
    """In half alone it would stop growing at 2,048 terms."""
    layer = nn.Linear(8192, 72, bias=False)
    nn.init.ones_(layer.weight)
    check_templates(layer, torch.ones(70, 8192), precision="fp16-fast")


def test_convolutions_match_eager():
    model = nn.Sequential(nn.Conv2d(3, 24, 3, 2), nn.ReLU(), nn.Conv2d(24, 20, 3, padding=1))
    check_templates(model, torch.randn(2, 3, 21, 19), precision="fp16-fast")


@pytest.mark.parametrize("padding", [0, 1, (2, 1)])
def test_winograd_matches_eager_at_odd_and_even_sizes(padding):
    model = nn.Sequential(nn.Conv2d(132, 130, 3, padding=padding), nn.ReLU())
    sides = {2: torch.export.Dim("height", min=5, max=20), 3: torch.export.Dim("width", min=5, max=20)}
    traced = Traced(model, torch.randn(2, 132, 9, 12), precision="fp16-fast", dynamic=(sides,))
    target = without_matrix_units()
    assert any("winograd" in dispatch.operators for dispatch in traced.plan(target).dispatches)
    traced.check((torch.randn(2, 132, 6, 5),), target=target)
