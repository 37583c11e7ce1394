"""Fourier transforms of rows that fit shared memory."""

import operator
from itertools import accumulate

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Fourier
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.serialization.symbolic import Dim, ceil_div, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("fourier",)

_POINTS_IN_GROUP = 4 * PORTABLE_THREADS  # short rows share a workgroup, up to this many
_WORK_OF_A_TERM = 16


def candidates(job: Job) -> Costs:
    return dict.fromkeys(supported_variants("fourier", job.target), 1.0)


def registers(job: Job, variant: Variant) -> int:
    return 8


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Fourier)
    rows, length = root.shape[0], upper(root.shape[1])
    hooks.load("load", root.values, 2)
    hooks.load("load_root", root.roots, 2)
    hooks.store(2)
    rows_in_group = max(_POINTS_IN_GROUP // length, 1)
    constants: dict[str, Dim] = {"ROWS": rows, "LENGTH": length, "ROWS_IN_GROUP": rows_in_group}
    stages = list(zip(accumulate(root.radices, operator.mul), root.radices))
    work = upper(rows) * length * sum(root.radices) * _WORK_OF_A_TERM
    return Launch(ceil_div(rows, rows_in_group), PORTABLE_THREADS, work, constants, {"stages": stages})
