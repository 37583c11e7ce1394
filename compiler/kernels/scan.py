"""Running sums and products along rows."""

import math

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.primitives import Scan
from vkdelegate.compiler.kernels.family import PORTABLE_THREADS, Job, Launch
from vkdelegate.compiler.kernels.reduce import combining_options
from vkdelegate.serialization.symbolic import ceil_div, upper
from vkdelegate.shaders.variants import Variant, supported_variants

_MAX_PIECE = 4096  # keeps a thread far from lavapipe's limit of 65,535 loop steps


def candidates(job: Job) -> list[Variant]:
    length = upper(job.kernel.root.tensor.shape[1])
    legal = [variant for variant in supported_variants("scan", job.target) if length <= variant["lanes"] * _MAX_PIECE]
    return sorted(legal, key=lambda variant: abs(math.log(variant["lanes"] / math.sqrt(length))))


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.kernel.root.tensor
    assert isinstance(root, Scan)
    rows, length = root.shape
    hooks.load("load", job.kernel.root.fields[0], 1)
    hooks.store(1)
    groups = ceil_div(rows, PORTABLE_THREADS // variant["lanes"])
    options = combining_options(root.operation, root.dtype, hooks)
    return Launch(groups, PORTABLE_THREADS, upper(root.numel) * 16, {"ROWS": rows, "LENGTH": length}, options)
