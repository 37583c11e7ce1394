"""The winners of `vkdelegate tune`: for each device, the variant for each kind of kernel."""

import json
from collections.abc import Mapping

from vkdelegate.serialization.errors import FormatError, damaged

TUNING_VERSION = 1
APPENDIX_ENTRY = "tuning"

Winners = Mapping[str, str]  # from a kernel's signature to its variant


def encode_tuning(by_device: Mapping[str, Winners]) -> bytes:
    return json.dumps({"version": TUNING_VERSION, "devices": by_device}, sort_keys=True).encode()


def decode_tuning(data: bytes | None) -> dict[str, Winners]:
    if data is None:
        return {}
    try:
        stored = json.loads(data)
        if stored["version"] > TUNING_VERSION:
            raise FormatError(f"the tuning has format version {stored['version']}. Upgrade vkdelegate")
        return {device: dict(winners) for device, winners in stored["devices"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged("its tuning cannot be read") from error
