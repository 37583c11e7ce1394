"""Prints docs/operators.md: python scripts/list_operators.py > docs/operators.md"""

import textwrap
from collections import defaultdict

import torch

from vkdelegate.compiler.ops.registry import LOWERINGS, reason_for_missing
from vkdelegate.shaders.operations import OPERATIONS, spelling

# Export rewrites these before a partitioner sees them.
REWRITTEN = {
    "aten._native_batch_norm_legit.default": "aten._native_batch_norm_legit_functional.default",
    "aten._fft_c2r.default": "vkdelegate.fourier_to_real.default",
    "aten._fft_r2c.default": "vkdelegate.fourier_of_real.default",
    "aten.atan2.out": "aten.atan2.default",
    "aten.resize_.default": "aten.resize.default",
}


def core_aten() -> list[str]:
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    overloads = (getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in names)
    return sorted(str(op) for op in overloads if torch.Tag.core in op.tags)


def listing(names: list[str]) -> str:
    return ", ".join(f"`{name.removeprefix('aten.').removesuffix('.default')}`" for name in names)


def page() -> str:
    core = core_aten()
    on_gpu = [name for name in core if REWRITTEN.get(name, name) in LOWERINGS or name.startswith("aten.sym_")]
    on_cpu = defaultdict(list)
    for name in (name for name in core if name not in on_gpu):
        on_cpu[reason_for_missing(name)].append(name)
    single_only = [name for name in OPERATIONS if spelling(name, "float32") and not spelling(name, "float64")]
    paragraphs = [
        "# Operators",
        "`scripts/list_operators.py` generates this page from the compiler's own table.",
        f"## Core ATen on the GPU: {len(on_gpu)} of {len(core)} overloads",
        textwrap.fill(
            "The `sym_` operators become size expressions, and need no kernel. The number from `item()` stays on the "
            "GPU. If it sets a shape or a slice, or the model returns it, the runtime reads it from one partition and "
            "hands it to the next, which needs no ExecuTorch. Bound such an integer with `torch._check`.",
            120,
        ),
        textwrap.fill(listing(on_gpu), 120),
        "## Also on the GPU",
        textwrap.fill(
            listing(
                sorted(
                    name
                    for name in LOWERINGS
                    if name not in core and not name.startswith(("et_vk.", "folded.", "spelled.", "winograd."))
                )
            ),
            120,
        ),
        textwrap.fill(
            "Those of `vkdelegate` are what export makes of `cond`, `while_loop`, `scan`, `map`, `nn.LSTM`, `nn.GRU`, "
            "`nn.RNN`, `torch.fft`, `stft`, `istft`, `unique`, `nms` and `batched_nms`; see "
            "[Branches, loops and sizes from data](control-flow.md). Windows such as `hann_window`, and whatever a "
            "model makes in float64 from constants alone, are computed at export.",
            120,
        ),
        "## On the CPU",
        "\n".join(
            ["| Overloads | Why |", "| --- | --- |", *(f"| {listing(ops)} | {why} |" for why, ops in on_cpu.items())]
        ),
        "A listed operator also stays on the CPU in these cases:",
        "\n".join(
            textwrap.fill(f"- {case}", 120, subsequent_indent="  ")
            for case in (
                f"It needs one of these in float64, which GLSL lacks: {listing(single_only)}.",
                "A tensor is sparse or 8-bit floating point, or a size that depends on data has no upper bound.",
                "A tensor is complex, and the model goes beyond "
                "[these operators](control-flow.md#fourier-transforms-and-complex-numbers).",
                "It takes a float that is known only in a run, where that sets a shape, a variance's correction or a "
                "matrix product's factors. A size such as `int(length * 1.5)` is no obstacle.",
                "Dropout is on, or the model uses a result of `_embedding_bag` that serves the backward pass.",
            )
        ),
    ]
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    print(page(), end="")
