"""Atomic writes, and the on-disk cache that is built on them."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import platformdirs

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


def digest(*parts: str | bytes) -> str:
    """A name for `parts` that no other sequence of parts has."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return hasher.hexdigest()


def cache_folder() -> Path:
    return Path(os.environ.get("VKDELEGATE_CACHE") or platformdirs.user_cache_dir("vkdelegate"))


def read_cache(kind: str, key: str) -> bytes | None:
    """The stored entry. One that is unreadable or damaged counts as missing."""
    try:
        stored = (cache_folder() / kind / key).read_bytes()
    except OSError:
        return None
    checksum, payload = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return payload if hashlib.sha256(payload).digest() == checksum else None


def write_cache(kind: str, key: str, payload: bytes) -> None:
    """Store an entry if the disk allows it; a cache that cannot be written only costs time."""
    folder = cache_folder() / kind
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / key) as file:
            file.write(hashlib.sha256(payload).digest() + payload)
