"""What the compiler knows about a device, and what a plan needs of one."""

from dataclasses import dataclass, replace

from vkdelegate.serialization.errors import UnsupportedError
from vkdelegate.serialization.gpu_families import GPU_FAMILIES, GpuFamily

FEATURES = {
    "storage8": "8-bit buffer access",
    "storage16": "16-bit buffer access",
    "float16": "half-precision arithmetic",
    "int64": "64-bit integers",
    "float64": "double precision",
    "special_floats": "arithmetic that preserves NaN, infinity and signed zero",
    "subgroups": "subgroup shuffles at a fixed subgroup size",
    "integer_dot": "8-bit integer dot products",
    "cooperative_matrix": "cooperative matrices with half operands and single-precision sums",
}
FAST_DOTS = ("signed", "mixed", "none")
LIMITS = {
    "max_invocations": "threads in a workgroup",
    "max_shared_bytes": "bytes of shared memory",
    "max_buffer_range": "bytes in one binding",
    "max_bindings": "buffers in one shader",
    "max_groups": "workgroups in a dispatch",
    "max_image_extent": "texels along an image's side",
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
    max_image_extent: int = 256
    subgroup_size: int = 1
    matrix_shape: tuple[int, ...] = ()  # M, N and K of one cooperative multiplication
    rounds_half_to_even: bool = False  # Vulkan lets a driver truncate when it converts to half
    # These only shape and rank kernels.
    compute_units: int = 4  # workgroups that run side by side
    register_tile_threads: int = 0  # where shared memory is slow: the workgroup size for kernels that use none
    family: str = "unknown"
    fast_dot: str = "signed"  # the products of bytes that have an instruction: one of FAST_DOTS
    max_allocation: int = 1 << 30  # bytes; activations beyond it take several arenas

    @property
    def traits(self) -> GpuFamily:
        return GPU_FAMILIES[self.family]

    @property
    def useful_features(self) -> set[str]:
        """For built-in kernels."""
        is_emulated = self.fast_dot == "none"
        return set(self.without(*self.traits.avoided, *["integer_dot"] * is_emulated).features)

    def without(self, *features: str) -> "Target":
        kept = [name for name in self.features if name not in features]
        if "subgroups" not in kept or "float16" not in kept:
            kept = [name for name in kept if name != "cooperative_matrix"]
        return replace(
            self,
            features=tuple(kept),
            subgroup_size=self.subgroup_size if "subgroups" in kept else 1,
            matrix_shape=self.matrix_shape if "cooperative_matrix" in kept else (),
        )

    def restricted_to(self, profile: "Target") -> "Target":
        """This device, using only what `profile` has too. Its own subgroup size and matrix shape cannot change."""
        return replace(
            self.without(*(name for name in self.features if name not in profile.features)),
            rounds_half_to_even=self.rounds_half_to_even and profile.rounds_half_to_even,
            register_tile_threads=profile.register_tile_threads,
            family=profile.family,
            fast_dot=profile.fast_dot,
            compute_units=profile.compute_units,
            max_allocation=min(self.max_allocation, profile.max_allocation),
            **{name: min(getattr(self, name), getattr(profile, name)) for name in LIMITS},
        )

    def lacks(self, needs: "Target") -> list[str]:
        """What `needs` asks for and this device does not have, in words."""
        missing = [FEATURES.get(name, name) for name in needs.features if name not in self.features]
        missing += [
            f"{getattr(needs, name):,} {unit}"
            for name, unit in LIMITS.items()
            if getattr(needs, name) > getattr(self, name)
        ]
        if "subgroups" in needs.features and needs.subgroup_size != self.subgroup_size:
            missing.append(f"subgroups of {needs.subgroup_size} threads")
        if "cooperative_matrix" in needs.features and needs.matrix_shape != self.matrix_shape:
            missing.append(f"cooperative matrices of shape {list(needs.matrix_shape)}")
        if needs.rounds_half_to_even and not self.rounds_half_to_even:
            missing.append("conversions to half that round to even")
        return missing

    def require(self, needs: "Target") -> None:
        """Call it before building pipelines: one beyond a limit can break every later one."""
        if missing := self.lacks(needs):
            raise UnsupportedError(f"the model needs {' and '.join(missing)}, which this device lacks")
