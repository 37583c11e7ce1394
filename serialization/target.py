"""What the compiler knows about a device."""

from dataclasses import dataclass

FEATURES = {
    "storage8": "8-bit buffer access",
    "storage16": "16-bit buffer access",
    "float16": "half-precision arithmetic",
    "int64": "64-bit integers",
    "float64": "double precision",
    "special_floats": "arithmetic that preserves NaN, infinity and signed zero",
    "subgroups": "subgroup arithmetic and shuffles at a fixed subgroup size",
    "cooperative_matrix": "cooperative matrices with half operands and single-precision sums",
}


@dataclass(frozen=True)
class Target:
    """The defaults are Vulkan 1.1's guarantees, except for 8 storage buffers where it promises 4."""

    features: tuple[str, ...] = ()
    max_invocations: int = 128
    max_shared_bytes: int = 16 << 10
    max_buffer_range: int = 128 << 20
    max_bindings: int = 8
    max_groups: int = 65535
    binding_alignment: int = 256
    subgroup_size: int = 1
    matrix_shape: tuple[int, ...] = ()  # M, N and K of one cooperative multiplication
    compute_units: int = 4  # workgroups that run side by side; an estimate, used only to rank kernels
    rounds_half_to_even: bool = False  # Vulkan lets a driver truncate when it converts to half
