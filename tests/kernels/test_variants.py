"""Every declared variant that the device supports, at sizes that leave ragged edges."""

from dataclasses import replace

import pytest

from kernel_cases import case
from support import device_target
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.shaders.variants import declared_variants, supported_variants, templates
from vkdelegate.tools.catalogue import all_variants, example_job, example_kind


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        target = device_target()
        metafunc.parametrize("variant", [v for v in all_variants() if example_job(v, target)], ids=str)


def test_variant_matches_eager(variant):
    offered = []

    def choose(job, candidates):
        if job.kernel.root.is_constant or variant not in candidates:
            return candidates[0]
        offered.append(variant)
        return variant

    case(example_kind(variant)).check(choose=choose)
    if not offered and device_target().traits.is_lean:
        pytest.skip("with this case's epilogue it needs more registers than the family has")
    assert offered


def test_only_registers_limits_and_the_subgroup_size_rule_out_a_supported_variant():
    """Lavapipe has 32 KiB, so the largest tiles run only on a GPU."""
    device = replace(device_target(), family="software")
    roomy = replace(
        device,
        max_invocations=1024,
        max_shared_bytes=48 << 10,
        subgroup_size=8,
        matrix_shape=device.matrix_shape and (8, 8, 8),
    )
    supported = (variant for template in templates() for variant in supported_variants(template, device))
    assert [
        variant for variant in supported if not example_job(variant, device) and not example_job(variant, roomy)
    ] == []


def test_matrix_units_are_used_exactly_where_they_exist(needs_matrix_units):
    has_units = "cooperative_matrix" in device_target().useful_features
    assert has_units or not needs_matrix_units
    for family in ("matmul", "attention"):
        assert declared_variants(f"{family}_cooperative")
        assert (f"{family}_cooperative" in case(f"{family}_cooperative").kernels()) == has_units
        assert f"{family}_cooperative" not in case(f"{family}_shared").kernels()


def test_every_matrix_shape_of_the_device_gives_the_same_results():
    """Intel's are not square, and nor are two of NVIDIA's."""
    device = device_target()
    for shape in open_device().adapter.matrix_shapes() if "cooperative_matrix" in device.useful_features else []:
        target = replace(device, matrix_shape=shape)
        for template in ("matmul_cooperative", "attention_cooperative"):
            assert template in case(template).kernels(target)
            case(template).check(target=target)
