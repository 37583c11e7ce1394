"""Running sums and products along rows."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Scan
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.compiler.kernels.reduce import combining_options
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("scan",)

_MAX_PIECE = 4096  # keeps a thread far from lavapipe's limit of 65,535 loop steps


def candidates(job: Job) -> Costs:
    length = job.primitive(Scan).shape[1]
    legal = [
        variant for variant in supported_variants("scan", job.target) if upper(length) <= variant["lanes"] * _MAX_PIECE
    ]
    ideal = math.sqrt(max(job.size(length), 1))
    return by_rank(legal, lambda variant: abs(math.log(variant["lanes"] / ideal)))


def registers(job: Job, variant: Variant) -> int:
    return 2


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Scan)
    rows, length = root.shape
    hooks.load("load", root.values, 1)
    hooks.store(1)
    groups = ceil_div(rows, PORTABLE_THREADS // variant["lanes"])
    options = combining_options(root.operation, root.dtype, hooks)
    return Launch(groups, PORTABLE_THREADS, upper(root.numel) * 16, {"ROWS": rows, "LENGTH": length}, options)
