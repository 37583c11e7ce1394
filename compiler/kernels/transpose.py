"""A pointwise that is read along one axis and written along another."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.positions import unflatten
from vkdelegate.compiler.ir.primitives import Pointwise
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.symbolic import Dim, ceil_div, exact_divide, product, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("transpose",)

_SIDE = 8  # threads along the written axis


def candidates(job: Job) -> Costs:
    root, turned = job.kernel.root.tensor, job.kernel.turned_axes
    if not turned:
        return {}
    best = job.widest_vector if job.size(root.numel) >= 64 * job.resident_threads else 4
    legal = [
        variant
        for variant in supported_variants("transpose", job.target)
        if all(exact_divide(root.shape[axis], variant["width"]) is not None for axis in turned)
    ]
    return by_rank(legal, lambda variant: variant["width"] != best)


def registers(job: Job, variant: Variant) -> int:
    return int(variant["width"] * (variant["width"] + 1))


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, width = job.kernel.root.tensor, variant["width"]
    assert job.kernel.turned_axes
    read, written = job.kernel.turned_axes
    others = [axis for axis in job.storages[root].order if axis not in (read, written)]
    outer = product(root.shape[axis] for axis in others)

    def locate(at: Dim, along_written: Dim, along_read: Dim) -> list[Dim]:
        index = dict(zip(others, unflatten(at, [root.shape[axis] for axis in others])))
        return [(index | {read: along_read, written: along_written})[axis] for axis in range(root.rank)]

    hooks.load("load", job.primitive(Pointwise).values, width, (outer, root.shape[written], root.shape[read]), locate)
    hooks.store(width, (outer, root.shape[read], root.shape[written]), lambda at, r, w: locate(at, w, r))
    vectors = {"READ_VECTORS": root.shape[read] // width, "WRITTEN_VECTORS": root.shape[written] // width}
    groups = (
        outer
        * ceil_div(vectors["READ_VECTORS"], PORTABLE_THREADS // _SIDE)
        * ceil_div(vectors["WRITTEN_VECTORS"], _SIDE)
    )
    options = {"type": hooks.bindings.compute_type(root.dtype)}
    return Launch(groups, PORTABLE_THREADS, upper(root.numel) * 16, vectors, options)
