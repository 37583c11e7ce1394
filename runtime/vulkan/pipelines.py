"""Compute pipelines, built in parallel through the driver's cache, and their descriptor sets."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.serialization.files import digest, read_cache, write_cache
from vkdelegate.serialization.plan import Shader
from vkdelegate.shaders.toolchain import Progress


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Any
    set_layout: Any


def create_pipelines(
    scope: Scope, shaders: Sequence[Shader], labels: Sequence[str], progress: Progress | None
) -> list[Pipeline]:
    device, vk = scope.device, scope.device.vk
    layouts = {count: _layouts(scope, count) for count in {shader.bindings for shader in shaders}}
    key = digest(bytes(device.adapter.properties.pipelineCacheUUID), device.adapter.name, *(s.spirv for s in shaders))
    stored = read_cache("pipelines", key)

    with Scope(device) as temporary:
        cache = temporary.create(
            "PipelineCache", initialDataSize=len(stored or b""), pInitialData=vk.ffi.from_buffer(stored or b"")
        )

        def build(shader: Shader, label: str) -> Pipeline:
            code = vk.ffi.from_buffer("uint32_t[]", shader.spirv)
            module = temporary.create("ShaderModule", codeSize=len(shader.spirv), pCode=code)
            is_sized = shader.subgroup_size and device.adapter.can_require_subgroup_size
            size = vk.struct(
                "PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=shader.subgroup_size
            )
            stage = vk.struct(
                "PipelineShaderStageCreateInfo",
                pNext=size if is_sized else vk.ffi.NULL,
                flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if is_sized else 0,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName=vk.ffi.new("char[]", b"main"),
            )
            info = vk.struct("ComputePipelineCreateInfo", stage=stage[0], layout=layouts[shader.bindings][0])
            created = vk.ffi.new("VkPipeline *")
            result = vk.vkCreateComputePipelines(device.handle, cache, 1, info, vk.ffi.NULL, created)
            device.check(result, f"build the pipeline for {label}")
            return Pipeline(scope.adopt("Pipeline", created[0]), *layouts[shader.bindings])

        pipelines = []
        with ThreadPoolExecutor(1 if stored else os.cpu_count()) as pool:
            for pipeline in pool.map(build, shaders, labels):
                pipelines.append(pipeline)
                if progress and not stored:
                    progress("Building pipelines", len(pipelines), len(shaders))
        if not stored:
            write_cache("pipelines", key, _cache_contents(scope, cache))
    return pipelines


def _layouts(scope: Scope, count: int) -> tuple[Any, Any]:
    vk = scope.device.vk
    storage, compute = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, vk.VK_SHADER_STAGE_COMPUTE_BIT
    bindings = vk.array("VkDescriptorSetLayoutBinding", [(number, storage, 1, compute) for number in range(count)])
    set_layout = scope.create("DescriptorSetLayout", bindingCount=count, pBindings=bindings)
    layout = scope.create(
        "PipelineLayout", setLayoutCount=1, pSetLayouts=vk.array("VkDescriptorSetLayout", [set_layout])
    )
    return layout, set_layout


def _cache_contents(scope: Scope, cache: Any) -> bytes:
    device, vk = scope.device, scope.device.vk
    size = vk.ffi.new("size_t *")
    device.check(vk.vkGetPipelineCacheData(device.handle, cache, size, vk.ffi.NULL), "read the pipeline cache")
    contents = vk.ffi.new("char[]", size[0])
    device.check(vk.vkGetPipelineCacheData(device.handle, cache, size, contents), "read the pipeline cache")
    return bytes(vk.ffi.buffer(contents, size[0]))


def create_descriptor_sets(
    scope: Scope, pipelines: Sequence[Pipeline], bindings: Sequence[Sequence[tuple[Any, int, int]]]
) -> list[Any]:
    """One set for each pipeline, filled with its (buffer, offset, size) triples."""
    if not pipelines:
        return []
    device, vk = scope.device, scope.device.vk
    storage = vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    room = vk.array("VkDescriptorPoolSize", [(storage, sum(map(len, bindings)))])
    pool = scope.create("DescriptorPool", maxSets=len(pipelines), poolSizeCount=1, pPoolSizes=room)
    layouts = vk.array("VkDescriptorSetLayout", [pipeline.set_layout for pipeline in pipelines])
    info = vk.struct(
        "DescriptorSetAllocateInfo", descriptorPool=pool, descriptorSetCount=len(pipelines), pSetLayouts=layouts
    )
    sets = vk.ffi.new("VkDescriptorSet[]", len(pipelines))
    device.check(vk.vkAllocateDescriptorSets(device.handle, info, sets), "allocate descriptor sets")
    for target, ranges in zip(sets, bindings):
        buffers = vk.array("VkDescriptorBufferInfo", list(ranges))
        write = vk.struct(
            "WriteDescriptorSet",
            dstSet=target,
            descriptorCount=len(ranges),
            descriptorType=storage,
            pBufferInfo=buffers,
        )
        vk.vkUpdateDescriptorSets(device.handle, 1, write, 0, vk.ffi.NULL)
    return list(sets)
