"""What every probe works with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vkdelegate.runtime.execution.timing import Timer
from vkdelegate.runtime.kernel import Kernel, KernelResult
from vkdelegate.runtime.options import Options
from vkdelegate.runtime.vulkan.device import open_device
from vkdelegate.shaders.discovery import find_toolchain, warn_of_loss

THREADS = 128


@dataclass(frozen=True)
class Measurement:
    name: str
    microseconds: float
    rate: float | None
    unit: str
    is_right: bool


def timed(
    name: str, seconds: float, is_right: Any, moved: float = 0, operations: float = 0, unit: str = "GFLOP/s"
) -> Measurement:
    rate = (moved or operations) / seconds / 1e9 if seconds else None
    return Measurement(name, seconds * 1e6, rate or None, "GB/s" if moved else unit * bool(operations), bool(is_right))


class Rig:
    def __init__(self, options: Options, is_quick: bool, timer: Timer | None = None) -> None:
        self.options, self.is_quick, self.timer = options, is_quick, timer
        self.device = open_device(options.device)
        target = options.restrict(self.device.adapter.target)
        toolchain = find_toolchain(target, options.compiler)
        warn_of_loss(toolchain, target)
        self.target = toolchain.restrict(target)
        # After the pause for compiling, a GPU takes most of a second to raise its clock.
        self.seconds = self.by_kind(1, 5, 5) * (0.02 if is_quick else 0.2)

    def by_kind(self, software: int, integrated: int, discrete: int) -> int:
        """A size that keeps this kind of device busy, but not for long."""
        return {"software": software, "discrete": discrete}.get(self.device.adapter.kind, integrated)

    @property
    def large_bytes(self) -> int:
        """Far beyond the device's caches."""
        wanted = self.by_kind(8, 64, 512) << (18 if self.is_quick else 20)
        heap = max(heap.size for heap in self.device.memory.memoryHeaps)
        return 1 << min(wanted, self.target.max_buffer_range, int(heap) // 8).bit_length() - 1

    def rows(self, groups: int) -> tuple[int, int]:
        """A power of two of workgroups as a grid that any device allows."""
        width = min(groups, 1 << 15)
        return width, groups // width

    def run(
        self, template: str, buffers: dict[str, Any], groups: Any, barriers: bool = True, **variables: Any
    ) -> KernelResult:
        kernel = Kernel(
            Path(__file__).with_name("templates") / f"{template}.glsl",
            variables={"threads": THREADS, **variables},
            device=self.options.device,
            compiler=self.options.compiler,
        )
        return kernel.run(buffers, groups=groups, seconds=self.seconds, timer=self.timer, barriers=barriers)
