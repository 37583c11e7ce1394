"""Compiles a plan's shaders, and reads from their SPIR-V what they need of a device."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from vkdelegate.compiler.kernels.rendering import Rendered, RenderedKernel
from vkdelegate.serialization.plan import Plan, Shader
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.reflection import reflect
from vkdelegate.shaders.toolchain import Progress, Toolchain

# The runtime's check before it makes a pipeline trusts no estimate. A shader is read when it is new, and with its plan.
_reflected = lru_cache(maxsize=256)(reflect)


def shader_of(choice: Rendered, kinds: str, binary: bytes, target: Target) -> Shader:
    subgroup_size = target.subgroup_size if "subgroups" in choice.features else 0
    return Shader(str(choice.variant), binary, kinds, subgroup_size, choice.narrow_subgroup)


def compile_kernels(
    kernels: Iterable[RenderedKernel],
    target: Target,
    toolchain: Toolchain,
    progress: Progress | None,
    on_shader: Callable[[Shader], object] | None,
) -> dict[str, bytes]:
    """The binary of each source. Other cores compile the first while a generator is still rendering the rest.

    Those cores give `on_shader` each new shader that is within the target's limits.
    """
    uses: dict[str, tuple[Rendered, str]] = {}

    def sources() -> Iterator[str]:
        for kernel in kernels:
            for choice in (choice for choice in kernel.choices if choice.source not in uses):
                uses[choice.source] = choice, kernel.kinds
                yield choice.source

    def announce(source: str, binary: bytes) -> None:
        shader = shader_of(*uses[source], binary, target)
        if on_shader and not target.lacks(_needs_of_shaders([shader], target)):
            on_shader(shader)

    binaries = toolchain.compile(sources(), progress, announce)
    return dict(zip(uses, binaries, strict=True))


def needs_of(plan: Plan, target: Target) -> Target:
    ranges = [item for dispatch in (*plan.setup, *plan.dispatches) for item in dispatch.bindings]
    return replace(
        _needs_of_shaders(plan.shaders, target),
        max_buffer_range=max((item.size for item in ranges if not plan.buffers[item.buffer].image), default=0),
        max_image_extent=max((max(buffer.image[1:]) for buffer in plan.buffers if buffer.image), default=0),
    )


def _needs_of_shaders(shaders: Sequence[Shader], target: Target) -> Target:
    declared = [_reflected(shader.spirv) for shader in shaders]
    return Target(
        features=tuple(name for name in FEATURES if any(name in shader.features for shader in declared)),
        max_invocations=max((math.prod(shader.workgroup) for shader in declared), default=1),
        max_shared_bytes=max((shader.shared_bytes for shader in declared), default=0),
        max_buffer_range=0,
        max_bindings=max((len(shader.bindings) for shader in shaders), default=0),
        max_groups=1,
        max_image_extent=0,
        subgroup_size=target.subgroup_size,
        matrix_shape=target.matrix_shape,
        rounds_half_to_even=target.rounds_half_to_even,
        register_tile_threads=target.register_tile_threads,
    )
