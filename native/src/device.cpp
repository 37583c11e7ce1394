#include "device.h"

#include <map>

namespace vkd {

std::shared_ptr<Device> Device::open(const std::string& wanted) {
  static std::mutex mutex;
  static std::map<std::string, std::weak_ptr<Device>> opened;
  const std::lock_guard lock(mutex);
  std::shared_ptr<Device> device = opened.count(wanted) ? opened[wanted].lock() : nullptr;
  if (!device || device->is_lost) opened[wanted] = device = std::make_shared<Device>(wanted);
  return device;
}

Device::Device(const std::string& wanted) : adapter(vk, wanted) {
  const auto families = enumerate<VkQueueFamilyProperties>([&](uint32_t* count, VkQueueFamilyProperties* items) {
    vk.GetPhysicalDeviceQueueFamilyProperties(adapter.handle, count, items);
  });
  while (!(families.at(queue_family).queueFlags & VK_QUEUE_COMPUTE_BIT)) ++queue_family;
  const float priority = 1;
  VkDeviceQueueCreateInfo queues{VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO};
  queues.queueFamilyIndex = queue_family;
  queues.queueCount = 1;
  queues.pQueuePriorities = &priority;
  VkDeviceCreateInfo info = adapter.creation_request();
  info.queueCreateInfoCount = 1;
  info.pQueueCreateInfos = &queues;
  check(vk.CreateDevice(adapter.handle, &info, nullptr, &handle), "open the device");
  vk.GetDeviceQueue(handle, queue_family, 0, &queue);
  vk.GetPhysicalDeviceMemoryProperties(adapter.handle, &memory);
}

void Device::check(VkResult result, const char* action) {
  if (result == VK_ERROR_DEVICE_LOST) is_lost = true;
  vkd::check(result, action);
}

}  // namespace vkd
