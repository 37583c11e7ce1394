"""Messages and progress, on standard error. Text is never read as markup."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from vkdelegate.shaders import toolchain

messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        messages.print(f"warning: {record.getMessage()}")


def show_warnings() -> None:
    log = logging.getLogger("vkdelegate")
    log.handlers, log.propagate = [_Warnings(logging.WARNING)], False


def print_json(report: Any) -> None:
    print(json.dumps(report, indent=2))


@contextmanager
def progress() -> Iterator[toolchain.Progress]:
    """A live bar on a terminal, and otherwise one line for each stage. A total of 0 means that it is unknown."""
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=messages, transient=True, disable=not messages.is_terminal) as bar:
        task, stages = bar.add_task("Loading", total=None), set()

        def update(stage: str, done: int, total: int) -> None:
            bar.update(task, description=stage, completed=done, total=total or None)
            if not messages.is_terminal and stage not in stages:
                stages.add(stage)
                messages.print(f"{stage}...")

        yield update
