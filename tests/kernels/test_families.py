"""The kernels as each family of GPUs gets them."""

import re
from dataclasses import replace

import pytest
import torch
from torch import nn

from kernel_cases import case
from support import Traced, device_target
from vkdelegate.backend.quantizer import quantize_program
from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import pick_queue_family
from vkdelegate.serialization.gpu_families import GPU_FAMILIES, Identity
from vkdelegate.serialization.profiles import PROFILES
from vkdelegate.shaders.unrolling import unrolled

EVERY_KIND = (
    "attention_shared",
    "attention_vector",
    "depthwise",
    "matmul_integer",
    "matmul_shared",
    "matvec",
    "norm",
    "reduce",
)
# Those that the family's traits change.
KINDS = {
    "nvidia": ("depthwise", "matvec"),
    "intel-xe": ("attention_shared", "matmul_shared"),
    "mali-valhall": ("attention_shared", "matmul_half", "matvec"),
    "raspberry-pi-5": (*EVERY_KIND, "pointwise", "scan", "transpose"),
}


def as_profile(name):
    """SwiftShader stays with small kernels, since it takes minutes to compile one with many branches."""
    device, profile = device_target(), PROFILES[name]
    if device.family == "swiftshader" and not profile.traits.is_lean:
        return device
    threads = profile.register_tile_threads or device.register_tile_threads
    return replace(device.restricted_to(profile), register_tile_threads=threads)


@pytest.mark.parametrize(("profile", "kind"), [(profile, kind) for profile in KINDS for kind in KINDS[profile]])
def test_a_familys_kernel_matches_eager(profile, kind):
    case(kind).check(target=as_profile(profile))


@pytest.mark.parametrize("profile", ["nvidia", "moltenvk", "raspberry-pi-5"])
@pytest.mark.parametrize("recipe", ["int4", "int8", "8da4w"])
def test_a_family_decodes_quantized_weights(profile, recipe):
    exported = torch.export.export(nn.Linear(128, 44), (x := torch.randn(3, 128),))
    quantize_program(exported, recipe)
    Traced(exported.module(), x).check(target=as_profile(profile))


@pytest.mark.parametrize("fast_dot", ["mixed", "none"])
@pytest.mark.parametrize("register_tile_threads", [0, 64])
def test_integer_products_are_exact_with_whatever_instruction_is_fast(fast_dot, register_tile_threads):
    target = replace(device_target(), fast_dot=fast_dot, register_tile_threads=register_tile_threads)
    uses_dot = "integer_dot" in case("matmul_integer").plan(target).needs.features
    assert uses_dot == (fast_dot == "mixed" and "integer_dot" in target.features)
    case("matmul_integer").check(target=target)


def test_tiles_that_would_spill_are_not_offered():
    def offered(profile):
        planner = case("matmul_shared").planner(PROFILES[profile])
        jobs = (job for job in planner.jobs(planner.waves) if type(job.kernel.primitive).__name__ == "Matmul")
        return set(map(str, candidates(next(jobs))))

    large, small = "matmul_register(rows=8, columns=8)", "matmul_register(rows=4, columns=4)"
    assert {large, small} <= offered("nvidia")
    assert offered("mali-valhall") & {large, small} == {small}


def test_on_intel_a_kernel_with_many_registers_asks_for_narrow_subgroups():
    def preferred(profile):
        return {shader.preferred_subgroup_size for shader in case("matmul_shared").plan(PROFILES[profile]).shaders}

    assert preferred("intel-xe") == {0, 8} and preferred("amd-rdna2") == {0}


def test_loops_are_written_out_with_their_macros_and_branches():
    source = """
#define COUNT (6 / 3)
#define EACH [[unroll]] for (int i = 0; i < COUNT; i++)
EACH if (a[i]) { b(i); } else c(i);  // neither { nor ; counts here
[[unroll]] for (int j = 0; j < pushed; j++) d(j);
[[unroll]] for (int k = 0; k < 2; k++) if (e(k)) break;
"""
    rounds = "".join(f"{{const int i={i};if(a[i]){{b(i);}}else c(i);}}" for i in range(2))
    left = "[[unroll]]for(int j=0;j<pushed;j++)d(j);[[unroll]]for(int k=0;k<2;k++)if(e(k))break;"
    assert re.sub(r"\s", "", unrolled(source)) == f"#define COUNT(6/3){{{rounds}}}{left}".replace(" ", "")


def test_a_family_and_its_false_claims_follow_from_the_driver():
    radeon = Identity(
        vendor=0x1002, driver=3, driver_version=1, is_software=False, smallest_subgroup=32, has_fast_mixed_dot=False
    )
    assert (radeon.family, radeon.false_claims) == ("amd", ())
    assert replace(radeon, driver=1).false_claims == ("cooperative_matrix",)
    assert replace(radeon, driver=1, has_fast_mixed_dot=True).false_claims == ()
    on_a_mac = replace(radeon, driver=14, driver_version=10300)
    assert (on_a_mac.family, on_a_mac.false_claims) == ("metal", ("special_floats",))
    assert replace(on_a_mac, driver_version=10400).false_claims == ()
    assert [replace(radeon, vendor=0x8086, smallest_subgroup=size).family for size in (8, 16)] == ["intel", "intel-xe2"]


def test_only_a_family_that_gains_by_it_takes_the_queue_that_cannot_draw():
    draws, computes, copies = api().VK_QUEUE_GRAPHICS_BIT, api().VK_QUEUE_COMPUTE_BIT, api().VK_QUEUE_TRANSFER_BIT
    abilities = [draws | computes | copies, copies, computes | copies]
    assert pick_queue_family(abilities, GPU_FAMILIES["nvidia"]) == 2
    assert pick_queue_family(abilities[:2], GPU_FAMILIES["nvidia"]) == 0
    assert pick_queue_family(abilities, GPU_FAMILIES["amd"]) == 0
