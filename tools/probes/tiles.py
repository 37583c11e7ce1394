"""The product's own kernels: each candidate tile, and the kernels that only stream through memory."""

from collections.abc import Iterator
from dataclasses import replace

from vkdelegate.compiler.kernels.families import candidates
from vkdelegate.runtime.execution.timing import time_whole_plan
from vkdelegate.tools import workloads
from vkdelegate.tools.probes.rig import Measurement, Rig, timed
from vkdelegate.tools.workbench import TOLERANCES, distance, forcing, open_bench


def _sweep(
    rig: Rig, name: str, workload: workloads.Workload, unit: str = "GFLOP/s", most: int | None = None
) -> Iterator[Measurement]:
    """The first row is the default. A quick sweep has only the first of each template."""
    expected, is_half = workload.expected(), workload.graph.outputs[0].dtype == "float16"
    with open_bench(workload.weights.__getitem__, replace(rig.options, progress=None)) as bench:
        planner = bench.planner(workload.graph)
        job = next(planner.jobs(planner.waves[-1:]))
        ranked = list(candidates(job))
        firsts = {variant.template: variant for variant in reversed(ranked)}
        for variant in [v for v in ranked if not rig.is_quick or v in firsts.values()][:most]:
            executable = bench.executable(planner, forcing(variant))
            is_right = (
                distance(executable.run(workload.inputs)[0], expected) <= TOLERANCES["fp16" if is_half else "fp32"]
            )
            seconds, last = (
                time_whole_plan(executable, workload.inputs, rig.seconds, rig.timer),
                executable.plan.dispatches[-1],
            )
            moved, operations = (last.traffic, 0) if unit == "GB/s" else (0, last.flops)
            yield timed(f"{name}: {variant}", seconds, is_right, moved, operations, unit)


def streaming(rig: Rig) -> Iterator[Measurement]:
    length = 1024
    for kind in ("add", "transpose", "softmax", "rms_norm", "sum"):
        workload = workloads.on_rows(kind, rig.large_bytes // (8 * length), length)
        yield from _sweep(rig, kind, workload, "GB/s", most=1)


def matmuls(rig: Rig) -> Iterator[Measurement]:
    size = rig.by_kind(256, 1024, 4096) // (2 if rig.is_quick else 1)
    yield from _sweep(rig, f"fp32, {size} cubed", workloads.linear(size, size, size))
    yield from _sweep(rig, f"fp16, {size} cubed", workloads.half_linear(size, size, size))
    yield from _sweep(rig, f"int8, {size} cubed", workloads.integer_matmul(size, size, size), "GOP/s")
    yield from _sweep(rig, f"fp32 transposed, {size} cubed", workloads.transposed_matmul(size), most=4)
    yield from _sweep(rig, f"fp16 matrix-vector, {4 * size} x {size}", workloads.half_linear(1, 4 * size, size), "GB/s")


def convolutions(rig: Rig) -> Iterator[Measurement]:
    side = rig.by_kind(16, 64, 256) // (2 if rig.is_quick else 1)
    yield from _sweep(rig, f"3x3, {side} x {side} x 64", workloads.convolution(side, 64, is_depthwise=False))
    yield from _sweep(rig, f"depthwise 3x3, {side} x {side} x 256", workloads.convolution(side, 256, is_depthwise=True))
