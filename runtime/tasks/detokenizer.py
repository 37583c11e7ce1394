"""Turns tokens into text as they come."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 4
_MOST_TOKENS_OF_A_CHARACTER = 4


class Detokenizer:
    """A token's text depends on those before it, and a character may span tokens, so a few are decoded again."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._pending: list[int] = []
        # One stray byte makes a byte-fallback decoder replace its whole run of bytes, so this begins with a character.
        counts = range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _MOST_TOKENS_OF_A_CHARACTER)
        self._context = next((list(prompt[-n:]) for n in counts if _BROKEN not in decode(prompt[-n:])), [])

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        self._pending.append(token)
        text = self._pending_text()
        if not text or text.endswith(_BROKEN):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        """What was held back for a character that never ended."""
        return self._pending_text()

    def _pending_text(self) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._pending)
        return after[len(before) :] if after.startswith(before) else self._decode(self._pending)
