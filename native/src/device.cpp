#include "device.h"

#include <any>

namespace vkd {
namespace {

constexpr uint32_t kMostBindings = 24, kGuaranteedInvocations = 128;

// From VK_KHR_cooperative_matrix, which is newer than Debian 12's headers.
constexpr uint32_t kHalf = 0, kSingle = 1, kSubgroupScope = 3;
struct MatrixFeatures {
  vk::StructureType sType{1000506000};
  void* pNext = nullptr;
  vk::Bool32 matrices = 0, robust_access = 0;
};
struct MatrixKind {
  vk::StructureType sType{1000506001};
  void* pNext = nullptr;
  uint32_t m = 0, n = 0, k = 0, a = 0, b = 0, c = 0, result = 0, saturates = 0, scope = 0;
};
using ListMatrixKinds = vk::Result(VKAPI_PTR*)(VkPhysicalDevice, uint32_t*, MatrixKind*);

// Asks a device what it offers, and gathers what is to be turned on.
struct Adapter {
  const vk::raii::PhysicalDevice& physical;
  const std::vector<vk::ExtensionProperties> offered = physical.enumerateDeviceExtensionProperties();
  std::vector<const char*> extensions;
  vk::PhysicalDeviceFeatures2 request;
  std::map<vk::StructureType, std::any> chained;  // the structs that `request` points to

  bool offers(std::string_view extension) const {
    const auto is_it = [&](const vk::ExtensionProperties& one) { return extension == one.extensionName.data(); };
    return std::any_of(offered.begin(), offered.end(), is_it);
  }

  // Blank where it is not offered, since some drivers fail when asked about a struct whose extension they lack.
  template <typename Properties>
  Properties query(bool is_offered = true) const {
    if (!is_offered) return {};
    return physical.getProperties2<vk::PhysicalDeviceProperties2, Properties>().template get<Properties>();
  }

