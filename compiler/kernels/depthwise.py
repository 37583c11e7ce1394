"""Depthwise convolution, with neighbouring outputs sharing their loads."""

from vkdelegate.compiler.codegen.hooks import Hooks
from vkdelegate.compiler.ir.limits import PORTABLE_THREADS
from vkdelegate.compiler.ir.primitives import Depthwise
from vkdelegate.compiler.kernels.family import Costs, Job, Launch, by_rank
from vkdelegate.serialization.symbolic import Dim, ceil_div, exact_divide, upper
from vkdelegate.shaders.variants import Variant, supported_variants

TEMPLATES: tuple[str, ...] = ("depthwise",)

_UNROLLED_TAPS = 25
_AWAITED_ELEMENTS = 64  # of one row's inputs and weights, which are then in registers together


def _items(job: Job, variant: Variant) -> Dim:
    images, height, width, channels = job.kernel.root.tensor.shape
    return images * height * ceil_div(width, variant["pixels"]) * ceil_div(channels, variant["width"])


def candidates(job: Job) -> Costs:
    channels = job.kernel.root.tensor.shape[3]

    def rank(variant: Variant) -> tuple[bool, bool, int]:
        items = job.size(_items(job, variant))
        fills_device = items >= job.resident_threads
        is_awkward = not 4 <= variant["width"] <= job.widest_vector
        return is_awkward, not fills_device, items if fills_device else -items

    variants = supported_variants("depthwise", job.target)
    return by_rank((v for v in variants if exact_divide(channels, v["width"]) is not None), rank)


def registers(job: Job, variant: Variant) -> int:
    """Its sums, one row of weights, and two inputs."""
    return int(variant["width"] * (variant["pixels"] + upper(job.primitive(Depthwise).weights.shape[1]) + 2))


def launch(job: Job, variant: Variant, hooks: Hooks) -> Launch:
    root = job.primitive(Depthwise)
    padded, weights = root.padded, root.weights
    taps_y, taps_x = map(upper, weights.shape[:2])
    hooks.load("load_input", padded, variant["width"])
    hooks.load("load_weight", weights, variant["width"])
    hooks.store(variant["width"])
    columns: dict[int, list[tuple[int, int]]] = {}
    for pixel in range(variant["pixels"]):
        for tap in range(taps_x):
            columns.setdefault(pixel * root.stride[1] + tap * root.dilation[1], []).append((pixel, tap))
    constants = {
        **dict(zip(("IMAGES", "OUT_HEIGHT", "OUT_WIDTH"), root.shape)),
        **dict(zip(("STRIDE_Y", "STRIDE_X", "DILATION_Y"), (*root.stride, *root.dilation))),
        "VECTORS": root.shape[3] // variant["width"],
        "IN_WIDTH": padded.shape[2],
        "TAPS_Y": taps_y,
        "TAPS_X": taps_x,
    }
    row_elements = (len(columns) + taps_x) * variant["width"]
    options = {
        "columns": columns,
        "is_short": taps_y * taps_x <= _UNROLLED_TAPS and not job.target.traits.is_lean,
        "awaits": row_elements <= _AWAITED_ELEMENTS and job.target.traits.delays_loads,
    }
    groups = ceil_div(_items(job, variant), PORTABLE_THREADS)
    return Launch(groups, PORTABLE_THREADS, upper(root.numel) * taps_y * taps_x * 4, constants, options)
