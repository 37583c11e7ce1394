"""Command buffers that are recorded once and submitted many times."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

from vkdelegate.runtime.vulkan.api import api
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import WHOLE_IMAGE, Image
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.runtime.vulkan.pipelines import Pipeline
from vkdelegate.serialization.errors import DeviceError

# Sleeping on a fence adds tens of microseconds, which only a short run notices.
_POLL_SECONDS = 0.02
_WAIT_SECONDS = 0.1  # between chances for Python to handle Ctrl-C


@cache
def _memory_barrier(writes: int, accesses: int) -> Any:
    return api().struct("MemoryBarrier", srcAccessMask=writes, dstAccessMask=accesses)


@cache
def _begin_info() -> Any:
    return api().struct("CommandBufferBeginInfo")


class Recording:
    """A sequence of submissions. Each begins by waiting for all earlier work of the queue."""

    def __init__(self, scope: Scope) -> None:
        self._device, self._vk = scope.device, scope.device.vk
        self._pool = scope.create("CommandPool", queueFamilyIndex=self._device.family)
        self._fence = scope.create("Fence")
        self._fences = self._vk.array("VkFence", [self._fence])
        self._buffers: list[Any] = []
        self._submissions: list[Any] = []
        self._joined: dict[tuple[Recording | None, Recording | None], list[Any]] = {}
        self._polls = self._device.adapter.kind != "software"
        self._begin()

    def _begin(self) -> None:
        vk = self._vk
        created = vk.ffi.new("VkCommandBuffer[1]")
        info = vk.struct("CommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        self._device.check(vk.vkAllocateCommandBuffers(self._device.handle, info, created), "allocate commands")
        self._buffers.append(created[0])
        self._submissions.append(self._submission([created[0]]))
        self._open(created[0])

    def _open(self, commands: Any) -> None:
        self._commands, self._work = commands, 0.0
        self._device.check(self._vk.vkBeginCommandBuffer(commands, _begin_info()), "record")
        self.transfer_barrier()

    def _end(self) -> None:
        self._device.check(self._vk.vkEndCommandBuffer(self._commands), "record")

    def _submission(self, buffers: Sequence[Any]) -> Any:
        handles = self._vk.array("VkCommandBuffer", buffers)
        return self._vk.struct("SubmitInfo", commandBufferCount=len(buffers), pCommandBuffers=handles)

    def restart(self) -> None:
        """Empty a recording of one submission, to record it anew."""
        (commands,) = self._buffers
        self._device.check(self._vk.vkResetCommandPool(self._device.handle, self._pool, 0), "record")
        self._open(commands)

    def split(self) -> None:
        """Continue in a new submission."""
        self._end()
        self._begin()

    def make_room(self, work: float) -> None:
        """Before a dispatch of so many operations: split, if they would make the submission too long for a watchdog."""
        if self._work and self._work + work > self._device.adapter.work_per_submission:
            self.split()
        self._work += work

    def finish(self) -> None:
        vk = self._vk
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        self._barrier(stages, writes, vk.VK_PIPELINE_STAGE_HOST_BIT, vk.VK_ACCESS_HOST_READ_BIT)
        self._end()

    def _barrier(self, before: int, writes: int, after: int, accesses: int) -> None:
        vk = self._vk
        memory = _memory_barrier(writes, accesses)
        vk.vkCmdPipelineBarrier(self._commands, before, after, 0, 1, memory, 0, vk.ffi.NULL, 0, vk.ffi.NULL)

    def barrier(self) -> None:
        """Order dispatches."""
        vk = self._vk
        stage, writes = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_ACCESS_SHADER_WRITE_BIT
        self._barrier(stage, writes, stage, writes | vk.VK_ACCESS_SHADER_READ_BIT)

    def transfer_barrier(self) -> None:
        """Order dispatches and copies."""
        vk = self._vk
        stages = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
        writes = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
        self._barrier(stages, writes, stages, writes | vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT)

    def _change_layout(self, image: Image, old: int, new: int, stage: int, earlier: int, later: int) -> None:
        vk = self._vk
        change = vk.struct(
            "ImageMemoryBarrier",
            srcAccessMask=earlier,
            dstAccessMask=later,
            oldLayout=old,
            newLayout=new,
            image=image.handle,
            subresourceRange=WHOLE_IMAGE,
        )
        vk.vkCmdPipelineBarrier(self._commands, stage, stage, 0, 0, vk.ffi.NULL, 0, vk.ffi.NULL, 1, change)

    def prepare_images(self, images: Sequence[Image]) -> None:
        """Give new images the one layout that they keep for shaders."""
        vk, stage = self._vk, self._vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
        accesses = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
        for image in images:
            self._change_layout(image, vk.VK_IMAGE_LAYOUT_UNDEFINED, vk.VK_IMAGE_LAYOUT_GENERAL, stage, 0, accesses)

    def copy(self, source: Region, target: Region) -> None:
        span = self._vk.array("VkBufferCopy", [(source.offset, target.offset, source.size)])
        self._vk.vkCmdCopyBuffer(self._commands, source.buffer, target.buffer, 1, span)

    def fill_image(self, source: Region, image: Image) -> None:
        """Fill a new image, and leave it ready for `copy_image`."""
        vk, stage, write = self._vk, self._vk.VK_PIPELINE_STAGE_TRANSFER_BIT, self._vk.VK_ACCESS_TRANSFER_WRITE_BIT
        writable, readable = vk.VK_IMAGE_LAYOUT_TRANSFER_DST_OPTIMAL, vk.VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL
        self._change_layout(image, vk.VK_IMAGE_LAYOUT_UNDEFINED, writable, stage, 0, write)
        vk.vkCmdCopyBufferToImage(self._commands, source.buffer, image.handle, writable, 1, self._span(image, source))
        self._change_layout(image, writable, readable, stage, write, vk.VK_ACCESS_TRANSFER_READ_BIT)

    def copy_image(self, image: Image, target: Region) -> None:
        layout, span = self._vk.VK_IMAGE_LAYOUT_TRANSFER_SRC_OPTIMAL, self._span(image, target)
        self._vk.vkCmdCopyImageToBuffer(self._commands, image.handle, layout, target.buffer, 1, span)

    def _span(self, image: Image, region: Region) -> Any:
        layers = {"aspectMask": self._vk.VK_IMAGE_ASPECT_COLOR_BIT, "layerCount": 1}
        return self._vk.struct(
            "BufferImageCopy", bufferOffset=region.offset, imageSubresource=layers, imageExtent=image.extent
        )

    def bind(self, pipeline: Pipeline, descriptor_set: Any, push: bytes) -> None:
        vk, point, layout = self._vk, self._vk.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.layout.handle
        vk.vkCmdBindPipeline(self._commands, point, pipeline.handle)
        vk.vkCmdBindDescriptorSets(self._commands, point, layout, 0, 1, [descriptor_set], 0, vk.ffi.NULL)
        if push:
            stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
            vk.vkCmdPushConstants(self._commands, layout, stage, 0, len(push), vk.ffi.from_buffer(push))

    def dispatch(self, grid: tuple[int, int, int]) -> None:
        self._vk.vkCmdDispatch(self._commands, *grid)

    def reset_timestamps(self, pool: Any, count: int) -> None:
        self._vk.vkCmdResetQueryPool(self._commands, pool, 0, count)

    def timestamp(self, pool: Any, number: int) -> None:
        self._vk.vkCmdWriteTimestamp(self._commands, self._vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool, number)

    def run(self, timeout: float) -> None:
        """Submit and wait. If that is cut short, nothing is freed until the device is idle."""
        try:
            self.start()
            self.wait(timeout)
        except BaseException:
            self._device.abandon_work()
            raise

    def start(self, before: "Recording | None" = None, after: "Recording | None" = None) -> None:
        """The caller must `wait`, or else have the device abandon the work.

        `before` joins the first submission and `after` the last, so both must be short.
        """
        device, vk = self._device, self._vk
        submissions = self._between(before, after) if before or after else self._submissions
        with device.queue_lock:
            vk.vkResetFences(device.handle, 1, self._fences)
            for submission in submissions:
                fence = self._fence if submission is submissions[-1] else vk.ffi.NULL
                device.check(vk.vkQueueSubmit(device.queue, 1, submission, fence), "submit work")

    def wait(self, timeout: float) -> None:
        if not self._ends_within(timeout):
            self._device.is_lost = True
            raise DeviceError(
                f"a run on {self._device.adapter.name} timed out after {timeout:g} s. "
                "Load the program with a longer timeout"
            )

    def _between(self, before: "Recording | None", after: "Recording | None") -> list[Any]:
        if (before, after) not in self._joined:
            groups = [[commands] for commands in self._buffers]
            groups[0][:0] = before._buffers if before else []
            groups[-1] += after._buffers if after else []
            self._joined[before, after] = list(map(self._submission, groups))
        return self._joined[before, after]

    def _ends_within(self, timeout: float) -> bool:
        vk, handle, start = self._vk, self._device.handle, time.perf_counter()
        result = not_ready = vk.VK_NOT_READY
        deadline = start + min(_POLL_SECONDS, timeout)
        while self._polls and result == not_ready and time.perf_counter() < deadline:
            result = vk.vkGetFenceStatus(handle, self._fence)
        while result > 0 and (left := start + timeout - time.perf_counter()) > 0:
            result = vk.vkWaitForFences(handle, 1, self._fences, 1, int(min(left, _WAIT_SECONDS) * 1e9))
        self._device.check(result, "finish a run")
        return bool(result == 0)
