"""Writes native/src/gpu_tables.inc, so that the native library knows GPUs by the tables that Python has."""

import json
import math
from collections.abc import Iterable
from pathlib import Path

from vkdelegate.serialization import gpu_families
from vkdelegate.serialization.profiles import TARGET_VERSION
from vkdelegate.serialization.target import FEATURES, LIMITS

PATH = Path(__file__).parent.parent / "native/src/gpu_tables.inc"
# In the order of GpuFamily in target.h.
_TRAITS = (
    "subgroup_size",
    "register_tile_threads",
    "compute_units",
    "work_per_submission",
    "rounds_half_to_even",
    "prefers_compute_queue",
)


def _literal(value: object) -> str:
    if isinstance(value, tuple):
        return "{" + ", ".join(map(_literal, value)) + "}"
    return "HUGE_VAL" if value == math.inf else json.dumps(value)


def _array(declaration: str, rows: Iterable[object]) -> str:
    return f"constexpr {declaration}[] = {{\n" + "".join(f"    {_literal(row)},\n" for row in rows) + "};"


def source() -> str:
    families = {name: (name, *(getattr(row, x) for x in _TRAITS)) for name, row in gpu_families.GPU_FAMILIES.items()}
    lines = (
        "// Written by scripts/native_tables.py from the tables in serialization/, which give the reasons.",
        f"constexpr int kTargetVersion = {TARGET_VERSION};",
        f"constexpr uint32_t kDiscreteComputeUnits = {gpu_families.DISCRETE_COMPUTE_UNITS};",
        f"constexpr double kDiscreteWorkPerSubmission = {gpu_families.DISCRETE_WORK_PER_SUBMISSION};",
        _array("const char* kFeatures", FEATURES),
        _array("const char* kLimits", LIMITS),
        _array("Rule<GpuFamily> kFamilyRules", ((rule, families[name]) for rule, name in gpu_families.FAMILY_RULES)),
        _array("Rule<const char*> kFalseClaims", gpu_families.FALSE_CLAIMS),
    )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PATH.write_text(source())
