"""One thread for each vector of results, in the order in which they are stored."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import loads
from vkdelegate.compiler.ir.layout import index_at
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Scatter
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.dtypes import BITS
from vkdelegate.serialization.symbolic import ceil_div, product, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("pointwise",)

_LOADS_AT_ONCE = 16  # beyond these, a driver is trusted to wait with some


def candidates(job: Job) -> Costs:
    if job.kernel.turned_axes:
        return {}
    count = product(job.kernel.root.walked)
    best = job.vector_width(count)
    if job.size(count) <= job.resident_threads // 16:
        # Too small to be bound by memory, so as many threads as write whole words are quickest.
        best = min(best, max(max(32 // BITS[job.storages[write.tensor].dtype] for write in job.kernel.writes), 1))
    return by_rank(
        supported_variants("pointwise", job.target), lambda variant: (variant["width"] > best, -variant["width"])
    )


def registers(job: Job, variant: Variant) -> int:
    """A vector for each load, and two to compute with."""
    read = {load for write in job.kernel.writes for load in loads(write.value)}
    return int(variant["width"]) * (min(len(read), _LOADS_AT_ONCE) + 2)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, shape = job.kernel.root.tensor, job.kernel.root.walked
    order, count = range(len(shape)) if isinstance(root, Scatter) else job.storages[root].order, product(shape)
    hooks.store(variant["width"], (count,), lambda at: index_at(at, shape, order))
    items = ceil_div(count, variant["width"])
    return Launch(ceil_div(items, PORTABLE_THREADS), PORTABLE_THREADS, upper(count) * 16, {"ITEMS": items})
