"""Reads a .ptd, the file in which ExecuTorch keeps weights apart from their program."""

import os

from vkdelegate.serialization.errors import FormatError, damaged
from vkdelegate.serialization.files import map_file
from vkdelegate.serialization.tables import Table, span, unpack

_SEGMENT_BASE_POSITION = 32


def read_ptd(path: str | os.PathLike[str]) -> dict[str, memoryview]:
    data = map_file(path)
    if bytes(data[4:6]) != b"FT" or bytes(data[8:10]) != b"FH":
        raise FormatError(f"{path} is not a .ptd file of ExecuTorch's weights")
    try:
        root, base = Table(data), unpack(data, _SEGMENT_BASE_POSITION, "Q")
        segments = [span(data, base + segment.scalar(0, "Q"), segment.scalar(1, "Q")) for segment in root.tables(1)]
        return {item.string(0): segments[item.scalar(1, "I")] for item in root.tables(2)}
    except (FormatError, LookupError) as error:
        raise FormatError(f"{path}: {damaged('it refers to a missing part')}") from error
