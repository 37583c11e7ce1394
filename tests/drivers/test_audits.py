"""What real drivers' compilers make of the default kernels. Nothing runs."""

import json
import re
import subprocess
from functools import cache

import pytest

from driver_models import MODELS
from support import ROOT
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.profiles import PROFILES, target_from_json
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools.auditing import plans_of

pytestmark = [pytest.mark.drivers, pytest.mark.tooling]

# Each with the profile of its family.
CHIPS = {
    "radv:navi21": "amd-rdna2",
    "radv:navi31": "amd-rdna3",
    "anv:tgl": "intel-xe",
    "anv:dg2": "intel-xe",
    "anv:bmg": "intel-xe2",
    "turnip:740": "adreno",
    "panvk:a867": "mali-valhall",
    "v3dv:pi5": "raspberry-pi-5",
}
UNDER_QEMU = ("panvk", "v3dv")
MOST_COMPILE_SECONDS = 3
PACKED_MULTIPLY_ADDS = {"radv:navi21": r"v_pk_fmac?_f16", "turnip:740": r"mad\.f16", "panvk:a867": r"FMA\.v2f16"}


def vkdelegate_on(chip, *arguments):
    command = [ROOT / "scripts/drivers/on", chip, "-m", "vkdelegate.tools.cli", *arguments, "--json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


@cache
def target_of(chip):
    return target_from_json(vkdelegate_on(chip, "doctor"))


@cache
def exported(model, precision, folder):
    path = folder / f"{model}.{precision}.pte"
    MODELS[model](path, precision)
    return path


def audited_kernels(chip, path, *options):
    if chip.startswith(UNDER_QEMU):  # the plans are made here, where that is quick, and found there in the cache
        list(plans_of(ProgramFile(path), "", target_of(chip), Options()))
    return vkdelegate_on(chip, "audit", path, *options)["kernels"]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("model", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODELS])
def test_no_default_kernel_spills(model, chip, tmp_path_factory):
    kernels = audited_kernels(chip, exported(model, "fp16", tmp_path_factory.getbasetemp()))
    if chip.startswith("v3dv"):  # where attention may
        kernels = [kernel for kernel in kernels if not kernel["name"].startswith("attention")]
    assert kernels
    assert [(kernel["name"], kernel["label"]) for kernel in kernels if kernel["spills"] != 0] == []
    if not chip.startswith(UNDER_QEMU):
        assert max(kernel["compile_seconds"] for kernel in kernels) < MOST_COMPILE_SECONDS


@pytest.mark.parametrize("chip", PACKED_MULTIPLY_ADDS)
@pytest.mark.parametrize("model", ["classifier", "text_encoder"])
def test_fp16_fast_multiplies_in_half(model, chip, tmp_path_factory):
    kernels = audited_kernels(chip, exported(model, "fp16-fast", tmp_path_factory.getbasetemp()), "--listings")
    matmuls = [kernel for kernel in kernels if kernel["name"].startswith("matmul")]
    assert matmuls and not any(kernel["spills"] for kernel in kernels)
    assert [k["name"] for k in matmuls if not re.search(PACKED_MULTIPLY_ADDS[chip], k["listing"])] == []


@pytest.mark.parametrize("chip", CHIPS)
def test_a_chip_belongs_to_the_family_of_its_profile_and_can_run_its_plans(chip):
    target, profile = target_of(chip), PROFILES[CHIPS[chip]]
    assert (target.family, target.register_tile_threads) == (profile.family, profile.register_tile_threads)
    assert [item for item in target.lacks(profile) if "image" not in item] == []
