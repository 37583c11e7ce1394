"""The on-disk cache. Whatever is wrong with it only costs time."""

import contextlib
import os
import re
import threading
from pathlib import Path

import platformdirs

from vkdelegate.serialization.errors import InputError
from vkdelegate.serialization.files import atomic_write, with_checksum, without_checksum

KINDS = ("bridge", "checks", "pipelines", "plans", "probes", "roofline", "spirv", "tuning")

_DEFAULT_MEGABYTES = 1024
_OUR_NAME = re.compile(r"[0-9a-f]{64}|\.[0-9a-f]{64}\.[0-9a-f]{32}")  # an entry, or one whose writer was killed
_lock = threading.Lock()
_room: dict[tuple[Path, int], int] = {}  # bytes that this process may write before it measures a folder again


def cache_folder() -> Path:
    return Path(os.environ.get("VKDELEGATE_CACHE") or platformdirs.user_cache_dir("vkdelegate"))


def cache_limit() -> int:
    megabytes = os.environ.get("VKDELEGATE_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        return int(float(megabytes) * 1e6)
    except (ValueError, OverflowError) as error:
        raise InputError(f"VKDELEGATE_CACHE_MB must be a number of megabytes, but is '{megabytes}'") from error


def cache_entries() -> dict[Path, os.stat_result]:
    entries = {}
    for kind in KINDS:
        with contextlib.suppress(OSError):
            for path in (cache_folder() / kind).iterdir():
                if _OUR_NAME.fullmatch(path.name):
                    with contextlib.suppress(OSError):
                        entries[path] = path.stat()
    return entries


def read_cache(kind: str, key: str) -> bytes | None:
    """The stored entry. One that is unreadable or damaged counts as missing."""
    path, payload = cache_folder() / kind / key, None
    with contextlib.suppress(OSError):
        payload = without_checksum(path.read_bytes())
        os.utime(path)
    return None if payload is None else bytes(payload)


def write_cache(kind: str, key: str, payload: bytes) -> None:
    """Store an entry if the disk allows it, and remove the least recently used ones if the cache is full."""
    assert kind in KINDS
    folder, stored, bound = cache_folder() / kind, with_checksum(payload), (cache_folder(), cache_limit())
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_write(folder / key) as file:
            file.write(stored)
        with _lock:
            _room[bound] = _room.get(bound, 0) - len(stored)
            if _room[bound] < 0:
                _room[bound] = _trim(bound[1])


def _trim(limit: int) -> int:
    """Leave at least a tenth of `limit` free, and say how much to write before looking again."""
    entries = cache_entries()
    used = sum(status.st_size for status in entries.values())
    for path in sorted(entries, key=lambda path: entries[path].st_mtime):
        if used <= limit - limit // 10:
            break
        path.unlink(missing_ok=True)
        used -= entries[path].st_size
    return limit // 10
