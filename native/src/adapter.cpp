#include "adapter.h"

#include <algorithm>
#include <cctype>
#include <utility>

#define VKD_TYPE(name) VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_##name

namespace vkd {
namespace {

// From VK_KHR_cooperative_matrix.
constexpr auto kMatrixFeaturesType = static_cast<VkStructureType>(1000506000);
constexpr auto kMatrixKindType = static_cast<VkStructureType>(1000506001);
constexpr uint32_t kHalf = 0, kSingle = 1, kSubgroupScope = 3;
struct MatrixKind {
  VkStructureType type = kMatrixKindType;
  void* next = nullptr;
  uint32_t m = 0, n = 0, k = 0, a = 0, b = 0, c = 0, result = 0, saturates = 0, scope = 0;
};
using ListMatrixKinds = VkResult(VKAPI_PTR*)(VkPhysicalDevice, uint32_t*, MatrixKind*);

constexpr uint32_t kMostBindings = 24, kGuaranteedInvocations = 128;

std::string lower_case(std::string words) {
  for (char& letter : words) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  return words;
}

VkPhysicalDevice pick(const Instance& vk, const std::string& wanted) {
  const auto handles = enumerate<VkPhysicalDevice>([&](uint32_t* count, VkPhysicalDevice* items) {
    const VkResult result = vk.EnumeratePhysicalDevices(vk.handle, count, items);
    if (result != VK_ERROR_INITIALIZATION_FAILED) check(result, "list devices");  // which means that there are none
  });
  constexpr VkPhysicalDeviceType kWorstFirst[] = {
      VK_PHYSICAL_DEVICE_TYPE_CPU, VK_PHYSICAL_DEVICE_TYPE_OTHER, VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
      VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU, VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU};
  VkPhysicalDevice best = nullptr;
  const VkPhysicalDeviceType* best_kind = nullptr;
  std::vector<std::string> listing;
  for (VkPhysicalDevice handle : handles) {
    VkPhysicalDeviceProperties properties{};
    vk.GetPhysicalDeviceProperties(handle, &properties);
    if (properties.apiVersion < VK_API_VERSION_1_1) continue;
    if (wanted == text({listing.size()})) return handle;
    listing.push_back(text({listing.size(), ": ", properties.deviceName}));
    const auto* kind = std::find(std::begin(kWorstFirst), std::end(kWorstFirst), properties.deviceType);
    if (lower_case(properties.deviceName).find(lower_case(wanted)) != std::string::npos &&
        (!best || kind > best_kind)) {
      best = handle;
      best_kind = kind;
    }
  }
  if (best) return best;
  if (listing.empty()) fail(VKD_NO_DEVICE, {"no device with Vulkan 1.1 was found. ", kInstallDriver});
  fail(VKD_NO_DEVICE, {"there is no Vulkan device '", wanted,
                       "'. Give the number or part of the name of one of: ", join(listing, "; ")});
}

}  // namespace

Adapter::Adapter(const Instance& vk, const std::string& wanted) : handle(pick(vk, wanted)), vk_(vk) {
  vk.GetPhysicalDeviceProperties(handle, &properties);
  offered_ = extension_names([&](uint32_t* count, VkExtensionProperties* items) {
    check(vk.EnumerateDeviceExtensionProperties(handle, nullptr, count, items), "list extensions");
  });
  enable_features();
  subgroup_sizes_ = query<VkPhysicalDeviceSubgroupSizeControlProperties>(VKD_TYPE(SUBGROUP_SIZE_CONTROL_PROPERTIES),
                                                                         size_control_.subgroupSizeControl);
  describe();
}

// Blank where it is not offered, since some drivers fail when asked about a struct whose extension they lack.
template <typename Properties>
Properties Adapter::query(VkStructureType type, bool is_offered) const {
  Properties answer{type};
  VkPhysicalDeviceProperties2 all{VKD_TYPE(PROPERTIES_2), &answer};
  if (is_offered) vk_.GetPhysicalDeviceProperties2(handle, &all);
  return answer;
}

// If the device has all the `wanted` fields, sets them in `features`, and adds that to the request.
template <typename Features, typename... Fields>
void Adapter::enable(Features& features, VkStructureType type, const char* extension, Fields... wanted) {
  if (extension && !offered_.count(extension)) return;
  Features answer{type};
  VkPhysicalDeviceFeatures2 all{VKD_TYPE(FEATURES_2), &answer};
  vk_.GetPhysicalDeviceFeatures2(handle, &all);
  if (!((answer.*wanted) && ...)) return;
  if (features.sType != type) {
    features = {type, core_.pNext};
    core_.pNext = &features;
    if (extension) extensions_.push_back(extension);
  }
  ((features.*wanted = VK_TRUE), ...);
}

void Adapter::enable_features() {
  vk_.GetPhysicalDeviceFeatures2(handle, &core_);
  const VkPhysicalDeviceFeatures offered = std::exchange(core_.features, {});
  core_.features.shaderInt16 = offered.shaderInt16;
  core_.features.shaderInt64 = offered.shaderInt64;
  core_.features.shaderFloat64 = offered.shaderFloat64;
  for (const char* name : {"VK_KHR_portability_subset", "VK_KHR_shader_float_controls"}) {
    if (offered_.count(name)) extensions_.push_back(name);
  }
  enable(storage16_, VKD_TYPE(16BIT_STORAGE_FEATURES), nullptr, &decltype(storage16_)::storageBuffer16BitAccess);
  enable(storage8_, VKD_TYPE(8BIT_STORAGE_FEATURES), "VK_KHR_8bit_storage",
         &decltype(storage8_)::storageBuffer8BitAccess);
  // Only users' own shaders compute in 8 bits.
  for (const auto field : {&decltype(float16_)::shaderFloat16, &decltype(float16_)::shaderInt8}) {
    enable(float16_, VKD_TYPE(SHADER_FLOAT16_INT8_FEATURES), "VK_KHR_shader_float16_int8", field);
  }
  enable(memory_model_, VKD_TYPE(VULKAN_MEMORY_MODEL_FEATURES), "VK_KHR_vulkan_memory_model",
         &decltype(memory_model_)::vulkanMemoryModel, &decltype(memory_model_)::vulkanMemoryModelDeviceScope);
  enable(size_control_, VKD_TYPE(SUBGROUP_SIZE_CONTROL_FEATURES), "VK_EXT_subgroup_size_control",
         &decltype(size_control_)::subgroupSizeControl, &decltype(size_control_)::computeFullSubgroups);
  enable(integer_dot_, VKD_TYPE(SHADER_INTEGER_DOT_PRODUCT_FEATURES), "VK_KHR_shader_integer_dot_product",
         &decltype(integer_dot_)::shaderIntegerDotProduct);
  enable(matrices_, kMatrixFeaturesType, "VK_KHR_cooperative_matrix", &MatrixFeatures::matrices);
}

VkDeviceCreateInfo Adapter::creation_request() const {
  VkDeviceCreateInfo info{VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO, &core_};
  info.enabledExtensionCount = static_cast<uint32_t>(extensions_.size());
  info.ppEnabledExtensionNames = extensions_.data();
  return info;
}

bool Adapter::can_require_subgroup_size() const {
  return (subgroup_sizes_.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) &&
         subgroup_sizes_.minSubgroupSize != subgroup_sizes_.maxSubgroupSize;
}

bool Adapter::allows_subgroups(uint32_t size, uint64_t threads) const {
  return can_require_subgroup_size() && !(size & (size - 1)) && subgroup_sizes_.minSubgroupSize <= size &&
         size <= subgroup_sizes_.maxSubgroupSize &&
         threads <= uint64_t{size} * subgroup_sizes_.maxComputeWorkgroupSubgroups;
}

// The size that a pipeline is sure to get, in full subgroups. It is 0 if there is none, or no shuffles.
uint32_t Adapter::subgroup_size() const {
  const auto subgroups = query<VkPhysicalDeviceSubgroupProperties>(VKD_TYPE(SUBGROUP_PROPERTIES));
  const bool can_shuffle = (subgroups.supportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) &&
                           (subgroups.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT);
  const uint32_t least = subgroup_sizes_.minSubgroupSize, most = subgroup_sizes_.maxSubgroupSize;
  if (!can_shuffle || (least != most && !can_require_subgroup_size())) return 0;
  return std::max(least, std::min(most, target.family.subgroup_size));
}

// The largest that the kernels can use.
std::vector<uint32_t> Adapter::matrix_shape() const {
  std::vector<uint32_t> best;
  if (!matrices_.matrices || !memory_model_.vulkanMemoryModel) return best;
  const auto list =
      reinterpret_cast<ListMatrixKinds>(vk_.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  for (const MatrixKind& kind : enumerate<MatrixKind>(
           [&](uint32_t*count, MatrixKind*items) { check(list(handle, count, items), "list cooperative matrices"); })) {
    const std::vector<uint32_t> shape = {kind.m, kind.n, kind.k};
    if (kind.a == kHalf && kind.b == kHalf && kind.c == kSingle && kind.result == kSingle &&
        kind.scope == kSubgroupScope &&
        std::all_of(shape.begin(), shape.end(), [](uint32_t side) { return side == 8 || side == 16; })) {
      best = std::max(best, shape);
    }
  }
  return best;
}

void Adapter::describe() {
  const auto driver =
      query<VkPhysicalDeviceDriverProperties>(VKD_TYPE(DRIVER_PROPERTIES), offered_.count("VK_KHR_driver_properties"));
  const auto dots = query<VkPhysicalDeviceShaderIntegerDotProductProperties>(
      VKD_TYPE(SHADER_INTEGER_DOT_PRODUCT_PROPERTIES), integer_dot_.shaderIntegerDotProduct);
  const auto floats = query<VkPhysicalDeviceFloatControlsProperties>(VKD_TYPE(FLOAT_CONTROLS_PROPERTIES),
                                                                     offered_.count("VK_KHR_shader_float_controls"));
  const auto nvidia = query<VkPhysicalDeviceShaderSMBuiltinsPropertiesNV>(VKD_TYPE(SHADER_SM_BUILTINS_PROPERTIES_NV),
                                                                          offered_.count("VK_NV_shader_sm_builtins"));
  const auto amd = query<VkPhysicalDeviceShaderCoreProperties2AMD>(VKD_TYPE(SHADER_CORE_PROPERTIES_2_AMD),
                                                                   offered_.count("VK_AMD_shader_core_properties2"));
  const Identity identity{properties.vendorID,
                          static_cast<uint32_t>(driver.driverID),
                          properties.driverVersion,
                          is_software(),
                          properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
                          subgroup_sizes_.minSubgroupSize,
                          dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated != 0};
  target.family = identity.family();
  if (const uint32_t units = std::max(nvidia.shaderSMCount, amd.activeComputeUnitCount)) {
    target.family.compute_units = units;
  }
  if (!dots.integerDotProduct4x8BitPackedSignedAccelerated && !is_software()) {
    target.fast_dot = identity.has_fast_mixed_dot ? "mixed" : "none";
  }
  target.subgroup_size = subgroup_size();
  target.matrix_shape = matrix_shape();
  const std::pair<const char*, bool> features[] = {
      {"storage8", storage8_.storageBuffer8BitAccess},
      {"storage16", storage16_.storageBuffer16BitAccess},
      {"float16", float16_.shaderFloat16},
      {"int64", core_.features.shaderInt64},
      {"float64", core_.features.shaderFloat64},
      {"special_floats", floats.shaderSignedZeroInfNanPreserveFloat32},
      {"subgroups", target.subgroup_size},
      {"integer_dot", integer_dot_.shaderIntegerDotProduct},
      {"cooperative_matrix", !target.matrix_shape.empty()},
  };
  for (const auto& [name, is_offered] : features) {
    if (is_offered) target.features.insert(name);
  }
  find_limits();
  target = target.without(identity.false_claims());
}

void Adapter::find_limits() {
  const VkPhysicalDeviceLimits& limits = properties.limits;
  target.max_allocation =
      query<VkPhysicalDeviceMaintenance3Properties>(VKD_TYPE(MAINTENANCE_3_PROPERTIES)).maxMemoryAllocationSize;
  uint64_t threads = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]);
  if (target.subgroup_size && can_require_subgroup_size()) {
    const uint64_t in_subgroups = uint64_t{target.subgroup_size} * subgroup_sizes_.maxComputeWorkgroupSubgroups;
    threads = std::min(threads, std::max<uint64_t>(in_subgroups, kGuaranteedInvocations));
  }
  target.limits[kInvocations] = threads;
  target.limits[kSharedBytes] = limits.maxComputeSharedMemorySize;
  // Shaders address elements and number workgroups with 32-bit signed integers.
  target.limits[kBufferRange] = std::min<uint64_t>({limits.maxStorageBufferRange, target.max_allocation, INT32_MAX});
  target.limits[kGroups] = std::min<uint64_t>(limits.maxComputeWorkGroupCount[0], INT32_MAX);
  target.limits[kBindings] =
      std::min({limits.maxPerStageDescriptorStorageBuffers, limits.maxDescriptorSetStorageBuffers, kMostBindings});
  target.limits[kImageExtent] = limits.maxImageDimension3D;
}

}  // namespace vkd
