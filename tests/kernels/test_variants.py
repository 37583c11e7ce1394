"""Every declared variant that the device supports, at sizes that leave ragged edges."""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import Traced, device_target, minimum_target
from vkdelegate.shaders.variants import declared_variants, supported_variants


def _attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def _attention_inputs():
    mask = torch.rand(1, 1, 67, 75) > 0.3
    mask[0, 0, 5] = False
    return torch.randn(1, 2, 67, 16), torch.randn(1, 2, 75, 16), torch.randn(1, 2, 75, 20), mask


CASES = {
    "pointwise": lambda: Traced(lambda a, b: (a * b).relu(), torch.randn(5, 3, 67), torch.randn(3, 1)),
    "reduce": lambda: Traced(lambda x: x.sum(1), torch.randn(3, 136, 12)),
    "norm": lambda: Traced(lambda x: F.layer_norm(x, [200]), torch.randn(35, 200) + 3),
    "scan": lambda: Traced(lambda x: x.cumsum(1), torch.randint(-9, 9, (11, 301))),
    "depthwise": lambda: Traced(nn.Conv2d(24, 24, (3, 5), (2, 1), 2, groups=24), torch.randn(2, 24, 9, 11)),
    "matmul_shared": lambda: Traced(nn.Linear(300, 133), torch.randn(131, 300)),
    "matmul_cooperative": lambda: Traced(nn.Linear(600, 136), torch.randn(131, 600), precision="fp16"),
    "attention_shared": lambda: Traced(_attention, *_attention_inputs()),
    "attention_cooperative": lambda: Traced(_attention, *_attention_inputs(), precision="fp16"),
}


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        variants = [variant for template in CASES for variant in supported_variants(template, device_target())]
        metafunc.parametrize("variant", variants, ids=str)


def test_variant_matches_eager(variant):
    offered = []

    def choose(job, candidates):
        if job.kernel.root.is_constant or variant not in candidates:
            return candidates[0]
        offered.append(variant)
        return variant

    CASES[variant.template]().check(choose=choose)
    if not offered:
        # Only the device's limits may rule a variant out.
        assert device_target().max_shared_bytes < 48 << 10


@pytest.mark.parametrize("template", CASES)
def test_device_without_optional_features(template):
    traced = CASES[template]() if template != "scan" else Traced(lambda x: x.cumsum(1), torch.randn(11, 301))
    assert traced.plan(minimum_target()).features == ()
    traced.check(target=minimum_target())


def test_matrix_units_are_used_exactly_where_they_exist():
    has_units = "cooperative_matrix" in device_target().features
    assert has_units or not os.environ.get("VKDELEGATE_TEST_REQUIRES_MATRIX_UNITS")
    for family in ("matmul", "attention"):
        assert declared_variants(f"{family}_cooperative")
        assert (f"{family}_cooperative" in CASES[f"{family}_cooperative"]().kernels()) == has_units
        assert f"{family}_cooperative" not in CASES[f"{family}_shared"]().kernels()
