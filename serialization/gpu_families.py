"""What is known about each family of GPUs beyond what a driver reports. Profiles and real devices both use it.

Only NVIDIA's row was measured on hardware. "Audit" marks what the statistics of Mesa's compiler show.
The native library reads these tables too: after a change, run scripts/native_tables.py.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

_ROOMY_REGISTERS = 192


@dataclass(frozen=True)
class GpuFamily:
    registers: int = 128  # of 32 bits, that one thread can use before it spills or starves the device of threads
    subgroup_size: int = 32  # where a pipeline can choose
    narrow_subgroup: int = 0  # a smaller size, whose threads share the same registers
    register_tile_threads: int = 0  # see Target
    avoided: tuple[str, ...] = ()  # features that work, but that built-in kernels are faster without
    # The next two are for an integrated GPU, and suit the family's slowest. The work, in arithmetic operations, is what
    # that one does in about a tenth of a second by its rated speed. The shortest watchdogs allow half a second.
    compute_units: int = 4
    work_per_submission: float = 1e9
    rounds_half_to_even: bool = False
    delays_loads: bool = False  # see awaiting.glsl
    converts_slowly: bool = False  # from integers to floats
    keeps_looped_arrays_in_memory: bool = False  # even where it goes on to unroll the loop
    has_slow_precise: bool = False
    prefers_compute_queue: bool = False  # one that cannot draw, where dispatches that run side by side start sooner
    takes_every_variant: bool = False  # so that the tests run them all

    @property
    def is_lean(self) -> bool:
        """Whether registers are too few for the unrolling and fusing that hide the waits for memory."""
        return self.registers < _ROOMY_REGISTERS


_INTEL = GpuFamily(
    registers=52, subgroup_size=16, narrow_subgroup=8, compute_units=6, work_per_submission=1e10
)  # audit

GPU_FAMILIES = {
    "unknown": GpuFamily(),
    "software": GpuFamily(registers=1024, work_per_submission=math.inf, takes_every_variant=True),
    # Its time to compile a large shader runs to minutes.
    "swiftshader": GpuFamily(registers=64, register_tile_threads=64, work_per_submission=math.inf),
    "nvidia": GpuFamily(
        registers=255,
        work_per_submission=2e10,
        rounds_half_to_even=True,
        delays_loads=True,
        converts_slowly=True,
        prefers_compute_queue=True,
    ),
    "amd": GpuFamily(registers=192, compute_units=8, work_per_submission=2e10),  # audit: it spills past 256
    # llama.cpp finds matrix units slower than plain arithmetic on Arc's A-series, and 3 times as fast from Xe2 on.
    # Audit: in narrow subgroups a half takes a whole register, so sums in half spill.
    "intel": replace(_INTEL, avoided=("cooperative_matrix", "float16")),
    "intel-xe2": replace(_INTEL, registers=104, narrow_subgroup=0, compute_units=8, work_per_submission=1e11),
    # SPIRV-Cross turns each `precise` operation into a call that Metal may not optimize.
    "metal": GpuFamily(compute_units=8, work_per_submission=5e10, has_slow_precise=True),
    # The rest have shared memory that is no faster than any other. The workgroup sizes are those that uVkCompute
    # reports best. Audit: on Mali each shuffle becomes a loop. ncnn reports wrong shuffles on some Adrenos.
    "mali": GpuFamily(registers=64, register_tile_threads=16, avoided=("subgroups",), work_per_submission=2e9),
    "adreno": GpuFamily(
        registers=96, register_tile_threads=64, avoided=("subgroups",), compute_units=2, work_per_submission=5e9
    ),
    "videocore": GpuFamily(registers=56, register_tile_threads=64, compute_units=1, keeps_looped_arrays_in_memory=True),
    "powervr": GpuFamily(registers=64, register_tile_threads=64),
}
DISCRETE_COMPUTE_UNITS = 32  # a guess, for a driver that does not say
DISCRETE_WORK_PER_SUBMISSION = 2e11

# Part of the name of each device of a family, for where nothing else is known of one.
BRANDS = {
    "nvidia": "nvidia",
    "amd": "amd",
    "intel": "intel",
    "intel-xe2": "intel",
    "metal": "apple",
    "mali": "mali",
    "adreno": "adreno",
    "videocore": "v3d",
    "powervr": "powervr",
    "software": "llvmpipe",
    "swiftshader": "swiftshader",
}


class Drivers(NamedTuple):
    """Those that meet every field that is set."""

    vendor: int = 0  # PCI's number
    driver: int = 0  # a VkDriverId
    is_software: bool = False
    smallest_subgroup_from: int = 0
    version_below: int = 0
    lacks_fast_mixed_dot: bool = False


_AMD_PROPRIETARY, _AMD_OPEN, _SWIFTSHADER, _LAVAPIPE, _MOLTENVK = 1, 2, 10, 13, 14

# The first that matches names the family.
FAMILY_RULES = (
    (Drivers(is_software=True, driver=_SWIFTSHADER), "swiftshader"),
    (Drivers(is_software=True), "software"),
    (Drivers(driver=_MOLTENVK), "metal"),  # whoever made the GPU
    (Drivers(vendor=0x10DE), "nvidia"),
    (Drivers(vendor=0x1002), "amd"),
    (Drivers(vendor=0x8086, smallest_subgroup_from=16), "intel-xe2"),
    (Drivers(vendor=0x8086), "intel"),
    (Drivers(vendor=0x106B), "metal"),
    (Drivers(vendor=0x13B5), "mali"),
    (Drivers(vendor=0x5143), "adreno"),
    (Drivers(vendor=0x14E4), "videocore"),
    (Drivers(vendor=0x1010), "powervr"),
    (Drivers(), "unknown"),
)
# Features that a driver offers and does not have.
FALSE_CLAIMS = (
    # AMD's own drivers offer matrices on every GPU. The hardware came with RDNA3, as did mixed dot products.
    (Drivers(driver=_AMD_PROPRIETARY, lacks_fast_mixed_dot=True), "cooperative_matrix"),
    (Drivers(driver=_AMD_OPEN, lacks_fast_mixed_dot=True), "cooperative_matrix"),
    # With subgroups wider than its 8x8 matrices, it crashes when it compiles one (seen in 26.1 and 26.2).
    (Drivers(driver=_LAVAPIPE, smallest_subgroup_from=16), "cooperative_matrix"),
    # Before 1.4 it turned Metal's fast math on for every shader.
    (Drivers(driver=_MOLTENVK, version_below=10400), "special_floats"),
)


@dataclass(frozen=True)
class Identity:
    """What a driver says of itself and its GPU."""

    vendor: int
    driver: int
    driver_version: int
    is_software: bool
    smallest_subgroup: int
    has_fast_mixed_dot: bool

    def is_among(self, drivers: Drivers) -> bool:
        return (
            drivers.vendor in (0, self.vendor)
            and drivers.driver in (0, self.driver)
            and (self.is_software or not drivers.is_software)
            and self.smallest_subgroup >= drivers.smallest_subgroup_from
            and (not drivers.version_below or self.driver_version < drivers.version_below)
            and not (drivers.lacks_fast_mixed_dot and self.has_fast_mixed_dot)
        )

    @property
    def family(self) -> str:
        return next(family for drivers, family in FAMILY_RULES if self.is_among(drivers))

    @property
    def false_claims(self) -> tuple[str, ...]:
        return tuple(feature for drivers, feature in FALSE_CLAIMS if self.is_among(drivers))
