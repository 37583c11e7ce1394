// A physical device, and what it can do. It gives the same target as runtime/vulkan/adapter.py.
#pragma once

#include "instance.h"
#include "target.h"

namespace vkd {

class Adapter {
 public:
  // `wanted` is a device's number or part of its name. If it is empty, the most capable kind is taken.
  Adapter(const Instance& vk, const std::string& wanted);
  Adapter(const Adapter&) = delete;  // its structs point at each other
  Adapter& operator=(const Adapter&) = delete;

  // A request that turns on everything in `target`.
  VkDeviceCreateInfo creation_request() const;

  bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  // Whether the device's memory is the host's, so that a staging copy would gain nothing.
  bool is_unified() const { return is_software() || properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU; }
  bool can_require_subgroup_size() const;
  bool allows_subgroups(uint32_t size, uint64_t threads) const;

  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties{};
  Target target;

 private:
  template <typename Properties>
  Properties query(VkStructureType type, bool is_offered = true) const;
  template <typename Features, typename... Fields>
  void enable(Features& features, VkStructureType type, const char* extension, Fields... wanted);
  void enable_features();
  uint32_t subgroup_size() const;
  std::vector<uint32_t> matrix_shape() const;
  void describe();
  void find_limits();

  const Instance& vk_;
  std::set<std::string> offered_;
  std::vector<const char*> extensions_;
  VkPhysicalDeviceSubgroupSizeControlProperties subgroup_sizes_{};

  VkPhysicalDeviceFeatures2 core_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDevice16BitStorageFeatures storage16_{};
  VkPhysicalDevice8BitStorageFeatures storage8_{};
  VkPhysicalDeviceShaderFloat16Int8Features float16_{};
  VkPhysicalDeviceVulkanMemoryModelFeatures memory_model_{};
  VkPhysicalDeviceSubgroupSizeControlFeatures size_control_{};
  VkPhysicalDeviceShaderIntegerDotProductFeatures integer_dot_{};
  struct MatrixFeatures {  // Debian 12's headers are older than VK_KHR_cooperative_matrix
    VkStructureType sType;
    void* pNext;
    VkBool32 matrices, robust_access;
  } matrices_{};
};

}  // namespace vkd
