"""Sums, products and extremes over any axes. Pooling and matrix-vector products are reductions too."""

import math
from typing import Any

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.expressions import loads
from vkdelegate.compiler.ir.layout import index_at, natural_order
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.operations import identity
from vkdelegate.compiler.ir.primitives import Reduce
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.dtypes import INTEGERS
from vkdelegate.serialization.symbolic import Dim, ceil_div, product, upper
from vkdelegate.shaders.dtypes import GLSL_TYPES, literal
from vkdelegate.shaders.operations import spelling
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("reduce",)

# Lavapipe silently ends a shader's loops after 65,535 steps, and short chains of additions round less.
_MAX_ROUNDS = 2048
_UNROLLED_ROUNDS = 12


def combining_options(operation: str, dtype: str, hooks: Hooks) -> dict[str, Any]:
    """The template variables that say how values `a` and `b` combine."""
    combination = str(spelling(operation, dtype)).format("a", "b")
    return {
        "type": hooks.bindings.compute_type(dtype),
        "identity": literal(identity(operation, dtype).value, dtype),
        "combination": GLSL_TYPES[dtype].narrow.format(combination) if dtype in INTEGERS else combination,
    }


def _extents(job: Job, across: bool) -> tuple[int, Dim, Dim]:
    """The vector width, the number of items (results, or vectors of them), and the steps that each takes."""
    root = job.primitive(Reduce)
    length = product(root.values.shape[root.rank :])
    width = job.vector_width(root.numel if across else length)
    return (width, root.numel // width, length) if across else (width, root.numel, length // width)


def _unrolled(job: Job, steps: Dim, variant: Variant) -> int:
    """The rounds in each turn of the loop: as few turns as may be, evenly filled."""
    rounds: int = math.ceil(upper(steps) / variant["lanes"])
    turns = max(math.ceil(rounds / (1 if job.target.traits.is_lean else _UNROLLED_ROUNDS)), 1)
    return math.ceil(rounds / turns)


def candidates(job: Job) -> Costs:
    root = job.primitive(Reduce)
    values = root.values
    moving = [axis for axis in natural_order(values, job.storages) if values.shape[axis] != 1]
    is_kept_innermost = bool(moving) and moving[-1] < root.rank

    def is_legal(variant: Variant) -> bool:
        steps = upper(_extents(job, variant["across"])[2])
        return steps <= variant["lanes"] * _MAX_ROUNDS and not (variant["shuffle"] and root.dtype == "float64")

    def rank(variant: Variant) -> tuple[bool, bool, float]:
        _, items, steps = map(job.size, _extents(job, variant["across"]))
        # Along a row, a subgroup should read together; otherwise threads split a result only to fill the device.
        wanted = max(job.resident_threads / max(items, 1), 1 if variant["across"] else 32)
        ideal = max(min(wanted, steps / 2), 1)
        return variant["across"] != is_kept_innermost, not variant["shuffle"], abs(math.log(variant["lanes"] / ideal))

    return by_rank(filter(is_legal, supported_variants("reduce", job.target)), rank)


def registers(job: Job, variant: Variant) -> int:
    width, _, _ = _extents(job, variant["across"])
    return width * (len(loads(job.primitive(Reduce).values.body)) + 2)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Reduce)
    values = root.values
    reduced = values.shape[root.rank :]
    reduced_order = [axis - root.rank for axis in natural_order(values, job.storages) if axis >= root.rank]
    width, items, steps = _extents(job, variant["across"])

    def result(at: Dim) -> tuple[Dim, ...]:
        return index_at(at, root.shape, job.storages[job.kernel.root.tensor].order)

    def element(at: Dim, step: Dim) -> tuple[Dim, ...]:
        return (*result(at), *index_at(step, reduced, reduced_order))

    if variant["across"]:
        hooks.load("load", values, width, (product(reduced), root.numel), lambda step, at: element(at, step))
    else:
        hooks.load("load", values, width, (root.numel, product(reduced)), element)
    results = width if variant["across"] else 1
    hooks.store(results, (root.numel,), result)
    options = {
        **combining_options(root.operation, root.dtype, hooks),
        "results": results,
        "shuffle_span": job.shuffle_span(variant),
        "unrolled": _unrolled(job, steps, variant),
    }
    groups = ceil_div(items, PORTABLE_THREADS // variant["lanes"])
    constants = {"ITEMS": items, "STEPS": steps, "WIDTH": width}
    return Launch(groups, PORTABLE_THREADS, upper(product(values.shape)) * 8, constants, options)
