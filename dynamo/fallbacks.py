"""Gathers what stays with PyTorch during one call of a compiled model, and names it all in one warning."""

import inspect
import logging
import re
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from torch import fx
from torch._dynamo import eval_frame, utils

_log = logging.getLogger("vkdelegate")
_MOST_NAMED = 12


class _Fallback(NamedTuple):
    what: str
    place: str
    why: str


_lock = threading.RLock()
_waiting: list[_Fallback] = []
_told: set[_Fallback] = set()
_abandoned_before = Counter(utils.counters["unimplemented"])


def note(what: str, node: fx.Node, why: str) -> None:
    lines = re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")
    with _lock:
        _waiting.append(_Fallback(what, _place(*lines[-1]) if lines else "", why))
    warn_after_this_call()


def warn_after_this_call() -> None:
    """Dynamo compiles a model graph by graph while it runs, and has no public hook for the end of that."""
    frame, outermost = inspect.currentframe(), None
    while frame := frame and frame.f_back:
        if frame.f_globals is vars(eval_frame) and isinstance(cleanups := frame.f_locals.get("cleanups"), list):
            outermost = cleanups
    if outermost is None:
        _warn()
    elif _warn not in outermost:
        outermost.append(_warn)


def forget() -> None:
    with _lock:
        _told.clear()
        _newly_abandoned()


def _place(file: str, line: object) -> str:
    return f" at {Path(file).name}:{line}"


def _newly_abandoned() -> list[str]:
    """Why Dynamo has given up whole functions, as it does for a break inside a loop."""
    now = utils.counters["unimplemented"]
    new = list(now - _abandoned_before)
    _abandoned_before.clear()
    _abandoned_before.update(now)
    return new


def _graph_breaks() -> Iterator[_Fallback]:
    for item in utils.graph_break_reasons:
        place = _place(item.user_stack[-1].filename, item.user_stack[-1].lineno) if item.user_stack else ""
        yield _Fallback("a graph break", place, _summary(item.reason))
    for reason in _newly_abandoned():
        yield _Fallback("a whole function with a graph break", "", _summary(reason))


def _summary(reason: str) -> str:
    """Of Dynamo's page of text: a title, an explanation, and then hints."""
    title, *lines = (line.strip() for line in reason.strip().split("\n"))
    explanations = (line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: "))
    return next(explanations, title).partition(". ")[0].rstrip(".")


def _warn() -> None:
    with _lock:
        new = [item for item in (*_graph_breaks(), *_waiting) if item not in _told]
        _waiting.clear()
        _told.update(new)
    # An operator that many lines use is named once.
    named = [f"{x.what}{x.place} ({x.why})" for x in {(item.what, item.why): item for item in new}.values()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"and {len(named) - _MOST_NAMED} more"]
    if named:
        _log.warning("Parts of the model run in PyTorch on the CPU: %s", "; ".join(named))
