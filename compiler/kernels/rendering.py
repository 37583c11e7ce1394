"""Renders one kernel as GLSL."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.compiler.codegen.bindings import Binding, Bindings
from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.codegen.images import Images
from vkdelegate.compiler.kernels import family_of
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.serialization.symbolic import Dim, Symbol
from vkdelegate.shaders.variants import Variant, render


@dataclass(frozen=True)
class RenderedKernel:
    variant: Variant
    source: str
    bound: tuple[Binding, ...]
    kinds: str  # see Shader.bindings in plan.fbs
    features: frozenset[str]
    groups: Dim
    work: int


def render_kernel(
    job: Job, variant: Variant, symbols: Sequence[Symbol], faults: Sequence[str], images: Images
) -> RenderedKernel:
    written = (write.tensor for write in job.kernel.writes)
    bindings = Bindings(job.storages, written, symbols, faults, job.target, images)
    hooks = Hooks(job.kernel, bindings)
    launch = family_of(job.kernel).launch(job, variant, hooks)
    defines = {name: value if isinstance(value, str) else hooks.size(value) for name, value in launch.constants.items()}
    features = variant.features | bindings.features | {"special_floats"}.intersection(job.target.features)
    context = {
        **launch.options,
        "target": job.target,
        "features": features,
        "threads": launch.threads,
        "constants": defines,
        "uses_longs": bindings.uses_longs,
        "samples_images": "s" in bindings.kinds,
        "bindings": bindings.declarations,
        "hooks": hooks.functions,
    }
    source = render(variant, context)
    return RenderedKernel(variant, source, bindings.bound, bindings.kinds, features, launch.groups, launch.work)
