"""Descriptor sets."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.runtime.vulkan.images import Image
from vkdelegate.runtime.vulkan.memory import Region
from vkdelegate.runtime.vulkan.pipelines import DESCRIPTOR_TYPES, Pipeline

Bound = Region | Image


def create_descriptor_sets(
    scope: Scope, pipelines: Sequence[Pipeline], contents: Sequence[Sequence[Bound]]
) -> list[Any]:
    """One set for each pipeline, filled in the order of its bindings."""
    if not pipelines:
        return []
    device, vk = scope.device, scope.device.vk
    counts = Counter("b" + "".join(pipeline.layout.bindings for pipeline in pipelines))
    room = vk.array("VkDescriptorPoolSize", [(DESCRIPTOR_TYPES[kind], count) for kind, count in counts.items()])
    pool = scope.create("DescriptorPool", maxSets=len(pipelines), poolSizeCount=len(counts), pPoolSizes=room)
    layouts = vk.array("VkDescriptorSetLayout", [pipeline.layout.set_layout for pipeline in pipelines])
    info = vk.struct(
        "DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=len(pipelines), pSetLayouts=layouts
    )
    sets = vk.ffi.new("VkDescriptorSet[]", len(pipelines))
    device.check(vk.vkAllocateDescriptorSets(device.handle, info, sets), "allocate descriptor sets")
    for target, pipeline, items in zip(sets, pipelines, contents):
        first = 0
        for kind, run in itertools.groupby(pipeline.layout.bindings):
            group = items[first : first + len(list(run))]
            buffers = [(item.buffer, item.offset, item.size) for item in group if isinstance(item, Region)]
            views = [(vk.ffi.NULL, item.view, vk.VK_IMAGE_LAYOUT_GENERAL) for item in group if isinstance(item, Image)]
            write = vk.struct(
                "WriteDescriptorSet",
                dstSet=target,
                dstBinding=first,
                descriptorCount=len(group),
                descriptorType=DESCRIPTOR_TYPES[kind],
                pBufferInfo=vk.array("VkDescriptorBufferInfo", buffers) if buffers else vk.ffi.NULL,
                pImageInfo=vk.array("VkDescriptorImageInfo", views) if views else vk.ffi.NULL,
            )
            vk.vkUpdateDescriptorSets(device.handle, 1, write, 0, vk.ffi.NULL)
            first += len(group)
    return list(sets)
