// A Vulkan device, and what it can do.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "instance.h"
#include "target.h"

namespace vkd {

// It must outlast all that is created on it.
struct Device {
  // Programs that ask for a device in the same words share it, until it is lost.
  static std::shared_ptr<Device> open(const std::string& wanted) {
    static std::mutex mutex;
    static std::map<std::string, std::weak_ptr<Device>> opened;
    const std::lock_guard lock(mutex);
    std::shared_ptr<Device> device = opened.count(wanted) ? opened[wanted].lock() : nullptr;
    if (!device || device->is_lost) opened[wanted] = device = std::make_shared<Device>(wanted);
    return device;
  }

  // Finds the same target as runtime/vulkan/adapter.py, and turns on all that is in it.
  explicit Device(const std::string& wanted);

  const char* name() const { return properties.deviceName.data(); }
  bool is_software() const { return properties.deviceType == vk::PhysicalDeviceType::eCpu; }
  // Whether the device's memory is the host's, so that a staging copy would gain nothing.
  bool is_unified() const { return is_software() || properties.deviceType == vk::PhysicalDeviceType::eIntegratedGpu; }
  bool can_require_subgroup_size() const;
  bool allows_subgroups(uint32_t size, uint64_t threads) const;

  void check_not_lost() const {
    if (is_lost) throw vk::DeviceLostError("an earlier run");
  }

  const vk::raii::Instance instance = open_instance();
  const vk::raii::PhysicalDevice physical;
  const vk::PhysicalDeviceProperties properties = physical.getProperties();
  const vk::PhysicalDeviceMemoryProperties memory = physical.getMemoryProperties();
  vk::PhysicalDeviceSubgroupSizeControlProperties subgroup_sizes;
  Target target;
  vk::raii::Device handle = nullptr;
  uint32_t queue_family = 0;
  vk::raii::Queue queue = nullptr;
  std::mutex queue_mutex;
  std::atomic<bool> is_lost = false;
};

}  // namespace vkd
