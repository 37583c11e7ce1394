"""Adds the request of special_floats.glsl to a compiled shader. Numbers are those of the SPIR-V specification."""

import numpy as np

from vkdelegate.serialization.errors import damaged

_HEADER_WORDS = 5
_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_PRESERVE_CAPABILITY, _PRESERVE_MODE = 4466, 4461
_NAME = np.frombuffer(b"SPV_KHR_float_controls\0\0", "<u4").tolist()


def _instruction(operation: int, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | operation, *operands]


def preserving_special_floats(spirv: bytes) -> bytes:
    """A module lists its capabilities, then its extensions, and later its entry point and that one's modes."""
    words = np.frombuffer(spirv, "<u4", len(spirv) // 4)
    at = capabilities_end = _HEADER_WORDS
    while at + 2 < len(words) and (length := int(words[at]) >> 16):
        operation, end = words[at] & 0xFFFF, at + length
        if operation == _CAPABILITY:
            if words[at + 1] == _PRESERVE_CAPABILITY:
                return spirv
            capabilities_end = end
        elif operation == _ENTRY_POINT:
            request = _instruction(_CAPABILITY, _PRESERVE_CAPABILITY) + _instruction(_EXTENSION, *_NAME)
            mode = _instruction(_EXECUTION_MODE, int(words[at + 2]), _PRESERVE_MODE, 32)
            parts = words[:capabilities_end], request, words[capabilities_end:end], mode, words[end:]
            return b"".join(np.asarray(part, "<u4").tobytes() for part in parts)
        at = end
    raise damaged("a stored shader has no entry point")
