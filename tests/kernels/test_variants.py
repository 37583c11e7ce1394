"""Every declared variant that the device supports, at sizes that leave ragged edges."""

from kernel_cases import case
from support import device_target
from vkdelegate.shaders.variants import declared_variants, supported_variants, templates


def pytest_generate_tests(metafunc):
    if "variant" in metafunc.fixturenames:
        variants = [variant for template in templates() for variant in supported_variants(template, device_target())]
        metafunc.parametrize("variant", variants, ids=str)


def test_variant_matches_eager(variant):
    offered = []

    def choose(job, candidates):
        if job.kernel.root.is_constant or variant not in candidates:
            return candidates[0]
        offered.append(variant)
        return variant

    case(variant.template).check(choose=choose)
    if not offered:
        # Only the device's limits may rule a variant out.
        is_part_of_a_subgroup = str(variant) == "attention_shared(shuffle=True, rows=4, columns=8, lanes=8)"
        assert device_target().max_shared_bytes < 48 << 10 or is_part_of_a_subgroup


def test_matrix_units_are_used_exactly_where_they_exist(needs_matrix_units):
    has_units = "cooperative_matrix" in device_target().features
    assert has_units or not needs_matrix_units
    for family in ("matmul", "attention"):
        assert declared_variants(f"{family}_cooperative")
        assert (f"{family}_cooperative" in case(f"{family}_cooperative").kernels()) == has_units
        assert f"{family}_cooperative" not in case(f"{family}_shared").kernels()
