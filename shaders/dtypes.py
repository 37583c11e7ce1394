"""How each dtype is stored and computed in GLSL.

Buffers are read as 32-bit words and decoded, so that reading a narrow type needs no device feature. 64-bit
integers are computed as pairs of words, by `templates/long.glsl`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vkdelegate.serialization.dtypes import BITS


@dataclass(frozen=True)
class GlslType:
    compute: str
    decode: str  # from `word` (a uvec2 for 64-bit types), in which the element is number `part`
    encode: str  # to its bits
    narrow: str = "{0}"  # brings a value of the compute type into the dtype's range
    feature: str | None = None


def _small_integer(compute: str, bits: int) -> GlslType:
    return GlslType(
        compute,
        f"bitfieldExtract({compute}({{word}}), {{part}} * {bits}, {bits})",
        f"(uint({{0}}) & {(1 << bits) - 1}u)",
        f"bitfieldExtract({{0}}, 0, {bits})",
    )


GLSL_TYPES = {
    "bool": GlslType("bool", "bitfieldExtract({word}, {part} * 8, 8) != 0u", "uint({0})"),
    "int4": _small_integer("int", 4),
    "uint8": _small_integer("uint", 8),
    "int8": _small_integer("int", 8),
    "uint16": _small_integer("uint", 16),
    "int16": _small_integer("int", 16),
    "uint32": GlslType("uint", "{word}", "{0}"),
    "int32": GlslType("int", "int({word})", "uint({0})"),
    "uint64": GlslType("uvec2", "{word}", "{0}"),
    "int64": GlslType("ivec2", "ivec2({word})", "uvec2({0})"),
    "float16": GlslType("float", "unpackHalf2x16({word})[{part}]", "pack_halves({0}, 0.0)", "round_to_half({0})"),
    "bfloat16": GlslType(
        "float",
        "uintBitsToFloat(({word} >> ({part} * 16)) << 16)",
        "(floatBitsToUint(round_to_bfloat({0})) >> 16)",
        "round_to_bfloat({0})",
    ),
    "float32": GlslType("float", "uintBitsToFloat({word})", "floatBitsToUint({0})"),
    "float64": GlslType("double", "packDouble2x32({word})", "unpackDouble2x32({0})", feature="float64"),
}


def pack_words(dtype: str, values: Sequence[str]) -> list[str]:
    """The 32-bit words that hold consecutive elements."""
    size = BITS[dtype]
    if dtype == "float16":
        return [f"pack_halves({low}, {high})" for low, high in zip(values[::2], values[1::2])]
    encoded = [GLSL_TYPES[dtype].encode.format(value) for value in values]
    if size == 64:
        return [f"{bits}.{half}" for bits in encoded for half in "xy"]
    groups = [encoded[start : start + 32 // size] for start in range(0, len(encoded), 32 // size)]
    return [" | ".join(f"{bits} << {n * size}" if n else bits for n, bits in enumerate(group)) for group in groups]


def literal(value: bool | int | float, dtype: str) -> str:
    compute = GLSL_TYPES[dtype].compute
    if compute == "bool":
        return "true" if value else "false"
    if compute == "double":
        low, high = np.array([value], np.float64).view(np.uint32)
        return f"packDouble2x32(uvec2({low}u, {high}u))"
    if compute == "float":
        with np.errstate(over="ignore"):
            single = np.float32(value)
        is_plain = math.isfinite(single) and (single == 0 or abs(single) >= np.finfo(np.float32).tiny)
        return f"({float(single)!r})" if is_plain else f"uintBitsToFloat({single.view(np.uint32)}u)"
    if compute == "int" and abs(value) < 1 << 31:
        return f"({value})"
    high, low = divmod(int(value) % (1 << 64), 1 << 32)
    return f"{compute}({low}u, {high}u)" if BITS[dtype] == 64 else f"{compute}({low}u)"
