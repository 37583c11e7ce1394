"""Renders one kernel as GLSL."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.compiler.bindings import Bindings, Resource
from vkdelegate.compiler.hooks import Hooks
from vkdelegate.compiler.kernels import family_of
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.serialization.symbolic import Dim, Symbol, upper
from vkdelegate.shaders.variants import Variant, render


@dataclass(frozen=True)
class RenderedKernel:
    variant: Variant
    source: str
    resources: tuple[Resource, ...]  # in the order of their bindings
    features: frozenset[str]
    groups: Dim
    work: int


def render_kernel(job: Job, variant: Variant, symbols: Sequence[Symbol]) -> RenderedKernel:
    bindings = Bindings(job.storages, (write.tensor for write in job.kernel.writes), symbols, job.target)
    hooks = Hooks(job.kernel, bindings)
    launch = family_of(job.kernel.root.tensor).launch(job, variant, hooks)
    grid_wraps = upper(launch.groups) > job.target.max_groups
    constants = {**launch.constants, **({"GROUPS": launch.groups} if grid_wraps else {})}
    defines = {name: value if isinstance(value, str) else hooks.size(value) for name, value in constants.items()}
    features = variant.features | bindings.features | {"special_floats"}.intersection(job.target.features)
    context = {
        **launch.options,
        "target": job.target,
        "features": features,
        "threads": launch.threads,
        "grid_wraps": grid_wraps,
        "constants": defines,
        "bindings": bindings.declarations,
        "hooks": hooks.functions,
    }
    return RenderedKernel(variant, render(variant, context), bindings.resources, features, launch.groups, launch.work)
