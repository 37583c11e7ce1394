"""Finds what this machine has and lacks. Nothing that is missing stops the other checks."""

import os
import platform
import tempfile
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import numpy as np

from vkdelegate.runtime.checks.verdicts import describe_faults, known_faults, trusted_target
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.program import Program
from vkdelegate.runtime.vulkan.adapter import adapters, pick_adapter
from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.serialization.cache import cache_entries, cache_folder, cache_limit
from vkdelegate.serialization.errors import DeviceError, ToolchainError, VkDelegateError
from vkdelegate.serialization.profiles import target_as_json
from vkdelegate.serialization.pte import ProgramFile
from vkdelegate.serialization.systems import how_to_install
from vkdelegate.serialization.target import FEATURES, Target
from vkdelegate.shaders.discovery import NoCompilerError, describe_loss, find_toolchain, installed_compilers

Report = dict[str, Any]

_EVERY_FEATURE = Target(tuple(FEATURES))


def diagnose(options: Options) -> Report:
    report: Report = {
        "vkdelegate": metadata.version("vkdelegate"),
        "machine": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "loader": None,
        "devices": [],
        "device": None,
        "target": None,
        "faulty_features": [],
        "compilers": [],
        "self_test": "not run",
        "problems": [],
    }
    target = _check_devices(report, options)
    _check_compilers(report, options, target)
    _check_cache(report)
    if target:
        _self_test(report, options)
    return report


def _version(number: int) -> str:
    return f"{number >> 22 & 127}.{number >> 12 & 1023}.{number & 4095}"


def _check_devices(report: Report, options: Options) -> Target | None:
    if locked := [path for path in Path("/dev/dri").glob("renderD*") if not os.access(path, os.R_OK | os.W_OK)]:
        report["problems"].append(
            f"this user may not open {locked[0]}. Run `sudo usermod -aG render $USER` and log in again"
        )
    try:
        version = api().ffi.new("uint32_t *")
        api().vkEnumerateInstanceVersion(version)
        report["loader"] = _version(version[0])
        report["devices"] = [
            {
                "name": a.name,
                "kind": a.kind,
                "driver": a.driver_name,
                "vulkan": _version(a.properties.apiVersion),
                "target": vars(a.target),
            }
            for a in adapters()
        ]
        adapter = pick_adapter(options.device)
    except DeviceError as error:
        report["problems"].append(str(error))
        return None
    if all(item.kind == "software" for item in adapters()):
        report["problems"].append(
            "the only device is a software one, which is slow. NVIDIA's GPUs, and Mali with Arm's kernel driver, need "
            f"their maker's Vulkan driver. For others, {how_to_install('driver')}"
        )
    try:
        trusted_target(open_device(adapters().index(adapter)))
    except DeviceError as error:
        report["problems"].append(f"the driver's features could not be checked: {error}")
    if faults := known_faults(adapter) or []:
        report["problems"].append(describe_faults(adapter))
    target = options.restrict(adapter.target.without(*faults))
    report.update(device=adapter.name, target=target_as_json(target), faulty_features=faults)
    return target


def _check_compilers(report: Report, options: Options, target: Target | None) -> None:
    installed, used = [], None
    try:
        installed = installed_compilers(options.compiler)
        used = find_toolchain(target or Target(), options.compiler)
        report["problems"] += filter(None, [describe_loss(used, target or Target())])
    except NoCompilerError as error:
        report["problems"].append(f"only the plans stored in a file can run, which may be slower: {error}")
    except ToolchainError as error:
        report["problems"].append(str(error))
    for item in installed:
        lacks = item.lost_features(_EVERY_FEATURE) if item.works else []
        report["compilers"].append({"path": item.path, "works": item.works, "is_used": item == used, "lacks": lacks})


def _check_cache(report: Report) -> None:
    folder, used = cache_folder(), sum(status.st_size for status in cache_entries().values())
    report["cache"] = {"folder": str(folder), "bytes": used, "limit_bytes": cache_limit()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        report["problems"].append(
            f"the cache cannot be written ({error.strerror}), so every load compiles again. "
            "Set VKDELEGATE_CACHE to a writable folder"
        )


def _self_test(report: Report, options: Options) -> None:
    """The model is `scripts/make_self_test.py`'s. It has a stored plan, so this runs without a compiler too."""
    generator = np.random.default_rng(0)
    table, ids = generator.standard_normal((40, 24), np.float32), generator.integers(0, 40, 19)
    scores = np.exp(table[ids].astype(np.float64) @ table.T / 24)
    try:
        with (
            resources.as_file(resources.files("vkdelegate.tools") / "self_test.pte") as path,
            Program(ProgramFile(path), options) as test,
        ):
            is_right = np.allclose(test.run(table, ids)[0], scores / scores.sum(1, keepdims=True), rtol=1e-4)
        problem = "" if is_right else "the self-test gave wrong numbers. Update the driver, or try `--profile minimum`"
    except VkDelegateError as error:
        problem = f"the self-test could not run: {error}"
    report["self_test"] = "failed" if problem else "passed"
    report["problems"] += filter(None, [problem])
