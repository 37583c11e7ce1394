"""Atomic writes, checksums, and files that are mapped into memory."""

import contextlib
import hashlib
import mmap
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vkdelegate.serialization.errors import FormatError, ToolchainError

_CHECKSUM_BYTES = hashlib.sha256().digest_size


class NoTemporaryFolderError(ToolchainError):
    pass


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a file whose contents reach `path` only if the block succeeds.

    A link is followed, a file that is replaced keeps its permissions, and a pipe or a device is written to.
    Windows renames only while neither file is mapped.
    """
    if path.exists() and not path.is_file():
        with temporary_folder() as folder, Path(folder, "whole").open("w+b") as whole:
            yield whole
            whole.seek(0)
            with path.open("wb") as stream:
                shutil.copyfileobj(whole, stream)
        return
    path = Path(os.path.realpath(path))
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("wb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="vkdelegate-")
    except OSError as error:
        raise NoTemporaryFolderError(
            f"cannot make a temporary folder: {error.strerror}. Set TMPDIR to a folder that can be written"
        ) from error


def destination_problem(path: Path, sources: Iterable[str | os.PathLike[str]] = ()) -> str | None:
    """Why `path` should not be written, to be asked before the work. `sources` are the files that the work reads."""
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        return f"cannot write {path}: name a file in a folder that exists"
    if os.path.isfile(path) and any(os.path.isfile(source) and path.samefile(source) for source in sources):
        return f"writing {path} would destroy a file that is being read. Name another"
    return None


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


def check_still_mapped(part: memoryview) -> None:
    """Reading a mapped file past its present end kills the process."""
    if isinstance(part.obj, mmap.mmap) and part.obj.size() < len(part.obj):
        raise FormatError("the model's file was overwritten after it was loaded. Load it again")


def drop_pages(part: memoryview) -> None:
    """Stop counting a part of a mapped file as this process's memory. It is read again if it is needed."""
    can_advise = hasattr(mmap, "MADV_DONTNEED")  # Windows cannot
    if can_advise and isinstance(part.obj, mmap.mmap) and part.readonly and len(part) >= mmap.PAGESIZE:
        start = np.frombuffer(part, np.uint8).ctypes.data - np.frombuffer(part.obj, np.uint8).ctypes.data
        part.obj.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, len(part))
