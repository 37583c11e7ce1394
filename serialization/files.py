"""Atomic writes, checksums, and files that are mapped into memory."""

import contextlib
import hashlib
import mmap
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vkdelegate.serialization.errors import FormatError

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` only if the block succeeds."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def digest(*parts: str | bytes | memoryview) -> str:
    """A name for `parts` that no other sequence of parts has."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()


def with_checksum(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()


def without_checksum(stored: bytes | memoryview) -> memoryview | None:
    """What `with_checksum` was given, or None if it has changed since."""
    data = memoryview(stored)[:-_CHECKSUM_BYTES]
    return data if hashlib.sha256(data).digest() == stored[-_CHECKSUM_BYTES:] else None


def map_file(path: str | os.PathLike[str]) -> memoryview:
    try:
        with open(path, "rb") as file:
            if not os.fstat(file.fileno()).st_size:
                return memoryview(b"")
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error


def drop_pages(part: memoryview) -> None:
    """Stop counting a part of a mapped file as this process's memory. It is read again if it is needed."""
    if isinstance(part.obj, mmap.mmap) and part.readonly and len(part) >= mmap.PAGESIZE:
        start = np.frombuffer(part, np.uint8).ctypes.data - np.frombuffer(part.obj, np.uint8).ctypes.data
        part.obj.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, len(part))
