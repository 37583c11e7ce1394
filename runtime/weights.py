"""Brings weights from the file to the device, and shares them between the plans of a program."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.serialization.errors import FormatError
from vkdelegate.serialization.plan import Buffer, Role

_STAGING_BYTES = 16 << 20


class Weights:
    def __init__(self, scope: Scope, read: Callable[[str], memoryview]) -> None:
        self.scope = scope
        self._read = read
        self._regions: dict[Buffer, Region] = {}

    def place(self, buffers: Sequence[Buffer], lasting: Collection[Buffer], temporary: Scope) -> dict[Buffer, Region]:
        """Regions for `buffers`, filled if the file has their data. Those not `lasting` end with `temporary`."""
        new = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._regions]
        kept, passing = [b for b in new if b in lasting], [b for b in new if b not in lasting]
        self._regions.update(zip(kept, allocate(self.scope, [buffer.size for buffer in kept], Placement.DEVICE)))
        regions = self._regions | dict(zip(passing, allocate(temporary, [b.size for b in passing], Placement.DEVICE)))
        self._upload([(buffer, regions[buffer]) for buffer in new if buffer.role != Role.PACKED])
        return regions

    def close(self) -> None:
        self._regions.clear()
        self.scope.close()

    def reset_state(self) -> None:
        self._upload([(buffer, region) for buffer, region in self._regions.items() if buffer.role == Role.STATE])

    def _upload(self, targets: Sequence[tuple[Buffer, Region]]) -> None:
        pieces = []
        for buffer, region in targets:
            data = np.frombuffer(self._read(buffer.key), np.uint8)
            if not region.size - 16 <= data.size <= region.size:
                raise FormatError(f"the file is damaged: weight {buffer.key} has the wrong size. Export it again")
            if region.host.size:
                region.host[: data.size] = data
            else:
                pieces += [(region, at, data[at : at + _STAGING_BYTES]) for at in range(0, data.size, _STAGING_BYTES)]
        if not pieces:
            return

        with Scope(self.scope.device) as scope:
            (staging,) = allocate(scope, [min(sum(piece[2].size for piece in pieces), _STAGING_BYTES)], Placement.HOST)
            while pieces:
                recording, used = Recording(scope), 0
                while pieces and used + pieces[-1][2].size <= staging.size:
                    region, offset, data = pieces.pop()
                    staging.host[used : used + data.size] = data
                    recording.copy(staging, region, data.size, used, offset)
                    used += data.size
                recording.finish()
                recording.run()
