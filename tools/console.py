"""Reports on standard output, and messages and progress on standard error. Text is never read as markup."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

from vkdelegate.shaders import toolchain

# Control characters other than tab and newline, those that reverse the direction of text, and lone surrogates.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
messages = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(f"warning: {record.getMessage()}")


def show_warnings() -> None:
    log = logging.getLogger("vkdelegate")
    log.handlers, log.propagate = [_Warnings(logging.WARNING)], False


def printable(text: str) -> str:
    """Names come from files, and must not be able to drive the terminal."""
    return _CONTROLS.sub("?", text)


def tell(message: str) -> None:
    messages.print(printable(message))


def say(*lines: str) -> None:
    print(printable("\n".join(lines)))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers go to the right, and None is left blank."""
    listed = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, column in enumerate(columns):
        is_number = any(isinstance(row[number], int | float) for row in listed)
        table.add_column(column, justify="right" if is_number else "left", overflow="fold")
    for row in listed:
        table.add_row(*map(_cell, row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 1000).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else printable(str(value))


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
