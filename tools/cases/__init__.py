"""The cases of `vkdelegate ops`. Each file here is found by itself, and defines `cases(large)`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

Cases = Iterator[tuple[str, Callable[..., Any], Sequence[Any]]]
