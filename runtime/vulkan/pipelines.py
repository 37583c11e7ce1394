"""Compute pipelines, built in parallel through the driver's cache."""

import math
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from vkdelegate.runtime.vulkan.adapter import Adapter
from vkdelegate.runtime.vulkan.device import Scope
from vkdelegate.serialization.cache import read_cache, write_cache
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.files import digest
from vkdelegate.serialization.plan import Shader
from vkdelegate.shaders.reflection import reflect
from vkdelegate.shaders.toolchain import Progress

DESCRIPTOR_TYPES = {"s": 2, "i": 3, "u": 6, "b": 7}  # VkDescriptorType, by the letters of Shader.bindings


@dataclass(frozen=True)
class Layout:
    handle: Any
    set_layout: Any
    bindings: str


@dataclass(frozen=True)
class Pipeline:
    handle: Any
    layout: Layout


def push_bytes(pushed_sizes: int) -> int:
    return 4 * (1 + pushed_sizes)  # after the number of the first workgroup


def create_layout(scope: Scope, bindings: str, pushed_bytes: int) -> Layout:
    vk, compute = scope.device.vk, scope.device.vk.VK_SHADER_STAGE_COMPUTE_BIT
    entries = [(number, DESCRIPTOR_TYPES[kind], 1, compute) for number, kind in enumerate(bindings)]
    set_layout = scope.create(
        "DescriptorSetLayout", bindingCount=len(entries), pBindings=vk.array("VkDescriptorSetLayoutBinding", entries)
    )
    handle = scope.create(
        "PipelineLayout",
        setLayoutCount=1,
        pSetLayouts=vk.array("VkDescriptorSetLayout", [set_layout]),
        pushConstantRangeCount=int(pushed_bytes > 0),
        pPushConstantRanges=vk.array("VkPushConstantRange", [(compute, 0, pushed_bytes)]),
    )
    return Layout(handle, set_layout, bindings)


def _preferred_subgroup_size(adapter: Adapter, shader: Shader) -> int:
    """0 if the device does not have it."""
    size = shader.preferred_subgroup_size
    return size if size and adapter.allows_subgroups(size, math.prod(reflect(shader.spirv).workgroup)) else 0


def create_pipeline(
    scope: Scope, shader: Shader, layout: Layout, label: str, cache: Any, constants: Mapping[int, bytes], flags: int = 0
) -> Pipeline:
    """`constants` are specialization constants by their ids."""
    device, vk = scope.device, scope.device.vk
    data, entries = b"", []
    for number, value in constants.items():
        entries.append((number, len(data), len(value)))
        data += value
    specialization = vk.struct(
        "SpecializationInfo",
        mapEntryCount=len(entries),
        pMapEntries=vk.array("VkSpecializationMapEntry", entries),
        dataSize=len(data),
        pData=vk.ffi.from_buffer(data),
    )
    is_full = shader.subgroup_size and device.adapter.can_require_full_subgroups
    subgroup_size = shader.subgroup_size or _preferred_subgroup_size(device.adapter, shader)
    is_sized = subgroup_size and device.adapter.can_require_subgroup_size
    size = vk.struct("PipelineShaderStageRequiredSubgroupSizeCreateInfo", requiredSubgroupSize=subgroup_size)
    with Scope(device) as temporary:
        code = vk.ffi.from_buffer("uint32_t[]", shader.spirv)
        stage = vk.struct(
            "PipelineShaderStageCreateInfo",
            pNext=size if is_sized else vk.ffi.NULL,
            flags=vk.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT if is_full else 0,
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=temporary.create("ShaderModule", codeSize=len(shader.spirv), pCode=code),
            pName=vk.ffi.new("char[]", b"main"),
            pSpecializationInfo=specialization if constants else vk.ffi.NULL,
        )
        info = vk.struct("ComputePipelineCreateInfo", flags=flags, stage=stage[0], layout=layout.handle)
        created = vk.ffi.new("VkPipeline *")
        result = vk.vkCreateComputePipelines(device.handle, cache, 1, info, vk.ffi.NULL, created)
    device.check(result, f"build the pipeline for {label}")
    return Pipeline(scope.adopt("Pipeline", created[0]), layout)


class PipelineBuilder:
    """Builds the pipelines of one plan on other cores. It can `begin` while the compiler is still making that plan."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._temporary, self._lock = scope, Scope(scope.device), threading.Lock()
        self._layouts: dict[tuple[int, str], Layout] = {}
        self._begun: dict[tuple[int, Shader], Future[Pipeline]] = {}
        self._pool = ThreadPoolExecutor(os.cpu_count())
        self._stored = b""  # the driver's cache from an earlier load

    def begin(self, pushed_sizes: int, shader: Shader) -> Future[Pipeline]:
        with self._lock:
            if (pushed_sizes, shader) not in self._begun:
                layout = self._layout(pushed_sizes, shader.bindings)
                build = partial(create_pipeline, self._scope, shader, layout, shader.name, self._cache, {})
                self._begun[pushed_sizes, shader] = self._pool.submit(build)
            return self._begun[pushed_sizes, shader]

    @contextmanager
    def building(
        self, shaders: Sequence[Shader], pushed_sizes: int, labels: Mapping[int, str], progress: Progress | None
    ) -> Iterator[list[Pipeline]]:
        """The list fills when the block ends. `labels` name the users of the shaders, by their numbers, in errors."""
        adapter = self._scope.device.adapter
        key = digest(bytes(adapter.properties.pipelineCacheUUID), adapter.name, *(s.spirv for s in shaders))
        if not self._begun and (stored := read_cache("pipelines", key)):
            self._stored, self._pool = stored, ThreadPoolExecutor(1)  # too little work is left for several threads
        builds, pipelines = [self.begin(pushed_sizes, shader) for shader in shaders], list[Pipeline]()
        yield pipelines
        for number, build in enumerate(builds):
            try:
                pipelines.append(build.result())
            except DeviceError as error:
                raise DeviceError(f"{error}. It is for {labels.get(number, 'no operator')}") from error
            if progress and not self._stored:
                progress("Building pipelines", len(pipelines), len(shaders))
        if not self._stored:
            write_cache("pipelines", key, _cache_contents(self._scope, self._cache))

    def close(self) -> None:
        """The pipelines stay with the scope."""
        self._pool.shutdown(cancel_futures=True)
        self._temporary.close()

    def _layout(self, pushed_sizes: int, bindings: str) -> Layout:
        if (pushed_sizes, bindings) not in self._layouts:
            self._layouts[pushed_sizes, bindings] = create_layout(self._scope, bindings, push_bytes(pushed_sizes))
        return self._layouts[pushed_sizes, bindings]

    @cached_property
    def _cache(self) -> Any:
        data = self._scope.device.vk.ffi.from_buffer(self._stored)
        return self._temporary.create("PipelineCache", initialDataSize=len(self._stored), pInitialData=data)


def _cache_contents(scope: Scope, cache: Any) -> bytes:
    device, vk = scope.device, scope.device.vk
    size = vk.ffi.new("size_t *")
    device.check(vk.vkGetPipelineCacheData(device.handle, cache, size, vk.ffi.NULL), "read the pipeline cache")
    contents = vk.ffi.new("char[]", size[0])
    device.check(vk.vkGetPipelineCacheData(device.handle, cache, size, contents), "read the pipeline cache")
    return bytes(vk.ffi.buffer(contents, size[0]))
