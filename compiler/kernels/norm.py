"""Norms and softmax over rows that fit in a workgroup's registers."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import MAX_HELD_ELEMENTS, PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Norm
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("norm",)


def candidates(job: Job) -> Costs:
    rows, length = job.kernel.root.tensor.shape
    vectors = max(job.size(length), 1) / job.vector_width(length)
    # One subgroup for each row needs no barrier; more lanes pay when there are few rows or long ones.
    ideal = min(max(job.resident_threads / max(job.size(rows), 1), 32, vectors / 4), vectors)
    legal = [v for v in supported_variants("norm", job.target) if upper(length) <= v["lanes"] * MAX_HELD_ELEMENTS]
    return by_rank(legal, lambda variant: (not variant["shuffle"], abs(math.log(variant["lanes"] / ideal))))


def registers(job: Job, variant: Variant) -> int:
    length = job.primitive(Norm).shape[1]
    return math.ceil(upper(length) / int(variant["lanes"])) + 3 * job.vector_width(length)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Norm)
    rows, length = root.shape
    width = job.vector_width(length)
    hooks.load("load", root.values, width)
    hooks.store(width)
    constants = {
        "ROWS": rows,
        "WIDTH": width,
        "VECTORS": length // width,
        "HELD": ceil_div(upper(length) // width, variant["lanes"]),
        "EPSILON": literal(root.epsilon, "float32"),
    }
    options = {"kind": root.kind, "shuffle_span": job.shuffle_span(variant)}
    groups = ceil_div(rows, PORTABLE_THREADS // variant["lanes"])
    return Launch(groups, PORTABLE_THREADS, upper(root.numel) * 32, constants, options)
