"""Named targets, and the target files that `vkdelegate doctor --json` writes."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from vkdelegate.serialization.errors import FormatError, InputError
from vkdelegate.serialization.gpu_families import DISCRETE_COMPUTE_UNITS, GPU_FAMILIES
from vkdelegate.serialization.graph import MAX_ELEMENTS
from vkdelegate.serialization.plan import BINDING_ALIGNMENT
from vkdelegate.serialization.target import FAST_DOTS, FEATURES, LIMITS, Target

TargetName = str | os.PathLike[str]

TARGET_VERSION = 2
BASELINE = "minimum"  # the profile that every file with stored plans has one for
_MAX_FILE_BYTES = 1 << 20
_NARROW_STORAGE = ("storage8", "storage16")
_DESKTOP_FEATURES = (*_NARROW_STORAGE, "float16", "special_floats", "subgroups", "integer_dot")


def _profile(family: str, **fields: Any) -> Target:
    traits = GPU_FAMILIES[family]
    known = {name: getattr(traits, name) for name in ("compute_units", "register_tile_threads", "rounds_half_to_even")}
    return Target(family=family, **known | fields)


def _desktop(family: str, has_matrix_units: bool = False, **fields: Any) -> Target:
    usual = {
        "features": (*_DESKTOP_FEATURES, *["cooperative_matrix"] * has_matrix_units),
        "matrix_shape": (16, 16, 16) if has_matrix_units else (),
        "max_invocations": 1024,
        "max_shared_bytes": 32 << 10,
        "max_buffer_range": 1 << 30,
        "max_bindings": 24,
        "max_image_extent": 2048,
        "subgroup_size": GPU_FAMILIES[family].subgroup_size,
    }
    return _profile(family, **usual | fields)


# Each holds what its whole family is reported to have. An unknown limit, or one that varies, is set low.
PROFILES = {
    "minimum": Target(),
    "raspberry-pi-5": _profile(
        "videocore",
        features=(*_NARROW_STORAGE, "subgroups"),
        max_invocations=256,
        max_buffer_range=1 << 30,
        subgroup_size=16,
    ),
    "mali-valhall": _profile(
        "mali",
        features=(*_NARROW_STORAGE, "float16", "subgroups"),
        max_invocations=256,
        max_shared_bytes=32 << 10,
        max_buffer_range=256 << 20,
        max_bindings=24,
        subgroup_size=16,
    ),
    "adreno": _profile("adreno", features=("float16",), max_invocations=256),
    "moltenvk": _profile(
        "metal",
        features=(*_NARROW_STORAGE, "float16"),
        max_invocations=512,
        max_shared_bytes=32 << 10,
        max_buffer_range=256 << 20,
        max_bindings=24,
    ),
    "intel-xe": _desktop("intel"),
    "intel-xe2": _desktop("intel-xe2", has_matrix_units=True, matrix_shape=(8, 16, 16)),
    "amd-rdna2": _desktop("amd"),
    "amd-rdna3": _desktop("amd", has_matrix_units=True),
    "nvidia": _desktop(
        "nvidia", has_matrix_units=True, max_shared_bytes=48 << 10, compute_units=DISCRETE_COMPUTE_UNITS
    ),
}
# For an app, which does not know its GPU in advance. Any other GPU takes the best of their plans that fits it.
TARGET_SETS: dict[str, Sequence[TargetName]] = {
    "android": ("mali-valhall", "adreno"),
    "desktop": ("nvidia", "amd-rdna2", "amd-rdna3", "intel-xe", "intel-xe2", "moltenvk"),
}


def target_as_json(target: Target) -> dict[str, Any]:
    return {"version": TARGET_VERSION, **asdict(target)}


def labelled(names: Iterable[TargetName]) -> dict[str, TargetName]:
    """With each set replaced by its profiles. A file goes by its stem."""
    labels: dict[str, TargetName] = {}
    for name in [member for given in names for member in TARGET_SETS.get(str(given), [given])]:
        label = Path(name).stem
        while find_target(labels.get(label, name)) != find_target(name):
            label += "'"
        labels[label] = name
    return labels


def named_targets(names: Iterable[TargetName]) -> dict[str, Target]:
    return {label: find_target(name) for label, name in labelled(names).items()}


def find_target(name: TargetName) -> Target:
    """A profile by its name, or the `target` of a JSON file."""
    return PROFILES[str(name)] if name in PROFILES else _read_target_file(name)[0]


def device_of(name: TargetName) -> str:
    """The name of the device that a target file describes, or nothing."""
    return "" if name in PROFILES else _read_target_file(name)[1]


def _read_target_file(name: TargetName) -> tuple[Target, str]:
    try:
        with Path(name).open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"'{name}' is neither a profile ({', '.join(PROFILES)}) nor a readable target file: {error.strerror}"
        ) from error
    try:
        if len(text) > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES:,} bytes")
        report = json.loads(text)
        return target_from_json(report), str(report.get("device") or "")
    except (ValueError, RecursionError) as error:
        raise FormatError(
            f"{name} is not a usable target file: {error}. Write one on the device with `vkdelegate doctor --json`"
        ) from error


def target_from_json(report: Any) -> Target:
    if not isinstance(report, dict) or not isinstance(report.get("target"), dict):
        raise ValueError("it has no 'target', as when the machine that wrote it had no Vulkan device")
    fields, defaults = dict(report["target"]), vars(Target())
    version = fields.pop("version", TARGET_VERSION)
    if type(version) is not int or version < 1:
        raise ValueError(f"'version' must be a number such as {TARGET_VERSION}, but is {json.dumps(version)}")
    if version > TARGET_VERSION:
        raise ValueError(f"its version is {version!r}, and this vkdelegate reads {TARGET_VERSION}; upgrade vkdelegate")
    for key, value in fields.items():
        if key not in defaults:
            raise ValueError(f"'{key}' is not one of {', '.join(defaults)}")
        fields[key] = value = tuple(value) if isinstance(value, list) else value
        if type(value) is not type(defaults[key]):
            raise ValueError(f"'{key}' must be like {json.dumps(defaults[key])}")
    target = Target(**fields)
    if "family" not in fields:
        target = replace(target, family=_family_in_version_1(target))
    for name, choices in (("family", GPU_FAMILIES), ("fast_dot", FAST_DOTS)):
        if getattr(target, name) not in choices:
            raise ValueError(f"'{name}' must be one of {', '.join(choices)}")
    if unknown := [name for name in target.features if str(name) not in FEATURES]:
        raise ValueError(f"the feature {unknown[0]!r} is not one of {', '.join(FEATURES)}")
    if low := [name for name in (*LIMITS, "subgroup_size", "compute_units") if getattr(target, name) < 1]:
        raise ValueError(f"'{low[0]}' must be at least 1")
    if target.max_allocation < BINDING_ALIGNMENT:
        raise ValueError(f"'max_allocation' must be at least {BINDING_ALIGNMENT}")
    if target.subgroup_size.bit_count() != 1:
        raise ValueError("'subgroup_size' must be a power of two")
    has_shape = len(target.matrix_shape) == 3 and all(size in (8, 16) for size in target.matrix_shape)
    if "cooperative_matrix" in target.features and not has_shape:
        raise ValueError("'matrix_shape' must be three sizes, each 8 or 16")
    return replace(target.without(), max_buffer_range=min(target.max_buffer_range, MAX_ELEMENTS))


def _family_in_version_1(target: Target) -> str:
    """It did not name one, but held what the families then differed in."""
    if target.register_tile_threads == GPU_FAMILIES["mali"].register_tile_threads:
        return "mali"
    if target.register_tile_threads:
        return "videocore" if target.subgroup_size == 16 else "adreno"
    return "nvidia" if target.rounds_half_to_even else "unknown"
