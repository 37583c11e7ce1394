"""Every declared variant as a whole shader. A template needs generated hooks, so each is shown on a small example."""

from collections.abc import Callable, Sequence
from functools import cache

from vkdelegate.compiler.cases import whole_range
from vkdelegate.compiler.codegen.bindings import Surroundings
from vkdelegate.compiler.codegen.images import Images
from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.compiler.kernels.family import Job
from vkdelegate.compiler.kernels.rendering import render_kernel
from vkdelegate.compiler.kernels.selection import Selected
from vkdelegate.compiler.planner import Planner
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.variants import Variant, declared_variants, templates
from vkdelegate.tools import workloads

# No real device: one that every variant fits.
ROOMY = Target(tuple(FEATURES), 1024, 64 << 10, subgroup_size=8, matrix_shape=(8, 8, 8), family="software")

_EXAMPLES: dict[str, Callable[[], workloads.Workload]] = {
    "attention_cooperative": lambda: workloads.attention(40, 72, "fp16"),
    "attention_register": lambda: workloads.attention(40, 72),
    "attention_shared": lambda: workloads.attention(40, 72),
    "attention_vector": lambda: workloads.attention(1, 72),
    "depthwise": lambda: workloads.convolution(9, 16, is_depthwise=True),
    "fourier": lambda: workloads.fourier(40, 200),
    "matmul_cooperative": lambda: workloads.linear(40, 48, 320, "fp16"),
    "matmul_half": lambda: workloads.linear(40, 48, 320, "fp16-fast"),
    "matmul_integer": lambda: workloads.integer_matmul(40, 48, 320),
    "matmul_register": lambda: workloads.linear(40, 48, 320),
    "matmul_shared": lambda: workloads.linear(40, 48, 320),
    "matvec": lambda: workloads.linear(5, 48, 320),
    "matvec_integer": lambda: workloads.int8_linear(1, 48, 320),
    "norm": lambda: workloads.on_rows("softmax", 40, 200),
    "pointwise": lambda: workloads.on_rows("add", 40, 200),
    "reduce": lambda: workloads.on_rows("sum", 40, 200),
    "scan": lambda: workloads.on_rows("cumsum", 40, 200),
    "sieve": lambda: workloads.suppression(200),
    "transpose": lambda: workloads.on_rows("transpose", 40, 200),
}


def all_variants() -> list[Variant]:
    return [variant for template in templates() for variant in declared_variants(template)]


def example_kind(variant: Variant) -> str:
    """The template whose example suits it."""
    return "matmul_half" if variant.get("half") else "matmul_integer" if variant.get("dot") else variant.template


@cache
def _jobs(kind: str, target: Target) -> Sequence[Job]:
    planner = Planner(whole_range(_EXAMPLES[kind]().graph, target), target)
    return list(planner.jobs(planner.waves))


def example_job(variant: Variant, target: Target) -> Job | None:
    """None if the variant is beyond the target's features or limits."""
    jobs = _jobs(example_kind(variant), target)
    return next((job for job in jobs if variant in candidates(job)), None)


def example_source(variant: Variant, target: Target = ROOMY) -> str:
    job = example_job(variant, target)
    assert job
    surroundings = Surroundings(job.storages, target, Images((), job.storages, target), faults=job.kernel.faults)
    return render_kernel(job, [Selected(variant, ())], surroundings).choices[0].source
