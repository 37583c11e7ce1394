"""What the delegated parts of one program share: a device, weights and state."""

from collections.abc import Callable

from vkdelegate.runtime.executable import Executable
from vkdelegate.runtime.plans import plan_for
from vkdelegate.runtime.vulkan.device import Scope, open_device
from vkdelegate.runtime.weights import Weights
from vkdelegate.shaders.toolchain import Progress


class Session:
    def __init__(self, device: int | str | None, read: Callable[[str], memoryview], progress: Progress | None) -> None:
        self.device = open_device(device)
        self.weights = Weights(Scope(self.device), read)
        self._progress = progress
        self._executables: dict[bytes, Executable] = {}

    def executable(self, graph: memoryview) -> Executable:
        key = bytes(graph)
        if key not in self._executables:
            plan = plan_for(key, self.device.adapter.target, self._progress)
            self._executables[key] = Executable(plan, self.weights, self._progress)
        return self._executables[key]

    def close(self) -> None:
        self._executables.clear()
        self.weights.close()
