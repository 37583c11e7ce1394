"""Dispatch overhead, and moving bytes."""

from collections.abc import Iterator

import numpy as np

from vkdelegate.runtime.execution.executable import Array
from vkdelegate.runtime.execution.timing import time_repeated, time_submissions
from vkdelegate.runtime.execution.transfers import Transfers
from vkdelegate.runtime.vulkan.commands import Recording
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image, create_images
from vkdelegate.runtime.vulkan.memory import Placement, Region, allocate
from vkdelegate.tools.probes.rig import THREADS, Measurement, Rig, timed

_IMAGE_SIDE = 256
_SMALL_BYTES = 1 << 19  # like an activation at batch 1: it reaches every compute unit, and stays in the cache


def _counting(size: int) -> Array:
    return np.arange(size // 4, dtype=np.uint32)


def _stream(rig: Rig, name: str, size: int, words: int, adds: bool, barriers: bool = True) -> Measurement:
    a = _counting(size)
    buffers = {"a": a, **({"b": a} if adds else {}), "result": np.zeros_like(a)}
    groups, kind = rig.rows(a.size // words // THREADS), "uint" if words == 1 else f"uvec{words}"
    run = rig.run("stream", buffers, groups, barriers, type=kind, adds=adds)
    is_right = np.array_equal(run.outputs["result"], a + a if adds else a)
    return timed(name, run.seconds, is_right, moved=size * len(buffers) * (size > _SMALL_BYTES))


def overhead(rig: Rig) -> Iterator[Measurement]:
    for name, size in (("a small dispatch", _SMALL_BYTES), ("a single workgroup", 16 * THREADS)):
        yield _stream(rig, f"{name} after a barrier", size, 4, adds=True)
        yield _stream(rig, f"{name} with no barrier", size, 4, adds=True, barriers=False)
    with Scope(rig.device) as scope:
        yield timed("submit and wait", time_submissions(scope, rig.seconds), True)


def _copy(rig: Rig, name: str, source: Placement | None, target: Placement) -> Measurement:
    """A `source` of None is an image."""
    size = min(rig.large_bytes, 16 * _IMAGE_SIDE**3 if source is None else rig.large_bytes)
    data = _counting(size).view(np.uint8)
    with Scope(rig.device) as scope:
        first, second = (allocate(scope, [size], placement)[0] for placement in (source or Placement.DEVICE, target))
        transfers = Transfers(scope, size)
        transfers.write(data, first)
        transfers.flush()
        origin = first if source else _filled_image(scope, first)

        def copy(recording: Recording, count: int) -> None:
            for _ in range(count):
                recording.transfer_barrier()
                if isinstance(origin, Image):
                    recording.copy_image(origin, second)
                else:
                    recording.copy(origin, second)

        seconds = time_repeated(scope, copy, rig.seconds, rig.timer)
        crosses_bus = Placement.HOST in (source, target)
        return timed(
            name, seconds, np.array_equal(transfers.read(second), data), moved=size * (1 if crosses_bus else 2)
        )


def _filled_image(scope: Scope, contents: Region) -> Image:
    (image,) = create_images(scope, [(4, _IMAGE_SIDE, _IMAGE_SIDE, contents.size // (16 * _IMAGE_SIDE**2))])

    def fill(recording: Recording, _: int) -> None:
        recording.transfer_barrier()
        recording.fill_image(contents, image)

    time_repeated(scope, fill, 0, "wall")
    return image


def copies(rig: Rig) -> Iterator[Measurement]:
    yield _stream(rig, "shader, 4 bytes a thread", rig.large_bytes, 1, adds=False)
    yield _stream(rig, "shader, 16 bytes a thread", rig.large_bytes, 4, adds=False)
    yield _copy(rig, "buffer to buffer", Placement.DEVICE, Placement.DEVICE)
    yield _copy(rig, "image to buffer", None, Placement.DEVICE)


def bandwidth(rig: Rig) -> Iterator[Measurement]:
    yield _stream(rig, f"add of two {rig.large_bytes >> 20} MiB buffers", rig.large_bytes, 4, adds=True)


def host_transfers(rig: Rig) -> Iterator[Measurement]:
    yield _copy(rig, "host to device", Placement.HOST, Placement.DEVICE)
    yield _copy(rig, "device to host", Placement.DEVICE, Placement.HOST)


def working_sets(rig: Rig) -> Iterator[Measurement]:
    """The same number of reads, from more and more memory."""
    reads, rounds = rig.large_bytes // 16, 16
    for bits in range(14, rig.large_bytes.bit_length(), 4 if rig.is_quick else 1):
        data, threads = _counting(1 << bits), reads // rounds
        buffers = {"data": data, "sums": np.zeros(threads, np.uint32)}
        run = rig.run("working_set", buffers, rig.rows(threads // THREADS), rounds=rounds, mask=data.size // 4 - 1)
        is_right = (
            run.outputs["sums"].sum(dtype=np.uint32)
            == int(data.sum(dtype=np.uint64)) * (reads * 4 // data.size) % 2**32
        )
        yield timed(f"{1 << bits - 10:,} KiB", run.seconds, is_right, moved=reads * 16)
