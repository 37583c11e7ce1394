"""Flash attention for one query, as in each step of a decoder."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import VectorAttention
from vkdelegate.compiler.kernels.attention import scoring
from vkdelegate.compiler.kernels.family import Job, Launch
from vkdelegate.serialization.symbolic import upper
from vkdelegate.shaders.variants import Variant, supported_variants

_MAX_GROUPED_HEADS = 4


def _heads_together(root: VectorAttention, variant: Variant) -> int:
    return max(n for n in range(1, _MAX_GROUPED_HEADS + 1) if root.group % n == 0) if variant["grouped"] else 1


def _lanes(job: Job) -> int:
    """The threads that share a key."""
    return 1 << (max(upper(item.shape[3]) for item in job.kernel.root.fields[1:3]) // 8 - 1).bit_length()


def candidates(job: Job) -> list[Variant]:
    root = job.kernel.root.tensor
    assert isinstance(root, VectorAttention)
    keys, size = map(upper, job.kernel.root.fields[1].shape[2:])
    # Sharing loads pays only once there are more heads than the device runs side by side.
    is_crowded = upper(root.shape[0] * root.shape[1] * root.shape[2]) > 2 * job.target.compute_units

    def fits(variant: Variant) -> bool:
        threads: int = variant["size"]
        shared_bytes: int = 4 * threads * (10 + variant["depth"] * (_lanes(job) > job.shuffle_span(variant)))
        return threads <= job.target.max_invocations and shared_bytes <= job.target.max_shared_bytes

    def rank(variant: Variant) -> tuple[bool, bool, bool, int]:
        is_idle = variant["size"] * variant["depth"] * 8 > 2 * keys * size
        return (
            not variant["shuffle"],
            variant["grouped"] != (is_crowded and root.group > 1),
            is_idle,
            variant["size"] * (is_idle or -1),
        )

    return sorted(filter(fits, supported_variants("attention_vector", job.target)), key=rank)


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root, (query, key, value, *_) = job.kernel.root.tensor, job.kernel.root.fields
    assert isinstance(root, VectorAttention)
    batch, splits, heads, _ = root.shape
    for name, values in (("query", query), ("key", key), ("value", value)):
        hooks.load(f"load_{name}", values, 8)
    forwarded = job.kernel.root.fields[len(root.fields) :]
    for name, values, width in zip(("key", "value", "row"), forwarded, (8, 8, 1)):
        hooks.load(f"load_newest_{name}", values, width)
    constants, options = scoring(job, hooks, bias_width=1)
    hooks.store(8)
    vectors = upper(key.shape[3]) // 8, upper(value.shape[3]) // 8
    constants |= {"SPLITS": splits, "KEY_VECTORS": vectors[0], "VALUE_VECTORS": vectors[1]}
    options |= {
        "lanes": _lanes(job),
        "has_newest": bool(forwarded),
        "heads": _heads_together(root, variant),
        "shuffle_span": job.shuffle_span(variant),
    }
    work = 4 * upper(batch * heads * key.shape[2] * key.shape[3])
    return Launch(batch * splits * (heads // options["heads"]), variant["size"], work, constants, options)