  // Turns on the `wanted` fields if the device has them all, and gives whether it does.
  template <typename Features, typename... Flags>
  bool enable(const char* extension, Flags Features::*... wanted) {
    if (extension && !offers(extension)) return false;
    Features answer;
    auto all = vk::PhysicalDeviceFeatures2().setPNext(&answer);
    (*physical).getFeatures2(&all, *physical.getDispatcher());
    if (!((answer.*wanted) && ...)) return false;
    const auto [entry, is_new] = chained.try_emplace(answer.sType, Features());
    auto& features = std::any_cast<Features&>(entry->second);
    if (is_new) features.pNext = std::exchange(request.pNext, &features);
    if (is_new && extension) extensions.push_back(extension);
    ((features.*wanted = VK_TRUE), ...);
    return true;
  }
};

// The size that a pipeline is sure to get, in full subgroups. It is 0 if there is none, or no shuffles.
uint32_t find_subgroup_size(const Device& device, const Adapter& adapter) {
  const auto subgroups = adapter.query<vk::PhysicalDeviceSubgroupProperties>();
  const bool can_shuffle = (subgroups.supportedOperations & vk::SubgroupFeatureFlagBits::eShuffle) &&
                           (subgroups.supportedStages & vk::ShaderStageFlagBits::eCompute);
  const uint32_t least = device.subgroup_sizes.minSubgroupSize, most = device.subgroup_sizes.maxSubgroupSize;
  if (!can_shuffle || (least != most && !device.can_require_subgroup_size())) return 0;
  return std::max(least, std::min(most, device.target.family.subgroup_size));
}

// The largest that the kernels can use.
std::vector<uint32_t> find_matrix_shape(const Device& device) {
  const auto list = reinterpret_cast<ListMatrixKinds>(
      device.instance.getProcAddr("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  if (!list) fail(VKD_NO_DEVICE, {"the driver cannot list its cooperative matrices. Update it"});
  uint32_t count = 0;
  const auto ask = [&](MatrixKind* kinds) {
    const vk::Result result = list(static_cast<VkPhysicalDevice>(*device.physical), &count, kinds);
    if (result < vk::Result::eSuccess) throw vk::SystemError(result, "Vulkan cannot list cooperative matrices");
  };
  ask(nullptr);
  std::vector<MatrixKind> kinds(count);
  ask(kinds.data());
  std::vector<uint32_t> best;
  for (const MatrixKind& kind : kinds) {
    const std::vector<uint32_t> shape = {kind.m, kind.n, kind.k};
    if (kind.a == kHalf && kind.b == kHalf && kind.c == kSingle && kind.result == kSingle &&
        kind.scope == kSubgroupScope &&
        std::all_of(shape.begin(), shape.end(), [](uint32_t side) { return side == 8 || side == 16; })) {
      best = std::max(best, shape);
    }
  }
  return best;
}

// Sets the family, and what ranks kernels within it.
Identity identify(Device& device, const Adapter& adapter) {
  const auto driver = adapter.query<vk::PhysicalDeviceDriverProperties>(adapter.offers("VK_KHR_driver_properties"));
  const auto dots =
      adapter.query<vk::PhysicalDeviceShaderIntegerDotProductProperties>(device.target.has("integer_dot"));
  const auto nvidia =
      adapter.query<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>(adapter.offers("VK_NV_shader_sm_builtins"));
  const auto amd =
      adapter.query<vk::PhysicalDeviceShaderCoreProperties2AMD>(adapter.offers("VK_AMD_shader_core_properties2"));
  const Identity identity{device.properties.vendorID,
                          static_cast<uint32_t>(driver.driverID),
                          device.properties.driverVersion,
                          device.is_software(),
                          device.properties.deviceType == vk::PhysicalDeviceType::eDiscreteGpu,
                          device.subgroup_sizes.minSubgroupSize,
                          dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0};
  device.target.family = identity.family();
  if (const uint32_t units = std::max(nvidia.shaderSMCount, amd.activeComputeUnitCount)) {
    device.target.family.compute_units = units;
  }
  if (!dots.integerDotProduct4x8BitPackedSignedAccelerated && !device.is_software()) {
    device.target.fast_dot = identity.has_fast_mixed_dot ? "mixed" : "none";
  }
  return identity;
}

void enable_features(Device& device, Adapter& adapter) {
  using Arithmetic = vk::PhysicalDeviceShaderFloat16Int8Features;
  using MemoryModel = vk::PhysicalDeviceVulkanMemoryModelFeatures;
  using SizeControl = vk::PhysicalDeviceSubgroupSizeControlFeatures;
  const auto add = [&](const char* feature, bool is_offered) {
    if (is_offered) device.target.features.insert(feature);
  };
  for (const char* extension : {"VK_KHR_portability_subset", "VK_KHR_shader_float_controls"}) {
    if (adapter.offers(extension)) adapter.extensions.push_back(extension);
  }
  const vk::PhysicalDeviceFeatures core = device.physical.getFeatures();
  adapter.request.features.shaderInt16 = core.shaderInt16;
  adapter.request.features.shaderInt64 = core.shaderInt64;
  adapter.request.features.shaderFloat64 = core.shaderFloat64;
  add("int64", core.shaderInt64);
  add("float64", core.shaderFloat64);
  add("storage16", adapter.enable(nullptr, &vk::PhysicalDevice16BitStorageFeatures::storageBuffer16BitAccess));
  add("storage8",
      adapter.enable("VK_KHR_8bit_storage", &vk::PhysicalDevice8BitStorageFeatures::storageBuffer8BitAccess));
  add("float16", adapter.enable("VK_KHR_shader_float16_int8", &Arithmetic::shaderFloat16));
  adapter.enable("VK_KHR_shader_float16_int8", &Arithmetic::shaderInt8);  // only for users' own shaders
  add("integer_dot", adapter.enable("VK_KHR_shader_integer_dot_product",
                                    &vk::PhysicalDeviceShaderIntegerDotProductFeatures::shaderIntegerDotProduct));
  const auto floats =
      adapter.query<vk::PhysicalDeviceFloatControlsProperties>(adapter.offers("VK_KHR_shader_float_controls"));
  add("special_floats", floats.shaderSignedZeroInfNanPreserveFloat32);
  device.subgroup_sizes = adapter.query<vk::PhysicalDeviceSubgroupSizeControlProperties>(adapter.enable(
      "VK_EXT_subgroup_size_control", &SizeControl::subgroupSizeControl, &SizeControl::computeFullSubgroups));
  const bool has_memory_model = adapter.enable("VK_KHR_vulkan_memory_model", &MemoryModel::vulkanMemoryModel,
                                               &MemoryModel::vulkanMemoryModelDeviceScope);
  if (adapter.enable("VK_KHR_cooperative_matrix", &MatrixFeatures::matrices) && has_memory_model) {
    device.target.matrix_shape = find_matrix_shape(device);
  }
  add("cooperative_matrix", !device.target.matrix_shape.empty());
}

Limits find_limits(const Device& device) {
  const vk::PhysicalDeviceLimits& offered = device.properties.limits;
  const Target& target = device.target;
  Limits limits{};
  limits[kInvocations] = std::min(offered.maxComputeWorkGroupInvocations, offered.maxComputeWorkGroupSize[0]);
  if (target.subgroup_size && device.can_require_subgroup_size()) {
    const uint64_t in_subgroups = uint64_t{target.subgroup_size} * device.subgroup_sizes.maxComputeWorkgroupSubgroups;
    limits[kInvocations] = std::min(limits[kInvocations], std::max<uint64_t>(in_subgroups, kGuaranteedInvocations));
  }
  limits[kSharedBytes] = offered.maxComputeSharedMemorySize;
  // Shaders address elements and number workgroups with 32-bit signed integers.
  limits[kBufferRange] = std::min<uint64_t>({offered.maxStorageBufferRange, target.max_allocation, INT32_MAX});
  limits[kGroups] = std::min<uint64_t>(offered.maxComputeWorkGroupCount[0], INT32_MAX);
  limits[kBindings] =
      std::min({offered.maxPerStageDescriptorStorageBuffers, offered.maxDescriptorSetStorageBuffers, kMostBindings});
  limits[kImageExtent] = offered.maxImageDimension3D;
  return limits;
}

uint32_t pick_queue_family(const std::vector<vk::QueueFamilyProperties>& families, const GpuFamily& gpu) {
  std::vector<uint32_t> computing;
  for (uint32_t number = 0; number < families.size(); ++number) {
    const vk::QueueFlags abilities = families[number].queueFlags;
    if (!(abilities & vk::QueueFlagBits::eCompute)) continue;
    if (gpu.prefers_compute_queue && !(abilities & vk::QueueFlagBits::eGraphics)) return number;
    computing.push_back(number);
  }
  return computing.at(0);
}

}  // namespace

Device::Device(const std::string& wanted) : physical(pick_device(instance, wanted)) {
  Adapter adapter{physical};
  enable_features(*this, adapter);
  const Identity identity = identify(*this, adapter);
  target.subgroup_size = find_subgroup_size(*this, adapter);
  if (target.subgroup_size) target.features.insert("subgroups");
  target.max_allocation = adapter.query<vk::PhysicalDeviceMaintenance3Properties>().maxMemoryAllocationSize;
  target.limits = find_limits(*this);
  target = target.without(identity.false_claims());

  queue_family = pick_queue_family(physical.getQueueFamilyProperties(), target.family);
  const float priority = 1;
  const vk::DeviceQueueCreateInfo queues({}, queue_family, 1, &priority);
  handle = physical.createDevice(vk::DeviceCreateInfo({}, queues, {}, adapter.extensions).setPNext(&adapter.request));
  queue = handle.getQueue(queue_family, 0);
}

bool Device::can_require_subgroup_size() const {
  return (subgroup_sizes.requiredSubgroupSizeStages & vk::ShaderStageFlagBits::eCompute) &&
         subgroup_sizes.minSubgroupSize != subgroup_sizes.maxSubgroupSize;
}

bool Device::allows_subgroups(uint32_t size, uint64_t threads) const {
  return can_require_subgroup_size() && !(size & (size - 1)) && subgroup_sizes.minSubgroupSize <= size &&
         size <= subgroup_sizes.maxSubgroupSize &&
         threads <= uint64_t{size} * subgroup_sizes.maxComputeWorkgroupSubgroups;
}

}  // namespace vkd
