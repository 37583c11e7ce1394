"""The `compile_options` of ExecuTorch's own Vulkan partitioner."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vkdelegate.backend.settings import Settings
from vkdelegate.serialization.errors import InputError

# These steer that backend's textures, memory and gaps, of which this one has none to steer.
WITHOUT_EFFECT = (
    "alias_buffer_mutations",
    "buffer_limit",
    "downcast_64_bit",
    "memory_layout_override",
    "require_dynamic_shapes",
    "skip_bool_tensors",
    "skip_memory_planning",
    "skip_tag_memory_metadata",
    "small_texture_limits",
    "storage_type_override",
    "texture_limits",
    "texture_limits_x",
    "texture_limits_y",
    "texture_limits_z",
)
_EXTERNAL = "external_constants_max_data_bytes"


def with_compile_options(settings: Settings, options: Mapping[str, Any] | None, is_precision_given: bool) -> Settings:
    if not isinstance(options, Mapping | None):
        raise InputError(f"compile_options must be a dictionary, but is {options!r}. Pass other arguments by name")
    options, known = options or {}, ("force_fp16", _EXTERNAL, *WITHOUT_EFFECT)
    if unknown := [key for key in options if key not in known]:
        raise InputError(f"compile_options has no key {unknown[0]!r}. It has: {', '.join(known)}")
    if options.get("force_fp16"):
        if is_precision_given and settings.precision == "fp32":
            raise InputError("force_fp16 contradicts precision='fp32'. Leave one of them out")
        settings = settings if is_precision_given else replace(settings, precision="fp16")
    limit = options.get(_EXTERNAL)
    if limit is not None and (type(limit) is not int or limit <= 0):
        raise InputError(f"{_EXTERNAL} must be a positive integer, but is {limit!r}")
    return replace(settings, external_file_bytes=limit)
