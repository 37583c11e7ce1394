"""The glslang inside slangpy, which the [compiler] extra installs. It is a library, so a shader costs no process."""

import ctypes
import importlib.util
from functools import cache
from pathlib import Path
from typing import Any

NAME = "slang-glslang"

_Sink = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
_COMPUTE_STAGE = 6


class _Request(ctypes.Structure):
    """The argument of `glslang_compile_1_1`. Zeros ask for SPIR-V, with no optimizing and no debug information."""

    _fields_ = (
        ("size", ctypes.c_size_t),
        ("path", ctypes.c_char_p),
        ("source_begin", ctypes.c_void_p),
        ("source_end", ctypes.c_void_p),
        ("on_message", _Sink),
        ("message_context", ctypes.c_void_p),
        ("on_output", _Sink),
        ("output_context", ctypes.c_void_p),
        ("stage", ctypes.c_int),
        ("action", ctypes.c_uint),
        ("optimization", ctypes.c_uint),
        ("debug_information", ctypes.c_uint),
        ("environment", ctypes.c_char_p),
        ("spirv_version", ctypes.c_int * 3),
    )


def installed_libraries() -> list[Path]:
    """Found without importing slangpy, which would load its whole renderer."""
    spec = importlib.util.find_spec("slangpy")
    return [
        path for folder in (spec and spec.submodule_search_locations) or () for path in Path(folder).glob(f"*{NAME}*")
    ]


@cache
def _entry_point(library: str) -> Any:
    return ctypes.CDLL(library).glslang_compile_1_1


def compile_source(library: str, source: str) -> tuple[bytes | None, str]:
    """The SPIR-V, or None if the source was rejected, and the messages."""
    text, output, messages = ctypes.create_string_buffer(source.encode()), bytearray(), bytearray()

    def sink(collected: bytearray) -> Any:
        return _Sink(lambda data, size, _: collected.extend(ctypes.string_at(data, size)))

    request = _Request(
        size=ctypes.sizeof(_Request),
        path=b"shader.comp",
        source_begin=ctypes.addressof(text),
        source_end=ctypes.addressof(text) + len(text.value),
        on_message=sink(messages),
        on_output=sink(output),
        stage=_COMPUTE_STAGE,
        environment=b"vk1.1",
        spirv_version=(1, 3, 0),
    )
    has_failed = _entry_point(library)(ctypes.byref(request))
    return None if has_failed else bytes(output), messages.decode(errors="replace")
