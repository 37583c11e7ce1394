"""What is known about each family of GPUs beyond what a driver reports. Profiles and real devices both use it.

Only NVIDIA's row was measured on hardware. "Audit" marks what the statistics of Mesa's compiler show.
"""

import math
from dataclasses import dataclass, replace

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

    @property
    def is_lean(self) -> bool:
        """Whether registers are too few for the unrolling and fusing that hide the waits for memory."""
        return self.registers < _ROOMY_REGISTERS


_INTEL = GpuFamily(
    registers=52, subgroup_size=16, narrow_subgroup=8, compute_units=6, work_per_submission=1e10
)  # audit

GPU_FAMILIES = {
    "unknown": GpuFamily(),
    "software": GpuFamily(registers=1024, work_per_submission=math.inf),
    # Its time to compile a large shader runs to minutes.
    "swiftshader": GpuFamily(registers=64, register_tile_threads=64, work_per_submission=math.inf),
    "nvidia": GpuFamily(
        registers=255, work_per_submission=2e10, rounds_half_to_even=True, delays_loads=True, converts_slowly=True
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

# PCI's numbers, and VkDriverId.
_BY_VENDOR = {
    0x10DE: "nvidia",
    0x1002: "amd",
    0x8086: "intel",
    0x106B: "metal",
    0x13B5: "mali",
    0x5143: "adreno",
    0x14E4: "videocore",
    0x1010: "powervr",
}
_AMD_DRIVERS, _SWIFTSHADER, _LAVAPIPE, _MOLTENVK = (1, 2), 10, 13, 14
_XE2_SMALLEST_SUBGROUP = 16
_LAVAPIPE_MATRIX_SIDE = 8
_MOLTENVK_1_4 = 10400


@dataclass(frozen=True)
class Identity:
    """What a driver says of itself and its GPU."""

    vendor: int
    driver: int
    driver_version: int
    is_software: bool
    smallest_subgroup: int
    has_fast_mixed_dot: bool

    @property
    def family(self) -> str:
        if self.is_software:
            return "swiftshader" if self.driver == _SWIFTSHADER else "software"
        if self.driver == _MOLTENVK:  # whoever made the GPU
            return "metal"
        family = _BY_VENDOR.get(self.vendor, "unknown")
        return "intel-xe2" if family == "intel" and self.smallest_subgroup >= _XE2_SMALLEST_SUBGROUP else family

    @property
    def false_claims(self) -> tuple[str, ...]:
        """Features that the driver offers and does not have."""
        # AMD's own driver offers matrices on every GPU. The hardware came with RDNA3, as did mixed dot products.
        if self.driver in _AMD_DRIVERS and not self.has_fast_mixed_dot:
            return ("cooperative_matrix",)
        # With subgroups wider than its matrices, it crashes when it compiles one (seen in 26.1 and 26.2).
        if self.driver == _LAVAPIPE and self.smallest_subgroup > _LAVAPIPE_MATRIX_SIDE:
            return ("cooperative_matrix",)
        # It turned Metal's fast math on for every shader.
        if self.driver == _MOLTENVK and self.driver_version < _MOLTENVK_1_4:
            return ("special_floats",)
        return ()
