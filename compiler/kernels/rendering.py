"""Renders one kernel as GLSL, in each variant that was selected for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from vkdelegate.compiler.codegen.bindings import Binding, Bindings, Surroundings
from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.kernels.families import FAMILIES, narrow_subgroup
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.selection import Selected
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.serialization.symbolic import Dim, Shape, product, symbols_in, upper
from vkdelegate.shaders.unrolling import unrolled
from vkdelegate.shaders.variants import Variant, render


@dataclass(frozen=True)
class Rendered:
    variant: Variant
    guard: Shape
    source: str
    features: frozenset[str]
    groups: Dim
    work: int
    narrow_subgroup: int


@dataclass(frozen=True)
class RenderedKernel:
    choices: tuple[Rendered, ...]  # the last has no guard
    bound: tuple[Binding, ...]
    kinds: str  # see Shader.bindings in plan.fbs


def _conditions(kernel: FusedKernel) -> list[Dim]:
    """Templates count on one result or more, and a size from data may be 0."""
    results = product(kernel.root.walked)
    may_be_empty = any(symbol.low < 1 for symbol in symbols_in(results))
    return [*sorted(kernel.scope.conditions, key=str), *([results - 1] if may_be_empty else [])]


def render_kernel(job: Job, selected: Sequence[Selected], surroundings: Surroundings) -> RenderedKernel:
    bindings = Bindings(surroundings, (write.tensor for write in job.kernel.writes))
    hooks = Hooks(job.kernel, bindings)

    def rendered(variant: Variant, guard: Shape) -> Rendered:
        hooks.functions = []
        launch = FAMILIES[variant.template].launch(job, variant, hooks)
        constants = {name: x if isinstance(x, str) else hooks.size(x) for name, x in launch.constants.items()}
        is_measured = not surroundings.measures.keys().isdisjoint(symbols_in(launch.groups))
        needs = [f"{hooks.size(margin)} >= 0" for margin in _conditions(job.kernel)]
        needs += [f"group < {hooks.size(launch.groups)}"] if is_measured else []
        features = variant.features | bindings.features | {"special_floats"}.intersection(job.target.features)
        context = {
            **launch.options,
            "target": job.target,
            "is_lean": job.target.traits.is_lean,
            "features": features,
            "threads": launch.threads,
            "constants": constants,
            "pushed_numbers": sorted(bindings.pushed_numbers),
            "measured": list(bindings.measured.values()),
            "has_work": " && ".join(needs),
            "uses_longs": bindings.uses_longs,
            "samples_images": "s" in bindings.kinds,
            "bindings": bindings.declarations,
            "hooks": hooks.functions,
        }
        source = render(variant, context)
        if job.target.traits.keeps_looped_arrays_in_memory and variant.template != "custom":
            source = unrolled(source)
        groups = upper(launch.groups) if is_measured else launch.groups
        return Rendered(variant, guard, source, features, groups, launch.work, narrow_subgroup(job, variant))

    choices = tuple(rendered(*item) for item in selected)
    return RenderedKernel(choices, bindings.bound, bindings.kinds)
