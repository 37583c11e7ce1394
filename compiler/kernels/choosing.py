"""Picks one of a kernel's candidates: by the heuristic's rank, or by what tuning measured."""

from collections.abc import Callable, Sequence

from vkdelegate.compiler.kernels.family import Job
from vkdelegate.serialization.symbolic import upper
from vkdelegate.serialization.tuning import Winners
from vkdelegate.shaders.variants import Variant

Chooser = Callable[[Job, Sequence[Variant]], Variant]


def best_guess(job: Job, candidates: Sequence[Variant]) -> Variant:
    return candidates[0]


def signature(job: Job) -> str:
    """The same for kernels that the same variant suits. Tuning is stored under it."""
    kernel = job.kernel
    shapes = " ".join(str(list(map(upper, item.shape))) for item in kernel.root.fields)
    reads = " ".join(job.storages[tensor].dtype for tensor in kernel.reads)
    writes = " ".join(job.storages[write.tensor].dtype for write in kernel.writes)
    share = f" on {job.share:.0%} of the device" if job.share < 1 else ""
    return f"{type(kernel.root.tensor).__name__} {shapes} from {reads} to {writes}{share}"


def tuned(winners: Winners) -> Chooser:
    """A winner that is no longer a candidate is passed over."""

    def choose(job: Job, candidates: Sequence[Variant]) -> Variant:
        wanted = winners.get(signature(job))
        return next((variant for variant in candidates if str(variant) == wanted), candidates[0])

    return choose if winners else best_guess
