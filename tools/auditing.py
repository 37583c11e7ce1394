"""Builds a model's pipelines without running any, and reads what the driver made of each."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from vkdelegate.runtime.options import Options
from vkdelegate.runtime.plans import plans_for, winners_for
from vkdelegate.runtime.session import graph_sources
from vkdelegate.runtime.vulkan.device import Device, Scope
from vkdelegate.runtime.vulkan.pipelines import create_layout, create_pipeline, push_bytes
from vkdelegate.runtime.vulkan.statistics import capture_flags, listing_of, statistics_of
from vkdelegate.serialization.plan import Plan, Shader
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.target import Target
from vkdelegate.serialization.tuning import APPENDIX_ENTRY, decode_tuning

# Each driver has its own names.
_REGISTERS = ("vgprs", "registers used", "register count", "max live registers")
_SPILLS = ("spilled vgprs", "spills", "stp count")
_SCRATCH_BYTES = ("scratch size", "scratch memory size", "spill size", "local memory size")
_OCCUPANCY = ("subgroups per simd", "max waves per core", "thread count", "threads")


@dataclass(frozen=True)
class KernelReport:
    name: str
    label: str  # of the first operator that uses it
    compile_seconds: float
    registers: int | None
    spills: int | None  # a kernel that uses scratch memory has at least one
    occupancy: int | None  # subgroups or threads side by side, as the driver counts them
    statistics: Mapping[str, float]
    listing: str


@dataclass(frozen=True)
class Use:
    label: str
    pushed_sizes: int


def plans_of(file: ProgramFile, device: str, target: Target, options: Options) -> Iterator[Plan]:
    """All that a loaded program may come to use."""
    tuning = decode_tuning(file.appendix.get(APPENDIX_ENTRY))
    for source in (source for method in file.methods.values() for source in graph_sources(method)):
        plans = plans_for(source, target, options, winners_for(source, device, tuning))
        yield from map(plans.plan, range(len(plans.cases)))


def shaders_of(plans: Sequence[Plan], target: Target) -> dict[Shader, Use]:
    uses: dict[Shader, Use] = {}
    for plan in plans:
        target.require(plan.needs)
        for dispatch in (*plan.setup, *plan.dispatches):
            for choice in dispatch.choices:
                uses.setdefault(plan.shaders[choice.shader], Use(dispatch.label, plan.pushed_count))
    return uses


def audit_shader(device: Device, shader: Shader, use: Use, with_listing: bool) -> KernelReport:
    with Scope(device) as scope:
        layout = create_layout(scope, shader.bindings, push_bytes(use.pushed_sizes))
        flags, start = capture_flags(device, with_listing), time.perf_counter()
        pipeline = create_pipeline(scope, shader, layout, use.label, device.vk.ffi.NULL, {}, flags)
        seconds = time.perf_counter() - start
        statistics = statistics_of(device, pipeline)
        listing = listing_of(device, pipeline) if with_listing else ""
    by_name = {name.lower(): int(value) for name, value in statistics.items()}

    def first_of(names: Sequence[str]) -> int | None:
        return next((by_name[name] for name in names if name in by_name), None)

    spills, scratch_bytes = first_of(_SPILLS), first_of(_SCRATCH_BYTES)
    if scratch_bytes is not None:
        spills = spills or int(scratch_bytes > 0)
    return KernelReport(
        shader.name, use.label, seconds, first_of(_REGISTERS), spills, first_of(_OCCUPANCY), statistics, listing
    )
