"""`probe`."""

from pathlib import Path
from typing import Annotated

import typer

from vkdelegate.runtime.execution.timing import Timer
from vkdelegate.runtime.options import Options
from vkdelegate.serialization.errors import InputError
from vkdelegate.tools import console
from vkdelegate.tools.commands import common


def probe(
    sections: Annotated[list[str] | None, typer.Argument(help="Such as bandwidth or matmul; by default all.")] = None,
    timer: Annotated[Timer | None, typer.Option(help="The GPU's timestamps, or submit to wait.")] = None,
    roofline: Annotated[Path | None, typer.Option(help="Draw the roofline to a .png, .svg or .pdf file.")] = None,
    quick: common.Quick = False,
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    as_json: common.Json = False,
) -> None:
    """Measure the device's overheads, bandwidth, arithmetic and tiles. It exits with 1 if a result is wrong."""
    from vkdelegate.tools.probes import SECTIONS
    from vkdelegate.tools.probes.rig import Rig
    from vkdelegate.tools.probes.roofline import check_image_path, draw, remember

    if unknown := [name for name in sections or () if name not in SECTIONS]:
        raise InputError(f"there is no section '{unknown[0]}'. There are: {', '.join(SECTIONS)}")
    if roofline:
        check_image_path(roofline)
    wanted = {*(sections or SECTIONS), *(("bandwidth", "arithmetic") if roofline else ())}
    rig, results = Rig(Options(device, profile, compiler), quick, timer), {}
    with console.progress() as progress:
        for number, name in enumerate(name for name in SECTIONS if name in wanted):
            progress(f"Probing {name}", number, len(wanted))
            results[name] = list(SECTIONS[name](rig))
    if wanted >= {"bandwidth", "arithmetic"}:
        measured = remember(rig, results["bandwidth"], results["arithmetic"])
        if roofline:
            draw(measured, rig.device.adapter.name, roofline)
    rows = [(name, item) for name, items in results.items() for item in items]
    if as_json:
        measurements = [{"section": name, **vars(item)} for name, item in rows]
        console.print_json({"device": rig.device.adapter.name, "measurements": measurements})
    else:
        console.say(rig.device.adapter.name)
        console.print_table(
            ("Section", "us", "Rate", "Unit", "Check", "Measurement"),
            ((name, m.microseconds, m.rate, m.unit, "PASSED" if m.is_right else "FAILED", m.name) for name, m in rows),
        )
    raise typer.Exit(int(not all(item.is_right for _, item in rows)))
