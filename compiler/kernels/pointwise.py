"""One thread for each vector of results, in the order in which they are stored."""

from vkdelegate.compiler.hooks import Hooks
from vkdelegate.compiler.kernels.family import PORTABLE_THREADS, Job, Launch
from vkdelegate.compiler.layout import index_at
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.variants import Variant, supported_variants


def candidates(job: Job) -> list[Variant]:
    best = job.vector_width(job.kernel.root.tensor.numel)
    return sorted(supported_variants("pointwise", job.target), key=lambda variant: variant["width"] != best)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.kernel.root.tensor
    hooks.store(variant["width"], (root.numel,), lambda at: index_at(at, root.shape, job.storages[root].order))
    items = ceil_div(root.numel, variant["width"])
    return Launch(ceil_div(items, PORTABLE_THREADS), PORTABLE_THREADS, upper(root.numel) * 16, {"ITEMS": items})
