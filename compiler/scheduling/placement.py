"""Gives every resource of a plan its buffer."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vkdelegate.compiler.codegen.bindings import Binding, Resource
from vkdelegate.compiler.codegen.images import ImageLayout
from vkdelegate.compiler.ir.expressions import Purpose, Tensor
from vkdelegate.compiler.ir.layout import Storage, Storages, page_bytes, pages
from vkdelegate.compiler.ir.primitives import Source
from vkdelegate.compiler.kernels.rendering import RenderedKernel
from vkdelegate.compiler.passes.fusion import FusedKernel
from vkdelegate.compiler.passes.sizes import SizeRange
from vkdelegate.compiler.scheduling.loops import Timeline
from vkdelegate.compiler.scheduling.memory import allocate, lifetimes
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.plan import BINDING_ALIGNMENT, FAULT_BYTES, Buffer, Range, Role
from vkdelegate.serialization.target import Target

_OUTPUTS = (Purpose.OUTPUT, Purpose.TAP)
_SOURCE_ROLES = {"input": Role.INPUT, "weight": Role.WEIGHT, "state": Role.STATE}


class BufferTable:
    def __init__(self, storages: Storages, target: Target, symbol_count: int) -> None:
        self.buffers: list[Buffer] = []
        self._storages, self._target, self._symbol_count = storages, target, symbol_count
        self._ranges: dict[Resource, Range] = {}
        self._states = {item.value: item for item in storages if isinstance(item, Source) and item.kind == "state"}
        self._packed: dict[str, Range] = {}

    def whole(self, resource: Resource) -> Range:
        resource = resource if isinstance(resource, Role) else resource.home
        if resource not in self._ranges:
            if isinstance(resource, Role):
                placed = self._new(Buffer(resource, 4 * self._symbol_count if resource == Role.SIZES else FAULT_BYTES))
            elif isinstance(resource, Source):
                key = resource.value.data.key if resource.value.data else ""
                name = resource.value.name if resource.kind == "state" else ""
                placed = self._new(Buffer(_SOURCE_ROLES[resource.kind], self._storages[resource].size, key, name))
            elif resource.state:
                placed = self.whole(self._states[resource.state])
            elif resource.purpose is Purpose.REPORT:
                placed = self._new(Buffer(Role.REPORT, self._storages[resource].size))
            else:
                assert resource.purpose in _OUTPUTS
                placed = self._new(Buffer(Role.OUTPUT, self._storages[resource].size))
            self._ranges[resource] = placed
        return self._ranges[resource]

    def bound(self, binding: Binding) -> Range:
        whole, page = self.whole(binding.resource), page_bytes(self._target)
        if self.buffers[whole.buffer].image or pages(whole.size, self._target) == 1:
            return whole
        return Range(whole.buffer, whole.offset + binding.page * page, min(page, whole.size - binding.page * page))

    def place_packed(self, kernel: FusedKernel, rendered: RenderedKernel) -> bool:
        """Name each packed weight by its recipe, so that equal ones are one. False if they are made already."""
        keys = [self.buffers[self.whole(item).buffer].key for item, _ in rendered.bound if item in kernel.reads]
        known = len(self.buffers)
        for number, write in enumerate(kernel.writes):
            key = digest(rendered.choices[-1].source, str(number), *keys)
            if key not in self._packed:
                self._packed[key] = self._new(Buffer(Role.PACKED, self._storages[write.tensor].size, key))
            self._ranges[write.tensor] = self._packed[key]
        return len(self.buffers) > known

    def place_activations(self, timeline: Timeline, images: Mapping[Tensor, ImageLayout], runs: SizeRange) -> None:
        def size_of(storage: Storage) -> int:
            is_paged = pages(storage.size, self._target) > 1  # and then every page is bound
            return storage.size if is_paged else storage.bytes_for(runs.most(storage.elements))

        lives = lifetimes(timeline.waves, activations(timeline.waves), [span.waves for span in timeline.spans])
        by_home = {tensor.home: storage for tensor, storage in self._storages.items()}
        sizes = {tensor: size_of(by_home[tensor]) for tensor in lives if tensor not in images}
        arena_bytes = self._target.max_allocation // BINDING_ALIGNMENT * BINDING_ALIGNMENT
        arenas: dict[int, dict[Tensor, int]] = defaultdict(dict)
        for tensor, offset in allocate({tensor: lives[tensor] for tensor in sizes}, sizes, arena_bytes).items():
            arenas[offset // arena_bytes][tensor] = offset % arena_bytes
        for offsets in arenas.values():
            arena = self._new(Buffer(Role.ARENA, max(offsets[tensor] + sizes[tensor] for tensor in offsets))).buffer
            self._ranges.update({tensor: Range(arena, offset, sizes[tensor]) for tensor, offset in offsets.items()})

        # Images cannot share bytes, so a tensor takes over a whole one of its layout whose contents are dead.
        free_from: dict[int, int] = {}
        for tensor in (tensor for tensor in lives if tensor in images):
            words, side, depth = vars(images[tensor]).values()
            free = [
                number
                for number, wave in free_from.items()
                if wave <= lives[tensor].start and self.buffers[number].image[:2] == (words, side)
            ]
            if not free:
                free.append(self._new(Buffer(Role.IMAGE, 0, image=(words, side, side, 0))).buffer)
            number = min(free, key=lambda number: abs(self.buffers[number].image[3] - depth))
            depth = max(depth, self.buffers[number].image[3])
            size, image = 4 * words * side * side * depth, (words, side, side, depth)
            self.buffers[number] = replace(self.buffers[number], size=size, image=image)
            self._ranges[tensor], free_from[number] = Range(number, 0, self._storages[tensor].size), lives[tensor].stop

    def _new(self, buffer: Buffer) -> Range:
        self.buffers.append(buffer)
        return Range(len(self.buffers) - 1, 0, buffer.size)


def activations(waves: Sequence[Sequence[FusedKernel]]) -> set[Tensor]:
    written = (write.tensor for wave in waves for kernel in wave for write in kernel.writes)
    return {tensor.home for tensor in written if tensor.purpose not in (*_OUTPUTS, Purpose.REPORT) and not tensor.state}
