"""`doctor`."""

from collections.abc import Iterator
from typing import Any

import typer

from vkdelegate.runtime.options import Options
from vkdelegate.serialization.target import FEATURES, LIMITS
from vkdelegate.tools import console
from vkdelegate.tools.commands import common
from vkdelegate.tools.diagnosis import diagnose


def doctor(
    device: common.Device = None,
    profile: common.Profile = None,
    compiler: common.Compiler = None,
    as_json: common.Json = False,
) -> None:
    """Check the loader, devices, compilers and cache, and run a self-test. The JSON is also a target file."""
    report = diagnose(Options(device, profile, compiler))
    if as_json:
        console.print_json(report)
    else:
        console.say(*_lines(report))
    raise typer.Exit(int(report["self_test"] != "passed"))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield f"vkdelegate {report['vkdelegate']} on {report['machine']}"
    yield f"Loader: {'Vulkan ' + report['loader'] if report['loader'] else 'none'}"
    for number, item in enumerate(report["devices"]):
        target = item["target"]
        chosen = ", in use" if item["name"] == report["device"] else ""
        yield f"Device {number}: {item['name']} ({item['kind']}, Vulkan {item['vulkan']}{chosen})"
        yield f"  driver: {item['driver'] or 'not named'}; kernels for the family '{target['family']}'"
        yield f"  has: {', '.join(target['features']) or 'no optional feature'}"
        yield f"  lacks: {', '.join(name for name in FEATURES if name not in target['features']) or 'nothing'}"
        yield f"  {target['subgroup_size']:>13,} threads in a subgroup"
        yield from (f"  {target[name]:>13,} {unit}" for name, unit in LIMITS.items())
    if not report["devices"]:
        yield "Devices: none"
    for item in report["compilers"]:
        state = "does not work" if not item["works"] else "in use" if item["is_used"] else "works"
        yield f"Compiler: {item['path']} ({state}{'; lacks ' * bool(item['lacks'])}{', '.join(item['lacks'])})"
    if not report["compilers"]:
        yield "Compilers: none"
    cache = report["cache"]
    yield f"Cache: {cache['folder']} ({cache['bytes'] / 1e6:.1f} of {cache['limit_bytes'] / 1e6:.0f} MB)"
    yield f"Self-test: {report['self_test']}"
    yield from (f"\nTo fix: {problem}" for problem in report["problems"])
