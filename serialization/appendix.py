"""What vkdelegate adds after the end of an ExecuTorch program, where ExecuTorch does not look."""

from collections.abc import Mapping

from vkdelegate.serialization.errors import damaged
from vkdelegate.serialization.files import digest, with_checksum, without_checksum
from vkdelegate.serialization.tables import schema

APPENDIX_VERSION = 1
_MAGIC = b"\x89VKDA\r\n\x00"


def encode_appendix(program: bytes | memoryview, entries: Mapping[str, bytes]) -> bytes:
    """`program` is the file up to its first segment."""
    items = [{"name": name, "data": data} for name, data in entries.items()]
    record = {"version": APPENDIX_VERSION, "program_digest": digest(program), "entries": items}
    return _MAGIC + with_checksum(schema("appendix").encode(record))


def decode_appendix(program: memoryview, trailing: memoryview) -> dict[str, bytes]:
    """The entries, if `trailing` is an appendix. Files from ExecuTorch's own flow have none."""
    if not trailing or not _MAGIC.startswith(trailing[: len(_MAGIC)]):
        return {}
    verified = without_checksum(trailing[len(_MAGIC) :])
    if verified is None:
        raise damaged("the checksum at its end is wrong")
    root = schema("appendix").decode(verified, APPENDIX_VERSION)
    if root["program_digest"] != digest(program):
        raise damaged("the checksum of its program is wrong")
    return {entry["name"]: entry["data"] for entry in root["entries"]}
