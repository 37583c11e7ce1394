"""The words in which a run's shaders say which check failed. See Fault in plan.fbs."""

from collections.abc import Sequence

from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.serialization.plan import FAULT_BYTES


class Fault:
    def __init__(self, region: Region | None, messages: Sequence[str]) -> None:
        """A plan that cannot fail has no region."""
        self._words = memoryview(region.host.data if region else bytearray(FAULT_BYTES)).cast("I")
        self._zeros = memoryview(bytes(self._words.nbytes)).cast("I")
        self._messages = messages

    def clear(self) -> None:
        self._words[:] = self._zeros

    def message(self) -> str | None:
        return self._messages[code - 1] if (code := self._words[0]) else None

    def has_spared_state(self) -> bool:
        """A plan of version 1 has no word to say so."""
        return self._words.nbytes == FAULT_BYTES and not self._words[1]
