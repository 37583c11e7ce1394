"""Physical devices: what each can do, and which to use."""

import mmap
from functools import cache, cached_property
from typing import Any

from vkdelegate.runtime.vulkan.api import api, install_driver
from vkdelegate.runtime.vulkan.instance import VULKAN_1_1, instance
from vkdelegate.serialization.errors import DeviceError
from vkdelegate.serialization.gpu_families import (
    DISCRETE_COMPUTE_UNITS,
    DISCRETE_WORK_PER_SUBMISSION,
    GPU_FAMILIES,
    Identity,
)
from vkdelegate.serialization.target import Target

_KINDS = ("other", "integrated", "discrete", "virtual", "software")  # in the order of VkPhysicalDeviceType
_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")
_FLOAT_CONTROLS = "VK_KHR_shader_float_controls"
_HOST_MEMORY = "VK_EXT_external_memory_host"
_STATISTICS = "VK_KHR_pipeline_executable_properties"

# For each switch: its extension (None if it is part of Vulkan 1.1), its struct, and the fields to turn on.
_SWITCHES = {
    "storage16": (None, "16BitStorageFeatures", ["storageBuffer16BitAccess"]),
    "storage8": ("VK_KHR_8bit_storage", "8BitStorageFeatures", ["storageBuffer8BitAccess"]),
    "float16": ("VK_KHR_shader_float16_int8", "ShaderFloat16Int8Features", ["shaderFloat16"]),
    "memory_model": (
        "VK_KHR_vulkan_memory_model",
        "VulkanMemoryModelFeatures",
        ["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"],
    ),
    "size_control": (
        "VK_EXT_subgroup_size_control",
        "SubgroupSizeControlFeatures",
        ["subgroupSizeControl", "computeFullSubgroups"],
    ),
    "integer_dot": (
        "VK_KHR_shader_integer_dot_product",
        "ShaderIntegerDotProductFeatures",
        ["shaderIntegerDotProduct"],
    ),
    "cooperative_matrix": ("VK_KHR_cooperative_matrix", "CooperativeMatrixFeaturesKHR", ["cooperativeMatrix"]),
}


