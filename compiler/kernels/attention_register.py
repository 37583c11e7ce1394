"""Flash attention that reads its operands straight from memory, for GPUs with few registers."""

import math
from dataclasses import replace

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Attention
from vkdelegate.compiler.kernels.attention import largest_head, scoring
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, Terms, attention_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("attention_register",)

_THREADS = 64
_QUERIES = _WIDTH = 4  # of a team, and of a vector


def _lanes(size: int) -> int:
    """A team has a thread for each vector of a value, and at least two, so that it meets at barriers."""
    return max(1 << (math.ceil(size / _WIDTH) - 1).bit_length(), 2)


def _rows(size: int) -> int:
    return _QUERIES * _THREADS // _lanes(size)


def _registers(variant: Variant) -> int:
    """For each query its outputs, largest score, sum and scores; a vector of each key, and of two queries."""
    return int(_QUERIES * (_WIDTH + 2 + variant["keys"]) + _WIDTH * (variant["keys"] + 2))


def registers(job: Job, variant: Variant) -> int:
    return _registers(variant)


def terms(problem: AttentionProblem, variant: Variant, target: Target) -> Terms:
    columns = variant["keys"] * _lanes(problem.size)
    steps = math.ceil(problem.keys / problem.splits / columns)
    count = problem.heads * problem.splits * math.ceil(problem.queries / _rows(problem.size))
    groups, rounds = occupancy(count, problem.units, _THREADS, _registers(variant))
    turns = problem.size / _WIDTH + columns  # of the two inner loops
    loads = problem.size / _WIDTH * (_QUERIES + variant["keys"]) + columns
    return {
        "dispatch": 1,
        # What the workgroups on a compute unit take turns at, for one of their threads.
        "load": groups * steps * loads,
        "product": groups * steps * problem.size * variant["keys"],
        # What a thread waits for, side by side with the other workgroups there.
        "step": rounds * steps,
        "memory": rounds * steps * turns,
    }


def candidates(job: Job) -> Costs:
    attention = job.primitive(Attention)
    if attention.newest_row:
        return {}
    problem = replace(attention_problem(job), size=largest_head(attention))
    variants = supported_variants("attention_register", job.target)
    return {variant: nanoseconds(variant.template, terms(problem, variant, job.target)) for variant in variants}


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Attention)
    (batch, heads, queries, key_size), value_size = root.queries.shape, root.values.shape[3]
    for name, values in (("query", root.queries), ("key", root.keys), ("value", root.values)):
        hooks.load(f"load_{name}", values, _WIDTH)
    constants, options = scoring(job, hooks, bias_width=1)
    hooks.store(_WIDTH)
    constants |= {
        "KEY_VECTORS": key_size // _WIDTH,
        "VALUE_VECTORS": value_size // _WIDTH,
        "VALUE_SIZE": value_size if root.splits > 1 else root.shape[3],
    }
    groups = batch * heads * root.splits * ceil_div(queries, _rows(largest_head(root)))
    work = 4 * upper(batch * heads * queries * root.keys.shape[2] * value_size)
    return Launch(groups, _THREADS, work, constants, options | {"lanes": _lanes(largest_head(root))})
