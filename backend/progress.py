"""Carries an export's progress out through ExecuTorch, which calls the partitioner and the backend."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from vkdelegate.shaders.toolchain import Progress

_QUIET_SECONDS = 10.0
_Item = TypeVar("_Item")
_listener: ContextVar[Progress | None] = ContextVar("progress", default=None)


@contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    token = _listener.set(progress)
    try:
        yield
    finally:
        _listener.reset(token)


def report(stage: str, done: int = 0, total: int = 0) -> None:
    """A total of 0 means that it is unknown."""
    if listener := _listener.get():
        listener(stage, done, total)


def counted(stage: str, items: Sequence[_Item]) -> Iterator[_Item]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item


class SlowExportPrinter:
    """Says nothing of a quick export. Of a long one it prints each stage, and now and then how far that has come."""

    def __init__(self) -> None:
        self._start = self._printed_at = time.monotonic()
        self._stage = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        now = time.monotonic()
        is_due = stage != self._stage or now - self._printed_at >= _QUIET_SECONDS
        if is_due and now - self._start >= _QUIET_SECONDS:
            self._stage, self._printed_at = stage, now
            count = f", {done} of {total}" if total else ""
            print(f"vkdelegate: {stage}{count} ({now - self._start:.0f} s)", file=sys.stderr)
