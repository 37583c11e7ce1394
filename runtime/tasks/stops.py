"""Ends streamed text at a stop string."""

from collections.abc import Iterable

from vkdelegate.serialization.errors import InputError


class StopStrings:
    """A stop string may span pieces, so text that could begin one is held back."""

    def __init__(self, stops: str | Iterable[str] | None) -> None:
        self.stops = [stops] if isinstance(stops, str) else list(stops or ())
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise InputError(f"stop takes strings that are not empty, but is {stops!r}")
        self.is_found, self.held = False, ""

    def add(self, piece: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self.stops:
            return piece
        text = self.held + piece
        if found := [text.index(stop) for stop in self.stops if stop in text]:
            self.is_found, self.held = True, ""
            return text[: min(found)]
        end = next(n for n in range(len(text) + 1) if any(stop.startswith(text[n:]) for stop in self.stops))
        self.held = text[end:]
        return text[:end]
