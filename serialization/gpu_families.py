"""What is known about each family of GPUs beyond what a driver reports. Profiles and real devices both use it."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class GpuFamily:
    compute_units: int = 4  # a guess, for a driver that does not say
    # In arithmetic operations, for the slowest of the family. The watchdogs of panfrost, v3d and msm allow 0.5 s.
    work_per_submission: float = 1e9
    rounds_half_to_even: bool = False
    register_tile_threads: int = 0  # see Target


# These four have shared memory that is no faster than the rest. The sizes are those that uVkCompute reports best on
# Mali and Adreno; the others are taken to be like Adreno.
MALI = GpuFamily(register_tile_threads=16)
ADRENO = GpuFamily(register_tile_threads=64)
VIDEOCORE = GpuFamily(register_tile_threads=64)
POWERVR = GpuFamily(register_tile_threads=64)
NVIDIA = GpuFamily(rounds_half_to_even=True)  # measured on an H100 and an H200

_BY_VENDOR = {0x13B5: MALI, 0x5143: ADRENO, 0x14E4: VIDEOCORE, 0x1010: POWERVR, 0x10DE: NVIDIA}


def family_of(vendor: int, kind: str) -> GpuFamily:
    family = _BY_VENDOR.get(vendor, GpuFamily())
    if kind == "discrete":
        return replace(family, compute_units=32, work_per_submission=2e11)
    if kind == "software":
        return replace(family, work_per_submission=math.inf)
    return replace(family, compute_units=8) if kind == "integrated" else family
