"""Flash attention with a workgroup for each query, as suits the steps of a decoder."""

import math
from dataclasses import replace

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import ROW_ALIGNMENT
from vkdelegate.compiler.ir.primitives import Attention
from vkdelegate.compiler.kernels.attention import largest_head, scoring
from vkdelegate.compiler.kernels.cost_model import AttentionProblem, Terms, attention_problem, nanoseconds, occupancy
from vkdelegate.compiler.kernels.family import FALLBACK_PENALTY, Costs, Job, Launch
from vkdelegate.serialization.symbolic import upper
from vkdelegate.serialization.target import Target
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("attention_vector",)

_MAX_GROUPED_HEADS = 4
_TOTALS = 10  # floats that each thread exchanges in the end: a vector, its weight and its largest score
_OTHER_REGISTERS = 32  # of a thread, beside its keys, values, queries and totals


def _heads_together(group: int, variant: Variant) -> int:
    return max(n for n in range(1, _MAX_GROUPED_HEADS + 1) if group % n == 0) if variant["grouped"] else 1


def _lanes(size: int) -> int:
    """The threads that share a key."""
    return 1 << (math.ceil(size / ROW_ALIGNMENT) - 1).bit_length()


def _held(variant: Variant, heads: int) -> int:
    """The registers for a thread's keys, values, queries and totals."""
    return int(2 * ROW_ALIGNMENT * (variant["depth"] + heads))


def registers(job: Job, variant: Variant) -> int:
    heads = _heads_together(job.primitive(Attention).group, variant)
    return _held(variant, heads) + int(variant["depth"]) * ROW_ALIGNMENT


def terms(problem: AttentionProblem, variant: Variant, target: Target) -> Terms:
    threads, depth, heads = variant["size"], variant["depth"], _heads_together(problem.group, variant)
    steps = math.ceil(problem.keys / problem.splits / (threads / _lanes(problem.size) * depth))
    count = problem.heads / heads * problem.queries * problem.splits
    groups, rounds = occupancy(count, problem.units, threads, _held(variant, heads) + _OTHER_REGISTERS)
    return {
        "dispatch": 1,
        # What the workgroups on a compute unit take turns at, for each thread.
        "load": groups * threads * steps * depth,
        "key_bit": groups * threads * steps * depth * problem.key_bits,
        "score": groups * threads * steps * depth * heads,
        "result": groups * threads * heads,
        "group": groups,
        # What a thread waits for, side by side with the other workgroups there.
        "start": rounds,
        "step": rounds * steps,
        "own_load": rounds * steps * depth,
        "own_rescaling": rounds * steps * heads,
        "own_score": rounds * steps * depth * heads,
        "own_result": rounds * heads,
    }


def candidates(job: Job) -> Costs:
    size = largest_head(job.primitive(Attention))
    problem = replace(attention_problem(job), size=size)

    def fits(variant: Variant) -> bool:
        exchanged = _TOTALS + variant["depth"] * (_lanes(size) > job.shuffle_span(variant))
        threads, shared_bytes = variant["size"], 4 * variant["size"] * exchanged
        return bool(threads <= job.target.max_invocations and shared_bytes <= job.target.max_shared_bytes)

    def cost(variant: Variant) -> float:
        time = nanoseconds(variant.template, terms(problem, variant, job.target))
        return time * (1 if variant["shuffle"] else FALLBACK_PENALTY)

    return {variant: cost(variant) for variant in supported_variants("attention_vector", job.target) if fits(variant)}


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Attention)
    batch, heads, queries, size = root.queries.shape
    for name, values in (("query", root.queries), ("key", root.keys), ("value", root.values)):
        hooks.load(f"load_{name}", values, ROW_ALIGNMENT)
    if root.newest_key and root.newest_value and root.newest_row:
        hooks.load("load_newest_key", root.newest_key, ROW_ALIGNMENT)
        hooks.load("load_newest_value", root.newest_value, ROW_ALIGNMENT)
        hooks.load("load_newest_row", root.newest_row, 1)
    constants, options = scoring(job, hooks, bias_width=1)
    hooks.store(ROW_ALIGNMENT)
    constants |= {"KEY_VECTORS": size // ROW_ALIGNMENT, "VALUE_VECTORS": root.values.shape[3] // ROW_ALIGNMENT}
    options |= {
        "lanes": _lanes(largest_head(root)),
        "has_newest": root.newest_row is not None,
        "heads": _heads_together(root.group, variant),
        "shuffle_span": job.shuffle_span(variant),
    }
    groups = batch * queries * root.splits * (heads // options["heads"])
    work = 4 * upper(batch * heads * queries * root.keys.shape[2] * size)
    return Launch(groups, variant["size"], work, constants, options)
