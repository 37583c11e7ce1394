"""The one step of non-maximum suppression that goes box by box."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import WORD_BITS
from vkdelegate.compiler.ir.primitives import Sieve
from vkdelegate.compiler.kernels.family import Costs, Job, Launch
from vkdelegate.serialization.symbolic import Dim, product, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("sieve",)


def candidates(job: Job) -> Costs:
    return dict.fromkeys(supported_variants("sieve", job.target), 1.0)


def registers(job: Job, variant: Variant) -> int:
    return 4


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Sieve)
    hooks.load("load_candidate", root.candidates, 1)
    hooks.load("load_conflicts", root.conflicts, 1)
    hooks.store(1)
    constants: dict[str, Dim] = {"ITEMS": root.numel, "MOST_WORDS": upper(root.conflicts.shape[1])}
    return Launch(1, WORD_BITS, upper(product(root.conflicts.shape)) * WORD_BITS, constants)
