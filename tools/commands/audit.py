"""`audit`."""

import os
from dataclasses import asdict
from typing import Annotated

import typer

from vkdelegate.runtime.checks.verdicts import known_faults
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.adapter import pick_adapter
from vkdelegate.runtime.vulkan.device import Device
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.tools import console
from vkdelegate.tools.auditing import KernelReport, audit_shader, plans_of, shaders_of
from vkdelegate.tools.commands import common

_NO_DRIVER_CACHE = {"MESA_SHADER_CACHE_DISABLE": "true", "__GL_SHADER_DISK_CACHE": "0"}


def audit(
    model: common.Model,
    listings: Annotated[bool, typer.Option("--listings", help="Add the driver's code for each kernel.")] = False,
    data: common.Data = None,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    storage: common.Storage = None,
    as_json: common.Json = False,
) -> None:
    """Build every pipeline, run nothing, and show each kernel's compile time, registers, spills and occupancy."""
    os.environ.update(_NO_DRIVER_CACHE)
    file, adapter = ProgramFile(model, data), pick_adapter(device)
    with console.progress() as progress:
        options = Options(device, profile, compiler, storage, progress=progress)
        target = options.restrict(adapter.target.without(*known_faults(adapter) or ()))
        uses = shaders_of(list(plans_of(file, adapter.name, target, options)), target)
        opened, kernels = Device(adapter, with_statistics=True), list[KernelReport]()
        for shader, use in uses.items():
            progress("Building pipelines", len(kernels), len(uses))
            kernels.append(audit_shader(opened, shader, use, listings))
    if as_json:
        console.print_json(
            {"device": adapter.name, "driver": adapter.driver_name, "kernels": list(map(asdict, kernels))}
        )
        return
    console.say(*(f"{kernel.name} for {kernel.label}\n{kernel.listing}" for kernel in kernels if kernel.listing))
    console.print_table(
        ("Seconds", "Registers", "Spills", "Occupancy", "Kernel", "First use"),
        ((k.compile_seconds, k.registers, k.spills, k.occupancy, k.name, k.label) for k in kernels),
    )
    counted = [kernel.spills for kernel in kernels if kernel.spills is not None]
    verdict = f"{sum(map(bool, counted))} spill" if counted else "The driver does not say which spill"
    seconds = sum(kernel.compile_seconds for kernel in kernels)
    console.say(f"{len(kernels)} kernels took {seconds:.1f} s to build on {adapter.name}. {verdict}")
