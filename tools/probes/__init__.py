"""Measures what a device can do. Each section yields measurements, and checks what its kernels computed."""

from collections.abc import Callable, Iterator

from vkdelegate.tools.probes import arithmetic, memory, reductions, tiles
from vkdelegate.tools.probes.rig import Measurement, Rig

SECTIONS: dict[str, Callable[[Rig], Iterator[Measurement]]] = {
    "overhead": memory.overhead,
    "copy": memory.copies,
    "bandwidth": memory.bandwidth,
    "working-set": memory.working_sets,
    "transfer": memory.host_transfers,
    "arithmetic": arithmetic.throughput,
    "subgroup": reductions.subgroup_against_loop,
    "reduction": reductions.sums,
    "argmax": reductions.argmax,
    "streaming": tiles.streaming,
    "matmul": tiles.matmuls,
    "convolution": tiles.convolutions,
}