class Adapter:
    def __init__(self, handle: Any) -> None:
        vk = api()
        self.handle = handle
        self.properties = vk.struct("PhysicalDeviceProperties")
        vk.vkGetPhysicalDeviceProperties(handle, self.properties)
        self.name = vk.text(self.properties.deviceName)
        self.kind = _KINDS[self.properties.deviceType]

    @cached_property
    def _extensions(self) -> set[str]:
        vk = api()
        offered = vk.enumerate(vk.vkEnumerateDeviceExtensionProperties, "ExtensionProperties", self.handle, vk.ffi.NULL)
        return {vk.text(item.extensionName) for item in offered}

    def _query(self, what: str, kind: str) -> Any:
        vk = api()
        answer = vk.struct(f"PhysicalDevice{kind}")
        getattr(vk, f"vkGetPhysicalDevice{what}2")(self.handle, vk.struct(f"PhysicalDevice{what}2", pNext=answer))
        return answer

    @cached_property
    def _switches(self) -> list[str]:
        # Some drivers fail when asked about a struct whose extension they lack.
        return [
            name
            for name, (extension, kind, fields) in _SWITCHES.items()
            if (extension is None or extension in self._extensions)
            and all(getattr(self._query("Features", kind), field) for field in fields)
        ]

    @cached_property
    def _driver(self) -> Any:
        """Its VkPhysicalDeviceDriverProperties, which are blank where it has none."""
        is_offered = "VK_KHR_driver_properties" in self._extensions
        return (
            self._query("Properties", "DriverProperties")
            if is_offered
            else api().struct("PhysicalDeviceDriverProperties")
        )

    @property
    def driver_name(self) -> str:
        """With its version."""
        return f"{api().text(self._driver.driverName)} {api().text(self._driver.driverInfo)}".strip()

    @cached_property
    def _subgroup_sizes(self) -> Any:
        return self._query("Properties", "SubgroupSizeControlProperties")

    @cached_property
    def _identity(self) -> Identity:
        sizes = self.can_require_full_subgroups and self._subgroup_sizes
        return Identity(
            self.properties.vendorID,
            self._driver.driverID,
            self.properties.driverVersion,
            is_software=self.kind == "software",
            smallest_subgroup=sizes.minSubgroupSize if sizes else 0,
            has_fast_mixed_dot=self._is_dot_fast("MixedSignedness"),
        )

    @cached_property
    def work_per_submission(self) -> float:
        return DISCRETE_WORK_PER_SUBMISSION if self.kind == "discrete" else self.target.traits.work_per_submission

    @cached_property
    def _core_features(self) -> dict[str, int]:
        offered = api().struct("PhysicalDeviceFeatures")
        api().vkGetPhysicalDeviceFeatures(self.handle, offered)
        return {name: getattr(offered, name) for name in ("shaderInt16", "shaderInt64", "shaderFloat64")}

    @property
    def reports_statistics(self) -> bool:
        return _STATISTICS in self._extensions

    def creation_request(self, with_statistics: bool = False) -> tuple[list[str], Any]:
        """The extensions and the chain of feature structs that turn on everything in `target`."""
        vk = api()
        extensions = sorted(self._extensions & {"VK_KHR_portability_subset", _FLOAT_CONTROLS, _HOST_MEMORY})
        chain = vk.ffi.NULL
        if with_statistics and self.reports_statistics:
            extensions.append(_STATISTICS)
            chain = vk.struct("PhysicalDevicePipelineExecutablePropertiesFeaturesKHR", pipelineExecutableInfo=1)
        for extension, kind, fields in map(_SWITCHES.__getitem__, self._switches):
            extensions += [extension] if extension else []
            # Only users' own shaders compute in 8 bits.
            fields = fields + ["shaderInt8"] * getattr(self._query("Features", kind), "shaderInt8", 0)
            chain = vk.struct(f"PhysicalDevice{kind}", pNext=chain, **dict.fromkeys(fields, 1))
        return extensions, vk.struct("PhysicalDeviceFeatures2", pNext=chain, features=self._core_features)

    @cached_property
    def can_import_host_memory(self) -> bool:
        """In whole pages."""
        if _HOST_MEMORY not in self._extensions:
            return False
        alignment = self._query("Properties", "ExternalMemoryHostPropertiesEXT").minImportedHostPointerAlignment
        return bool(alignment <= mmap.PAGESIZE)

    @property
    def can_require_full_subgroups(self) -> bool:
        return "size_control" in self._switches

    @cached_property
    def can_require_subgroup_size(self) -> bool:
        """Whether there are several sizes, and a pipeline can choose."""
        if not self.can_require_full_subgroups:
            return False
        sizes = self._subgroup_sizes
        is_in_compute = sizes.requiredSubgroupSizeStages & api().VK_SHADER_STAGE_COMPUTE_BIT
        return bool(is_in_compute and sizes.minSubgroupSize != sizes.maxSubgroupSize)

    def allows_subgroups(self, size: int, threads: int) -> bool:
        """Whether a workgroup of so many threads can ask for subgroups of this size."""
        if not self.can_require_subgroup_size or size.bit_count() != 1:
            return False
        sizes = self._subgroup_sizes
        return bool(
            sizes.minSubgroupSize <= size <= sizes.maxSubgroupSize
            and threads <= size * sizes.maxComputeWorkgroupSubgroups
        )

    def _max_invocations(self, subgroup_size: int) -> int:
        limits = [
            self.properties.limits.maxComputeWorkGroupInvocations,
            self.properties.limits.maxComputeWorkGroupSize[0],
        ]
        if subgroup_size and self.can_require_subgroup_size:
            sizes = self._subgroup_sizes
            limits.append(max(subgroup_size * sizes.maxComputeWorkgroupSubgroups, Target.max_invocations))
        return int(min(limits))

    def _subgroup_size(self) -> int:
        """The size that a pipeline is sure to get, in full subgroups. It is 0 if there is none, or no shuffles."""
        vk = api()
        subgroups = self._query("Properties", "SubgroupProperties")
        can_shuffle = subgroups.supportedOperations & vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
        if not can_shuffle or not subgroups.supportedStages & vk.VK_SHADER_STAGE_COMPUTE_BIT:
            return 0
        if not self.can_require_full_subgroups:
            return 0
        sizes = self._subgroup_sizes
        if sizes.minSubgroupSize == sizes.maxSubgroupSize or self.can_require_subgroup_size:
            preferred = GPU_FAMILIES[self._identity.family].subgroup_size
            return int(max(sizes.minSubgroupSize, min(sizes.maxSubgroupSize, preferred)))
        return 0

    @cached_property
    def has_subgroup_arithmetic(self) -> bool:
        operations = self._query("Properties", "SubgroupProperties").supportedOperations
        return bool(operations & api().VK_SUBGROUP_FEATURE_ARITHMETIC_BIT)

    def matrix_shapes(self) -> list[tuple[int, ...]]:
        """M, N and K of each cooperative multiplication that the kernels can use."""
        vk = api()
        # Before SPIR-V 1.6, a pipeline with matrices must ask for full subgroups.
        if not {"cooperative_matrix", "memory_model", "float16", "size_control"}.issubset(self._switches):
            return []
        if "cooperative_matrix" in self._identity.false_claims:
            return []
        query = vk.extension_function(instance().handle, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR")
        return [
            (item.MSize, item.NSize, item.KSize)
            for item in vk.enumerate(query, "CooperativeMatrixPropertiesKHR", self.handle)
            if item.AType == item.BType == vk.VK_COMPONENT_TYPE_FLOAT16_KHR
            and item.CType == item.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and item.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and {item.MSize, item.NSize, item.KSize} <= {8, 16}
        ]

    def _compute_units(self) -> int:
        if "VK_NV_shader_sm_builtins" in self._extensions:
            return int(self._query("Properties", "ShaderSMBuiltinsPropertiesNV").shaderSMCount)
        if "VK_AMD_shader_core_properties2" in self._extensions:
            return int(self._query("Properties", "ShaderCoreProperties2AMD").activeComputeUnitCount)
        return DISCRETE_COMPUTE_UNITS if self.kind == "discrete" else GPU_FAMILIES[self._identity.family].compute_units

    def _is_dot_fast(self, signs: str) -> bool:
        products = "integer_dot" in self._switches and self._query("Properties", "ShaderIntegerDotProductProperties")
        return bool(products and getattr(products, f"integerDotProduct4x8BitPacked{signs}Accelerated"))

    def _fast_dot(self) -> str:
        if self._is_dot_fast("Signed") or self.kind == "software":
            return "signed"
        return "mixed" if self._identity.has_fast_mixed_dot else "none"

    @cached_property
    def target(self) -> Target:
        limits, subgroup_size = self.properties.limits, self._subgroup_size()
        matrix_shape = max(self.matrix_shapes(), default=()) if subgroup_size else ()
        offered = {
            **{name: name in self._switches for name in ("storage8", "storage16", "float16")},
            "int64": self._core_features["shaderInt64"],
            "float64": self._core_features["shaderFloat64"],
            "special_floats": _FLOAT_CONTROLS in self._extensions
            and self._query("Properties", "FloatControlsProperties").shaderSignedZeroInfNanPreserveFloat32,
            "subgroups": subgroup_size,
            "integer_dot": "integer_dot" in self._switches,
            "cooperative_matrix": matrix_shape,
        }
        identity, traits = self._identity, GPU_FAMILIES[self._identity.family]
        max_allocation = self._query("Properties", "Maintenance3Properties").maxMemoryAllocationSize
        return Target(
            features=tuple(name for name in offered if offered[name] and name not in identity.false_claims),
            max_invocations=self._max_invocations(subgroup_size),
            max_shared_bytes=limits.maxComputeSharedMemorySize,
            # Shaders address elements with 32-bit signed integers.
            max_buffer_range=min(limits.maxStorageBufferRange, max_allocation, (1 << 31) - 1),
            max_bindings=min(limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers, 24),
            max_groups=min(limits.maxComputeWorkGroupCount[0], (1 << 31) - 1),
            max_image_extent=limits.maxImageDimension3D,
            subgroup_size=subgroup_size or 1,
            matrix_shape=matrix_shape,
            compute_units=self._compute_units(),
            rounds_half_to_even=traits.rounds_half_to_even,
            max_allocation=max_allocation,
            family=identity.family,
            fast_dot=self._fast_dot(),
            register_tile_threads=traits.register_tile_threads,
        )


@cache
def adapters() -> list[Adapter]:
    vk = api()
    try:
        handles = vk.enumerate(vk.vkEnumeratePhysicalDevices, "PhysicalDevice", instance().handle)
    except DeviceError as error:
        if "INITIALIZATION_FAILED" not in str(error):
            raise
        handles = []  # how the loader says that no driver found a device
    usable = [adapter for adapter in map(Adapter, handles) if adapter.properties.apiVersion >= VULKAN_1_1]
    if not usable:
        raise DeviceError(f"no device with Vulkan 1.1 was found. {install_driver()}")
    return usable


def pick_adapter(wanted: int | str | None) -> Adapter:
    """The device with that number or with that text in its name; by default the most capable kind."""
    found = adapters()
    if wanted is None:
        return min(found, key=lambda adapter: _PREFERENCE.index(adapter.kind))
    for number, adapter in enumerate(found):
        if str(wanted) == str(number):
            return adapter
    for adapter in found:
        if isinstance(wanted, str) and wanted.lower() in adapter.name.lower():
            return adapter
    listing = "; ".join(f"{number}: {adapter.name}" for number, adapter in enumerate(found))
    raise DeviceError(f"there is no Vulkan device {wanted!r}. Give the number or part of the name of one of: {listing}")
