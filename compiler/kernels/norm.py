"""Norms and softmax over rows that fit in a workgroup's registers."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Norm
from vkdelegate.compiler.kernels.family import PORTABLE_THREADS, Job, Launch
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.dtypes import literal
from vkdelegate.shaders.variants import Variant, supported_variants

_MAX_HELD_ELEMENTS = 64
MAX_ROW = PORTABLE_THREADS * _MAX_HELD_ELEMENTS


def candidates(job: Job) -> list[Variant]:
    rows, length = job.kernel.root.tensor.shape
    vectors = upper(length) // job.vector_width(length)
    # One subgroup for each row needs no barrier; more lanes pay when there are few rows or long ones.
    ideal = min(max(job.resident_threads / upper(rows), 32, vectors / 4), vectors)
    legal = [v for v in supported_variants("norm", job.target) if upper(length) <= v["lanes"] * _MAX_HELD_ELEMENTS]
    return sorted(legal, key=lambda variant: (not variant["shuffle"], abs(math.log(variant["lanes"] / ideal))))


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.kernel.root.tensor
    assert isinstance(root, Norm)
    rows, length = root.shape
    width = job.vector_width(length)
    hooks.load("load", job.kernel.root.fields[0], width)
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
